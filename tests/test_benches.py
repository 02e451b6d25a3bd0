"""The benchmarks' own machinery, and that their rivals do the job that we do. Nothing here depends on a time."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import bench_axes
import cells
import gpu_record
import parzen_peers
import pyramid_peers
import pytest
import results
import score_peers
import summary
import tables
import torch
from torch.testing import assert_close

import lapgan_fast as lf

BENCHES = Path(__file__).resolve().parents[1] / "benches"


def test_a_figure_stays_with_its_machine_and_no_table_mixes_machines(tmp_path):
    path, old, new = tmp_path / "results.json", {"cpu": "old"}, {"cpu": "new"}
    for case in ("loss[a]", "loss[b]", "start"):
        results.add(path, old, case, {"seconds": 1})
    results.add(path, new, "loss[a]", {"seconds": 2})
    results.add(path, new, "start", {"seconds": 2})
    measured = results.read(path)
    assert results.of_one_machine(measured, "loss") == (old, {"loss[a]": {"seconds": 1}, "loss[b]": {"seconds": 1}})
    assert results.of_one_machine(measured, "start") == (new, {"start": {"seconds": 2}})
    results.add(path, new, "loss[c]", {"seconds": 2})
    with pytest.raises(ValueError, match="no one machine"):
        results.of_one_machine(results.read(path), "loss")
    results.add(path, new, "loss[b]", {"seconds": 2})
    assert [entry.machine for entry in results.read(path)] == [new]


def test_graphs_are_on_both_sides_or_on_neither():
    case = {"seconds": {"ours": 2, "conv": 20, "ours, in a graph": 1, "conv, in a graph": 3, "copy": 0.1}}
    assert cells.race(case)[3] == "**10.0x**"
    assert cells.race(case, "ours, in a graph")[3] == "**3.0x**"


def test_a_slow_case_reaches_pytest_benchmarks_file(tmp_path, monkeypatch):
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # The plugin turns itself off in a worker.
    for name in ("conftest.py", "race.py", "results.py"):
        shutil.copy(BENCHES / name, tmp_path)
    case = "import time\ndef test_slow(compare): compare({'ours': lambda: time.sleep(0.51)}, rounds=1, warm_up=False)"
    (tmp_path / "test_slow.py").write_text(case)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--benchmark-json=saved.json"], cwd=tmp_path, check=True)
    assert [found["name"] for found in json.loads((tmp_path / "saved.json").read_text())["benchmarks"]] == ["test_slow"]


def test_the_dense_rival_computes_what_we_do():
    x, other, mask = torch.rand(3, 2, 3, 21, 30)
    peer, weights, mask = pyramid_peers.DenseProducts(x, 2), torch.rand(3), (mask - 0.3).clamp(min=0)
    assert_close(peer.laplacian_pyramid(x), lf.laplacian_pyramid(x, 2))
    assert_close(peer.blend(x, other, mask), lf.blend([x, other], [mask, 1 - mask], 2))
    assert_close(
        peer.laplacian_loss(x, other, weights, mask), lf.laplacian_loss(x, other, 2, weights=weights, mask=mask)
    )


@pytest.mark.parametrize("shape", [(2, 2, 31), (1, 2, 14, 15, 16)])
def test_rivals_along_other_axes_compute_what_we_do_away_from_the_borders(shape):
    x, dims = torch.rand(shape), tuple(range(2, len(shape)))
    bands = [bench_axes.with_convolutions(x, 1, separable)(x)[0] for separable in (False, True)]
    bands += [torch.from_numpy(bench_axes.with_scipy(x.numpy(), 1, polyphase)[0]) for polyphase in (False, True)]
    inside = (..., *[slice(5, -5)] * len(dims))
    for band in bands:
        assert_close(band[inside], lf.laplacian_pyramid(x, 1, dims=dims)[0][inside])


def test_the_numpy_rival_finds_the_neighbours_that_we_do():
    x, y = torch.rand(20, 5), torch.rand(300, 5)
    assert torch.equal(parzen_peers.numpy_nearest(x, y, 3), lf.nearest(x, y, 3)[1])


def test_the_float16_rival_computes_what_we_do_to_its_own_precision():
    x, y = torch.rand(20, 64), torch.rand(300, 64)
    found = parzen_peers.dense_torch(x, y, [0.5, 2], tile=parzen_peers.float16_tile)
    assert_close(found, lf.parzen_sweep(x, y, [0.5, 2]), atol=0.01, rtol=0)


def test_code_counts_as_run_on_a_gpu_only_if_it_passed_there_unchanged():
    stages = {"info": {"outcome": "passed"}, "tests": {"outcome": "passed"}, "train": {"outcome": "failed"}}
    check = {"gpu": "a GPU", "commit": "abc", "digests": gpu_record.digests() | {"Parzen": "other"}, "stages": stages}
    assert gpu_record.what_has_run(check).splitlines()[-3:] == [
        "| pyramids | passed info and tests |",
        "| Parzen | **has changed since, and has not run on a GPU** |",
        "| training and sampling | **did not pass train** |",
    ]


def test_the_docs_show_the_recorded_results_and_what_has_run_on_a_gpu():
    """If this fails, run benches/tables.py."""
    for page, text in tables.pages().items():
        assert page.read_text() == text


def test_a_family_is_judged_by_its_fastest_peers_and_not_by_floors():
    cases = {
        "blend[2 of 8x8]": {"seconds": {"ours": 2, "slow": 40, "fast": 6, "copy": 1}},
        "breadth[blend-small]": {"seconds": {"ours": 2, "conv": 1}},
        "breadth[blend-large]": {"seconds": {"ours": 2, "floor: a copy": 0.1}},
        "loss[1x3x8x8]": {"seconds": {"ours": 1, "conv": 9}},
    }
    (blending,) = [family for family in summary.FAMILIES if family.title == "Blending"]
    assert summary.speed_ups(blending, cases) == {"blend[2 of 8x8]": 3, "breadth[blend-small]": 0.5}
    assert "We lose 1 of the 3 cases" in summary.losses(cases) and "`blend`, small input" in summary.losses(cases)


def test_the_wasserstein_rival_gives_our_score():
    smooth, rough = lf.pyr_up(torch.rand(16, 3, 16, 16)), torch.rand(16, 3, 32, 32)
    found = score_peers.sliced_wasserstein(lf.laplacian_pyramid(smooth, 1), lf.laplacian_pyramid(rough, 1))
    assert found == pytest.approx(list(lf.sliced_wasserstein(smooth, rough).values()), rel=0.15)
