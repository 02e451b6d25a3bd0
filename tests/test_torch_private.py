"""Torch's private API stays in one module, and each part that we use is still there."""

import ast
import operator
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
MODULE = ROOT / "lapgan_fast" / "torch_private.py"
# What the first word of a dotted name stands for in that module.
OWNERS = {"torch": torch, "Tensor": torch.Tensor, "tensor": torch.zeros(1), "module": torch.nn.Linear(1, 1)}


def private_names(path):
    """The dotted names in a file that end in a private attribute."""
    attributes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
    return {ast.unparse(node) for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")}


@pytest.mark.parametrize("name", sorted(private_names(MODULE)))
def test_torch_still_has(name):
    if "._cuda_" in name and not torch.backends.cuda.is_built():
        pytest.skip("this torch was built without CUDA")
    owner, _, rest = name.partition(".")
    parent, _, last = rest.rpartition(".")
    holder = operator.attrgetter(parent)(OWNERS[owner]) if parent else OWNERS[owner]
    assert hasattr(holder, last), f"torch {torch.__version__} has no {name}"


def test_no_other_module_uses_them():
    known = {name.rpartition(".")[2] for name in private_names(MODULE)}
    sources = [path for folder in ("lapgan_fast", "kernels") for path in (ROOT / folder).rglob("*.py")]
    found = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in sources
        if path != MODULE
        for name in private_names(path)
        if name.startswith("torch.") or (name.rpartition(".")[2] in known and not name.startswith("self."))
    }
    assert len(known) > 12 and not found
