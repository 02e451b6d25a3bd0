"""What only a real GPU can show."""

import parzen_truth
import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def step(x):
    loss = lf.laplacian_loss(lf.reconstruct(lf.laplacian_pyramid(x * x)), x.detach())
    return loss.detach(), *torch.autograd.grad(loss, x)


@pytest.mark.parametrize("side", [32, 300])
def test_pyramids_follow_the_stream_never_wait_and_can_be_captured(side):
    x, graph, stream = (
        torch.rand(4, 3, side, side, device="cuda", requires_grad=True),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        captured = step(x)
    x.detach().uniform_()
    graph.replay()
    assert_close(captured, step(x.detach().clone().requires_grad_()), atol=0, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device():
    x = torch.rand(3, 32, 32)
    assert_close(lf.pyr_down(x.to("cuda:1")).cpu(), lf.pyr_down(x))
    assert_close(lf.parzen_log_prob(x.to("cuda:1"), x.to("cuda:1"), 1).cpu(), lf.parzen_log_prob(x, x, 1))


def test_offsets_past_32_bits():
    x = torch.zeros(33, 8192, 8192, dtype=torch.uint8, device="cuda")
    x[-1] = 7
    assert lf.pyr_down(x)[-2:, -1, -1].tolist() == [0, 7]


def test_the_contract_holds_whatever_tf32_allows(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x, y = (rows.cuda() for rows in parzen_truth.draw("smooth", 900, 20_000, 1024))
    values = lf.parzen_sweep(x, y, [0.1, 2, 20])
    for sigma, row in zip([0.1, 2, 20], values):
        parzen_truth.assert_within_contract(row[:50], x[:50], y, sigma)
    parzen_truth.assert_within_contract(lf.parzen_log_prob(x, y, 0.1)[:50], x[:50], y, 0.1)
    assert torch.equal(values, lf.parzen_sweep(x, y, [0.1, 2, 20]))
