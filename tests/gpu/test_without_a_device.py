"""How we drive torch.cuda, checked with stand-ins, so that it is checked on machines with no GPU too."""

import contextlib
import gc
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import lapgan_fast as lf
from lapgan_fast import backends, ranks, runs, torch_private
from lapgan_fast.nets.precision import uses_bfloat16
from lapgan_fast.pyramid import device_tables, execute, tables
from lapgan_fast.training import graphs


@pytest.fixture
def cuda(monkeypatch):
    """Two GPUs, of which the first is the current one, and too old for bfloat16."""
    state = SimpleNamespace(current=0)

    @contextlib.contextmanager
    def device(wanted):
        before, state.current = state.current, wanted if isinstance(wanted, int) else wanted.index
        try:
            yield
        finally:
            state.current = before

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: state.current == 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: [(7, 5), (9, 0)][gpu])
    return state


def test_the_tensors_gpu_is_asked_and_not_the_current_one(cuda, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(backends._core, "cuda", SimpleNamespace(trouble=["too old", ""].__getitem__), raising=False)
    for name in ("_cuda_trouble", "_warn_if_old"):
        monkeypatch.setattr(backends, name, getattr(backends, name).__wrapped__)
    old, new = torch.device("cuda", 0), torch.device("cuda", 1)
    assert backends.resolve("", new) == "cuda" and uses_bfloat16("auto", new)
    with pytest.warns(UserWarning, match=r"capability 7\.5; below 8\.0"):
        assert backends.resolve("", old) == "triton" and not uses_bfloat16("auto", old)


@pytest.fixture
def distributed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(ranks, "distributed", stand_in := mock.Mock(**{"is_initialized.return_value": False}))
    return stand_in


def test_each_rank_takes_its_own_gpu(cuda, distributed):
    with FakeTensorMode(), mock.patch.object(torch, "empty", return_value=SimpleNamespace(device="cuda:0")):
        device = runs.default_device("cuda")
    with ranks.process_group(device) as world:
        assert world.device == torch.device("cuda", 1) and cuda.current == 1
    assert cuda.current == 0
    distributed.destroy_process_group.assert_called_once()


def test_a_rank_that_fails_does_not_wait_for_the_others(cuda, distributed):
    with pytest.raises(FloatingPointError), ranks.process_group(torch.device("cuda")):
        raise FloatingPointError
    distributed.init_process_group.assert_called_once()
    distributed.destroy_process_group.assert_not_called()


def test_an_old_graph_is_gone_before_the_next_is_captured(monkeypatch):
    events = []

    class Graph:
        def __init__(self):
            events.append("capture")

        def replay(self):
            events.append("replay")

        def reset(self):
            events.append("reset")

    monkeypatch.setattr(graphs, "torch", stand_in := mock.MagicMock())
    stand_in.cuda.CUDAGraph = Graph
    step = graphs.GraphedStep(lambda x: 2 * x, torch.device("cuda", 0))
    for epoch in (0, 0, 0, 0, 1):
        step(0, epoch, torch.ones(1))
    assert events == ["capture", "replay", "replay", "reset", "capture", "replay"]


@pytest.mark.parametrize("name", ["parzen_sum", "parzen_gradients", "nearest", "grouped_distances", "pyramid"])
def test_ops_that_wait_for_the_gpu_stay_out_of_cuda_graphs(name):
    assert (torch.Tag.cudagraph_unsafe in getattr(torch.ops.lapgan_fast, name).default.tags) == (name != "pyramid")


@pytest.mark.parametrize("capturing", [False, True])
def test_tables_come_from_outside_the_callers_pool_and_are_freed_unless_captured(capturing, monkeypatch):
    allocating = []

    def to(tensor, device):
        allocating.append(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream := mock.Mock())
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "stream 7")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    monkeypatch.setattr(device_tables, "_captured", set())
    uploads = device_tables.DeviceTables(torch.float32, torch.device("cuda", 7 + capturing))
    weights = weakref.ref(uploads.upload(tables.table("reduce", False, "box", (), 10, 5).stored)[1])
    assert uploads.used_on_current_stream() == uploads.used_on_current_stream() == 7
    assert len(allocating) == 2 and threading.current_thread() not in allocating
    assert record_stream.call_args_list == [mock.call("stream 7")] * (0 if capturing else 2)
    del uploads
    gc.collect()
    assert (weights() is not None) == capturing


@pytest.mark.parametrize("call", ["loss", "blend"])
def test_weights_are_checked_without_reading_a_value_on_the_host(call):
    """A meta tensor has no values, so any wait for one would raise."""
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    x = torch.empty(2, 3, 16, 16, device="meta")
    with Recording():
        if call == "loss":
            lf.laplacian_loss(x, x, 2, mask=x[0], weights=x[0, 0, 0, :3])
        else:
            lf.blend([x, x], [x[0], 0.5], 2)
    assert torch.ops.aten._assert_async.msg in seen


def test_a_call_allocates_and_launches_on_its_tensors_gpu(cuda, monkeypatch):
    monkeypatch.setattr(torch_private, "current_gpu", torch.cuda.current_device)
    for gpu in (0, 1):
        assert execute._on_gpu(gpu, lambda *_: cuda.current)([]) == gpu and cuda.current == 0
