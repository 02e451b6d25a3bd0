"""What only a real GPU can show."""

import numpy as np
import parzen_truth
import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.config import Layers
from lapgan_fast.data.images import Images
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.ranks import RankGroup
from lapgan_fast.training.batches import Store
from lapgan_fast.training.level_trainer import LevelTrainer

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


def test_masks_and_weights_are_checked_without_waiting():
    x, weights = torch.rand(4, 3, 32, 32, device="cuda"), torch.ones(3, device="cuda")
    try:
        for mode in ("default", "error"):  # The first calls upload tables.
            torch.cuda.set_sync_debug_mode(mode)
            loss = lf.laplacian_loss(x, lf.blend([x, x], [x[0], 0.5], 2), 2, mask=x[0], weights=weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss < 1e-5


def test_reduce_overhead_keeps_tables_and_parzen_out_of_its_pool():
    def score(x, y):
        return lf.laplacian_loss(x, y) + lf.parzen_log_prob(x, y, 1.0).mean()

    compiled = torch.compile(score, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # A size that no other test has, so that its tables are uploaded while compiling.
        x, y = torch.rand(2, 4, 3, 37, 41, device="cuda")
        assert_close(compiled(x, y).clone(), score(x, y))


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


@pytest.mark.parametrize("kind", ["smooth", "clustered", "uniform", "flat"])
@pytest.mark.parametrize("dimensions", [9, 256, 3072, 20_000])
def test_products_round_no_worse_than_the_planner_assumes(kind, dimensions):
    from lapgan_fast.parzen import gpu

    if kind in ("uniform", "flat"):
        y = torch.rand(500, dimensions if kind == "uniform" else 1, device="cuda").expand(-1, dimensions).contiguous()
    else:
        y = parzen_truth.draw(kind, 1, 500, dimensions)[1].cuda()
    centre = SampleSet(y, y.device, "").measure().centre
    dots, norms = gpu.product(y, centre, y[:100] - centre)
    norms, truth = norms[:, None] + norms[:100], parzen_truth.distances(y[:100], y).T
    error, (worst, likely) = (norms - 2 * dots - truth).abs(), gpu.rounding(torch.float32, dimensions)
    assert 0 < (error / norms).max() <= worst
    assert (error <= likely * (norms - truth / 2))[truth <= norms].all()


@pytest.mark.parametrize("sigma", [0.3, 20])
def test_samples_stream_from_a_memory_map_in_bounded_memory(sigma, tmp_path, monkeypatch):
    monkeypatch.setattr("lapgan_fast.parzen.tuning.MOST_COPIED_VALUES", 2**22)
    x, y = parzen_truth.draw("smooth", 300, 100_000, 1024)
    np.save(tmp_path / "y.npy", y.numpy())
    mapped, on_gpu = np.load(tmp_path / "y.npy", mmap_mode="r"), x.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for values in (lf.parzen_log_prob(on_gpu, mapped, sigma), lf.Parzen(mapped, device="cuda").log_prob(x, sigma)):
        assert values.is_cuda
        parzen_truth.assert_within_contract(values[:5].cpu(), x[:5], y, sigma)
    assert torch.cuda.max_memory_allocated() - before < 0.75 * y.nbytes
    some = y[:9000].clone().requires_grad_()
    found = [torch.autograd.grad(lf.parzen_log_prob(on_gpu, rows, sigma).sum(), some) for rows in (some, some.cuda())]
    assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_replayed_step_equals_an_eager_one(optimizer, shapes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = {"optimizer": optimizer, "precision": "float32", "batch_size": 50, "mirror": True, "shift": 0}
    facts = {"classes": [], "class_counts": [], "training_images": 120, "fingerprint": ""}
    config = Layers("default", None, settings).resolve((3, 16, 16), **facts)
    for index in range(2):
        replayed, eager = (
            LevelTrainer(config, index, Store(Images(shapes[0]), torch.device("cuda")), RankGroup()) for _ in "ab"
        )
        eager.graphed = None
        # Eight steps cross three epochs, and SGD's settings change with each.
        assert_close(*(torch.stack([trainer.step(step) for step in range(8)]) for trainer in (replayed, eager)))
        assert_close(replayed.state(), eager.state())


def test_levels_train_side_by_side_and_resume(shapes, tmp_path):
    for steps in (100, 400):
        cascade = lf.train(shapes, tmp_path, steps=steps)
    red = cascade.sample(50, "red", seed=0)
    assert red.is_cuda and red[:, 0].mean() > red[:, 2].mean() + 0.1
    assert torch.equal(red[:3], cascade.sample(3, "red", seed=0))
