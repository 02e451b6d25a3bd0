"""Compiles recorded launches for real GPUs, which needs none. Run without TRITON_INTERPRET, by test_compile.py."""

import importlib
import json
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def report(launch, capability):
    module, name = launch["kernel"]
    kernel = getattr(importlib.import_module(module), name)
    attributes = {path: [["tt.divisibility", 16]] for path in launch["divisible"]}
    source = ASTSource(kernel, launch["signature"], launch["constants"], attributes)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), launch["options"])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": name,
        "capability": capability,
        "about": str([launch["signature"], launch["constants"]]),
        "shared": compiled.metadata.shared,
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "tensor_cores": "mma" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


launches = pickle.loads(Path(sys.argv[1]).read_bytes())
capabilities = [int(argument) for argument in sys.argv[2:]]
print(json.dumps([report(launch, capability) for launch in launches for capability in capabilities]))
