"""Every Triton kernel, as the library really launches it, compiles well for sm_80 and sm_90."""

import inspect
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import parzen_truth
import pytest
import torch
from lapgan_fast.kernels import launch
from parzen_methods import force

import lapgan_fast as lf
from lapgan_fast import _core
from lapgan_fast.parzen import tuning
from lapgan_fast.parzen.jobs import Method

triton = pytest.importorskip("triton")

TYPES = dict(zip(lf.backends.DTYPES, ["fp32", "fp64", "fp16", "bf16", "u8", "i16", "i8", "u16", "i32"]))
TYPES |= {torch.int64: "i64"}
SHARED_BYTES = 99 * 1024  # what sm_86 and sm_89 allow, the least of the GPUs that run sm_80 code


def describe(kernel, arguments, keywords):
    """A launch as Triton would specialise it: None and 1 are constants, and multiples of 16 are known to be."""
    parameters, constants, divisible = inspect.signature(kernel.fn).parameters, {}, []

    unspecialised, unaligned = (
        (getattr(kernel, "kwargs", None) and kernel.kwargs.get(key)) or getattr(kernel, key, None) or ()
        for key in ("do_not_specialize", "do_not_specialize_on_alignment")
    )

    def kind(value, path, annotation=None):
        if value is not None and [*parameters][path[0]] in (*unspecialised, *unaligned):
            return "*" + TYPES[value.dtype] if torch.is_tensor(value) else "i32"
        if isinstance(value, tuple):
            kinds = [kind(item, (*path, index)) for index, item in enumerate(value)]
            return value._make(kinds) if hasattr(value, "_make") else tuple(kinds)
        if isinstance(value, float):
            return "fp64" if annotation is triton.language.float64 else "fp32"
        if value is None or (isinstance(value, int) and value == 1):
            constants[path] = value
            return "constexpr"
        if (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0:
            divisible.append(path)
        return "*" + TYPES[value.dtype] if torch.is_tensor(value) else "i32"

    signature = {name: "constexpr" for name in parameters}
    for index, (name, parameter) in enumerate(parameters.items()):
        if index < len(arguments):
            signature[name] = kind(arguments[index], (index,), parameter.annotation)
        else:
            constants[index,] = keywords[name]
    options = {key: value for key, value in keywords.items() if key not in parameters}
    found = {"signature": signature, "constants": constants, "divisible": divisible, "options": options}
    return {"kernel": (kernel.fn.__module__, kernel.fn.__name__), **found}


def pyramid_calls(monkeypatch):
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8):
        lf.reconstruct(lf.laplacian_pyramid(torch.ones(2, 3, 4, 128, dtype=dtype), 1))
    x = torch.rand(2, 3, 14, 14).contiguous(memory_format=torch.channels_last).requires_grad_()
    lf.laplacian_pyramid(x.byte(), sizes=[8], filter="lapgan")
    lf.pyr_down(x, filter=lf.Filter(range(1, 10)))
    for mask in (None, torch.rand(14, 14)):
        lf.laplacian_loss(x, x.flip(0).half(), 1, mask=mask).backward()
    lf.pyr_down(torch.ones(1, 600))
    volume = torch.rand(1, 2, 2, 3, requires_grad=True)
    lf.laplacian_loss(volume, volume * 2, 1, dims=(1, 2, 3), norm="charbonnier", reduction="none").backward()
    lf.reconstruct(lf.laplacian_pyramid(torch.ones(2, 99).to(torch.uint16), 1, dims=1), dims=1, dtype=torch.uint16)
    lf.blend([x.detach()[0, 0], x.detach()[0, 1]], [1, 2], 1)
    return {"step"}


def parzen_calls(monkeypatch):
    from lapgan_fast.parzen import gpu

    monkeypatch.setattr(tuning, "SMALL_JOB", 0)
    for method, dimensions in [(Method.PROJECTED, 256), (Method.DENSE, 83), (Method.DIRECT, 3), (Method.QUANTISED, 40)]:
        force(monkeypatch, method, width=96)
        x, y = torch.rand(16, dimensions), torch.rand(32, dimensions, requires_grad=True)
        (values := lf.parzen_log_prob(x, y, 0.5)).sum().backward()
        # Without a GPU, the other tests take larger tiles than these, the real ones.
        parzen_truth.assert_within_contract(values.detach(), x, y.detach(), 0.5)
        lf.Parzen(y, prepare=False).leave_one_out(0.5, log_weights=torch.rand(32))
        lf.parzen_log_prob(x.double(), y.double(), 0.5)
        for dtype in (torch.uint8, torch.bfloat16, torch.float16) if method == Method.PROJECTED else ():
            lf.nearest((9 * x).to(dtype), (9 * y).to(dtype))
    force(monkeypatch, Method.BYTES)
    lf.parzen_log_prob((9 * x).byte(), (9 * y).byte(), 2, log_weights=torch.rand(32))
    lf.nearest((9 * x).byte(), (9 * y).byte())
    force(monkeypatch, Method.DIRECT)
    lf.parzen_mean(x[:1, :1], x[:1, :1], 1)
    lf.parzen_conditional(x[:2], y.view(2, 16, -1), 1)
    for dtype in (torch.uint8, torch.float16, torch.float32):
        gpu.checksums(torch.ones(9, 256, dtype=dtype), torch.ones(256, dtype=torch.int32))
    of_rows = {"checksums", "split", "product", "refine", "refine_candidates", "weighted_displacement", "in_float16"}
    return of_rows | {"screen", "byte_screen", "dense", "sum_tile", "count", "expand", "sum_listed"}


@pytest.mark.parametrize("calls", [pyramid_calls, parzen_calls])
def test_kernels_fit_and_do_not_spill(calls, monkeypatch, tmp_path):
    launches, start = {}, launch.launch

    def recording(kernel, programs, device, *arguments, **keywords):
        found = describe(kernel, arguments, keywords)
        named = {path: value for path, value in found["constants"].items() if path[0] >= len(arguments)}
        pointers = re.findall(r"\*\w+", str(found["signature"]))
        tiny = torch.is_tensor(arguments[0]) and arguments[0].numel() == 1
        launches.setdefault(repr((found["kernel"], pointers, named, tiny)), found)
        start(kernel, programs, device, *arguments, **keywords)

    monkeypatch.setattr(launch, "launch", recording)
    with lf.backend("triton"), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        expected = calls(monkeypatch)
    (tmp_path / "launches").write_bytes(pickle.dumps(list(launches.values())))
    command = [sys.executable, Path(__file__).with_name("compile_launches.py"), tmp_path / "launches", "80", "90"]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    reports = json.loads(result.stdout)
    assert {report["kernel"] for report in reports} == expected
    for report in reports:
        assert report["shared"] <= SHARED_BYTES and not report["spilled"] and not report["atomics"], report
        assert report["tensor_cores"] or report["kernel"] not in ("product", "screen"), report


def test_the_cuda_kernel_is_built_when_asked():
    if os.environ.get("LAPGAN_CUDA") != "on":
        pytest.skip("LAPGAN_CUDA is not on")
    assert isinstance(_core.cuda.trouble(0), str)  # With no driver this is a message, not a crash.
