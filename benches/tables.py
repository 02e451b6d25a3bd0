"""Rewrite the tables of docs/benchmarks.md from benches/results.json."""

import json
import math
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
NOT_RIVALS = ("ours", "ours, backward", "copy", "read", "planar float32")
SHAPES = ("1x3x32x32", "128x3x32x32", "128x3x64x64", "16x3x256x256", "odd", "1080p", "8x3x1024x1024")

Cases = dict[str, dict[str, Any]]


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def against_best(case: dict[str, Any], ours: str = "ours") -> list[str]:
    seconds = case["seconds"]
    rival = min((name for name in seconds if name not in NOT_RIVALS), key=seconds.__getitem__)
    return [duration(seconds[ours]), rival, duration(seconds[rival]), f"**{seconds[rival] / seconds[ours]:.1f}x**"]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


RACE = ["ours", "fastest peer", "its time", "speed-up"]


def pyramids(cases: Cases) -> str:
    rows = []
    for op in ("laplacian_pyramid", "reconstruct", "pyr_down", "pyr_up"):
        ratios = []
        for shape in SHAPES:
            case = cases[f"pyramid[{op}-{shape}]"]
            seconds, name = case["seconds"], "x".join(map(str, case["shape"]))
            rates = [f"{case['bytes'] / seconds[job] / 1e9:.0f}" for job in ("ours", "copy")]
            rows.append([f"`{op}`", name, *against_best(case), *rates])
            ratios.append(seconds[against_best(case)[1]] / seconds["ours"])
        mean = math.prod(ratios[1:]) ** (1 / len(ratios[1:]))
        rows.append([f"`{op}`", "geometric mean, without the first", "", "", "", f"**{mean:.1f}x**", "", ""])
    return table(["op", "shape", *RACE, "GB/s", "copy, GB/s"], rows)


def single(cases: Cases) -> str:
    rows = []
    for op in ("laplacian_pyramid", "reconstruct", "pyr_down", "pyr_up"):
        seconds = cases[f"pyramid[{op}-1x3x32x32]"]["seconds"]
        in_torch = {name: time for name, time in seconds.items() if not name.startswith(("OpenCV", "kornia-rs"))}
        rows.append([f"`{op}`", *against_best({"seconds": in_torch})])
    return table(["op", *RACE], rows)


def loss(cases: Cases) -> str:
    rows = []
    for case in (cases[f"loss[{shape}]"] for shape in SHAPES):
        peaks = [f"{case['peak_bytes'][name] / 2**20:.3g}" for name in ("ours", "torch.compile")]
        rows.append(["x".join(map(str, case["shape"])), *against_best(case), *peaks])
    return table(["shape", *RACE, "our peak, MiB", "compiled peak, MiB"], rows)


def variants(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        if match := re.fullmatch(r"variant\[(.*)-(pyr_down|laplacian_pyramid)-(.*)\]", name):
            relative = case["seconds"]["ours"] / case["seconds"]["planar float32"]
            rows.append([match[1], f"`{match[2]}`", match[3], *against_best(case), f"{relative:.1f}x"])
    return table(["variant", "op", "shape", *RACE, "time against planar float32"], rows)


def parzen(cases: Cases) -> str:
    jobs = ("cifar10", "generated", "z-scored", "photos", "ten sigmas", "sigma 5", "white noise")
    named = [
        (f"{job}, " + " x ".join(f"{n:,}" for n in cases[f"parzen[{job}]"]["shape"]), f"parzen[{job}]") for job in jobs
    ]
    named += [
        ("posterior mean", "mean_and_gradient"),
        ("forward and backward", "mean_and_gradient"),
        ("`nearest`, k = 10", "nearest"),
    ]
    named += [
        (f"{n} queries, {how}", f"few_queries[{n}-{how}]") for how in ("prepared", "unprepared") for n in (1, 8, 128)
    ]
    named += [(f"{n} dimensions", f"few_dimensions[{n}]") for n in (2, 8, 16, 32, 64)]
    rows = []
    for title, name in named:
        ours = "ours, backward" if "backward" in title else "ours"
        cells = against_best(cases[name], ours)
        rows.append(
            [title, *cells, *(f"{cases[name]['error'][job]:.0e}".replace("0e+00", "0") for job in (ours, cells[1]))]
        )
    return table(["job", *RACE, "our error", "its error"], rows)


def streaming(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        seconds, argument = case["seconds"], name[name.find("[") + 1 : -1]
        if name.startswith("conditional"):
            figure = f"{seconds['ours'] / seconds['read']:.2f}x the time of `samples.sum()`"
            rows.append([f"`parzen_conditional`, samples {argument}", duration(seconds["ours"]), figure])
        elif name.startswith("memory"):
            figure = f"{case['peak_bytes']['ours'] / 2**20:.0f} MiB beyond the inputs"
            rows.append([f"10,000 queries, {int(argument):,} samples", duration(seconds["ours"]), figure])
    return table(["job", "time", ""], rows)


def main() -> None:
    results, page = json.loads((ROOT / "benches" / "results.json").read_text()), ROOT / "docs" / "benchmarks.md"
    about = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    parts = {make.__name__: make(results["cases"]) for make in (pyramids, single, loss, variants, parzen, streaming)}
    parts["machine"] = (
        f"{about['cpu']}; {about['threads']} threads, {about['instruction_set']}. Python {about['python']}, {versions}."
    )
    text = re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}", page.read_text(), flags=re.S
    )
    page.write_text(text)


if __name__ == "__main__":
    main()
