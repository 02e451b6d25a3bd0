import json

from lapgan_fast.runs import Run


def test_the_paper_in_one_command_that_resumes(shapes_file, cli, tmp_path):
    (small := tmp_path / "small.toml").write_text("generator_width = 4\ndiscriminator_width = 4\nbatch_size = 4\n")
    command = ["paper", shapes_file, "--out", out := tmp_path / "paper", "--config", small, "--samples", 30]
    cli(*command, "--steps", 1)
    printed = cli(*command, "--steps", 2)
    runs = [Run(out / name) for name in ("gan", "lapgan", "cc-lapgan", "dcgan")]
    assert [(run.read()[0].conditional, run.progress(0).step) for run in runs] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    rows = json.loads((out / "scores.json").read_text())["rows"]
    assert ["multiscale" in row for row in rows[:4]] == [False, True, True, False]
    assert f"{rows[1]['multiscale']['mean']:.0f} ±" in printed and "-1799 ± 826" in printed
    page = (out / "report.html").read_text()
    assert all(title in page for title in ("Real images and samples", "Nearest training images", "Coarse to fine"))
