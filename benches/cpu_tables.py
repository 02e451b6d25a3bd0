"""The tables of docs/benchmarks.md that come from results.json. Each function takes the cases that PARTS names."""

import math
import re

import cells
import summary
from cells import RACE_HEADER, argument, duration, mebibytes, race, table
from results import Cases

PYRAMID_OPS = ("laplacian_pyramid", "reconstruct", "pyr_down", "pyr_up")
SIZES = ("small", "large", "ten times")
PARZEN_JOBS = (
    "cifar10", "generated", "z-scored", "photos", "ten sigmas", "sigma 5", "white noise", "uint8, sigma 2",
    "uint8, sigma 5", "DINOv2", "Inception",
)  # fmt: skip


def _shape(case: cells.Case) -> str:
    return "x".join(map(str, case["shape"]))


def _by_size(cases: Cases, prefix: str) -> list[cells.Case]:
    found = [case for name, case in cases.items() if name.startswith(prefix)]
    return sorted(found, key=lambda case: math.prod(case["shape"]))


def pyramids(cases: Cases) -> str:
    rows = []
    for op in PYRAMID_OPS:
        for case in _by_size(cases, f"pyramid[{op}-"):
            seconds = case["seconds"]
            gigabytes_per_second = f"{case['bytes'] / seconds['ours'] / 1e9:.0f}"
            against_copy = cells.times(seconds["ours"] / seconds["copy"])
            rows.append([f"`{op}`", _shape(case), *race(case), gigabytes_per_second, against_copy])
    return table(["op", "shape", *RACE_HEADER, "GB/s", "time against a copy"], rows)


def one_image_in_torch(cases: Cases) -> str:
    rows = []
    for op in PYRAMID_OPS:
        seconds = cases[f"pyramid[{op}-1x3x32x32]"]["seconds"]
        in_torch = {name: time for name, time in seconds.items() if not name.startswith(("OpenCV", "kornia-rs"))}
        rows.append([f"`{op}`", *race({"seconds": in_torch})])
    return table(["op", *RACE_HEADER], rows)


def races(cases: Cases) -> str:
    return table(["case", *RACE_HEADER], [[summary.described(name), *race(case)] for name, case in cases.items()])


def axes(cases: Cases) -> str:
    rows = [[summary.described(name), _shape(case), *race(case)] for name, case in cases.items()]
    return table(["input", "shape", *RACE_HEADER], rows)


def new_length(cases: Cases) -> str:
    first, later = (duration(cases["new_length"]["seconds"][name]) for name in ("ours", "a length seen before"))
    return f"Five levels of about 160,000 samples take {first} at a new length, and {later} at one seen before."


def _peaks(case: cells.Case) -> list[str]:
    """Ours, and the fastest peer's."""
    peaks = case.get("peak_bytes")
    return [mebibytes(peaks[job]) if peaks else "" for job in ("ours", cells.fastest_rival(case))]


def blend(cases: Cases) -> str:
    rows = [[argument(name), *race(case), *_peaks(case)] for name, case in cases.items()]
    return table(["pictures", *RACE_HEADER, "our peak, MiB", "its peak, MiB"], rows)


def loss(cases: Cases) -> str:
    titled = [(_shape(case), case) for case in _by_size(cases, "loss[")]
    titled += [(f"16x3x256x256, {argument(name)}", case) for name, case in cases.items() if "loss_with" in name]
    rows = [[title, *race(case), *_peaks(case)] for title, case in titled]
    return table(["shape", *RACE_HEADER, "our peak, MiB", "its peak, MiB"], rows)


def variants(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        variant, op, shape = argument(name).rsplit("-", 2)
        against_planar = cells.times(case["seconds"]["ours"] / case["seconds"]["planar float32"])
        rows.append([variant, f"`{op}`", shape, *race(case), against_planar])
    return table(["variant", "op", "shape", *RACE_HEADER, "time against planar float32"], rows)


def parzen(cases: Cases) -> str:
    titled = []  # each row's title, its case's name, and which of our jobs it shows
    for job in PARZEN_JOBS:
        shape = " x ".join(f"{side:,}" for side in cases[f"parzen[{job}]"]["shape"])
        titled.append((f"{job}, {shape}", f"parzen[{job}]", "ours"))
    titled += [
        ("posterior mean, cifar10", "mean_and_gradient", "ours"),
        ("forward and backward, cifar10", "mean_and_gradient", "ours, backward"),
        ("a step of fitting a sigma for each sample, 10,000 x 10,000 x 384", "fitted_sigmas", "ours"),
    ]
    titled += [(f"`nearest`, k = 10, {argument(name)}", name, "ours") for name in cases if name.startswith("nearest")]
    few = [f"few_dimensions[{count}]" for count in (2, 8, 16, 32, 64)]
    for how in ("prepared with a copy", "prepared", "unprepared"):
        few += [f"few_queries[{count}-{how}]" for count in (1, 8, 128)]
    titled += [(summary.described(name), name, "ours") for name in few]

    rows = []
    for title, name, ours in titled:
        case = cases[name]
        errors = [cells.error(case["error"][job]) for job in (ours, cells.fastest_rival(case))]
        rows.append([title, *race(case, ours), *errors])
    return table(["job", *RACE_HEADER, "our error", "its error"], rows)


def _time_and_speed_up(case: cells.Case) -> str:
    ours, _, _, ratio = race(case)
    return f"{ours}, {ratio}" if ratio else ours


def small_sets(cases: Cases) -> str:
    calls = ("log_prob", "leave_one_out", "select_sigma")
    shapes = {tuple(map(int, argument(name).split("-")[:2])) for name in cases}
    rows = []
    for dimensions, count in sorted(shapes):
        figures = [_time_and_speed_up(cases[f"small[{dimensions}-{count}-{call}]"]) for call in calls]
        rows.append([f"{count:,} x {dimensions:,}", *figures])
    return table(["samples x dimensions", *(f"`{call}`" for call in calls)], rows)


def streaming(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        seconds = case["seconds"]
        if name.startswith("conditional"):
            title = f"`parzen_conditional`, samples {argument(name)}"
            cost = f"{seconds['ours'] / seconds['read']:.2f}x the time of `samples.sum()`"
        else:
            kind = "uint8 samples in a memory map" if name.startswith("mapped") else "samples"
            title = f"10,000 queries, {int(argument(name)):,} {kind}"
            cost = f"{mebibytes(case['peak_bytes']['ours'])} MiB beyond the inputs"
        rows.append([title, duration(seconds["ours"]), cost])
    return table(["job", "time", "cost"], rows)


def scores(cases: Cases) -> str:
    rows = {}
    for name, case in cases.items():
        call, count, encoder = re.findall(r"\w+", name)
        difference = cells.error(case["difference"]) if "difference" in case else ""
        peak = mebibytes(case["peak_bytes"]["ours"]) if "peak_bytes" in case else ""
        rows[call, int(count), encoder] = [f"`{call}`", f"{int(count):,}, {encoder}", *race(case), difference, peak]
    header = ["score", "rows of each set", *RACE_HEADER, "the scores differ by", "our peak, MiB"]
    return table(header, [rows[key] for key in sorted(rows)])


def training(cases: Cases) -> str:
    rivals = ["plain", "tuned", "plain, a process per level", "tuned, a process per level"]
    rows = []
    for name, case in cases.items():
        per_step = {job: seconds / case["steps"] for job, seconds in case["seconds"].items()}
        rows.append([argument(name), *cells.against_each({"seconds": per_step}, rivals)])
    return table(["preset", "our step at every level", *(f"against {rival}" for rival in rivals)], rows)


def sampling(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        seconds = case["seconds"]
        share = f"{seconds['matrix products'] / seconds['ours']:.0%}" if "matrix products" in seconds else ""
        rows.append([summary.described(name), *cells.against_each(case, ["plain", "tuned"]), share])
    return table(["job", "ours", "against plain", "against tuned", "of the matrix rate"], rows)


def folders(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        figures = cells.against_each(case, ["ImageFolder", "ImageFolder, tuned"])
        rows.append([f"{case['pictures']:,} {argument(name)}", *figures, duration(case["seconds"]["ours, cached"])])
    return table(["folder", "ours", "against ImageFolder", "against tuned ImageFolder", "ours from the cache"], rows)


def three_sizes(cases: Cases) -> str:
    rows = []
    for name in cases:
        if not name.endswith("-small]"):
            continue
        stem = name.removesuffix("small]")
        small, large, largest = (cases[f"{stem}{size}]"] for size in SIZES)
        call, comma, remark = argument(name).removesuffix("-small").partition(",")
        peaks = " / ".join(mebibytes(case["peak_bytes"]["ours"]) for case in (large, largest))
        figures = [_time_and_speed_up(case) for case in (small, large, largest)]
        rows.append([f"`{call}`{comma}{remark}", cells.fastest_rival(largest) or "", *figures, peaks])
    return table(["call", "beside", *SIZES, "peak MiB, large / ten times"], rows)


def once(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        command, comma, remark = argument(name).partition(",")
        rows.append([f"`{command}`{comma}{remark}", duration(case["seconds"]["ours"])])
    return table(["command", "time"], rows)


def start(cases: Cases) -> str:
    seconds = cases["start"]["seconds"]
    return (
        f"`import lapgan_fast` adds {duration(cases['start']['import_seconds'])} to torch's own "
        f"{duration(seconds['import torch'])}. `lapgan-fast --help` answers in {duration(seconds['ours'])}, and "
        f"`lapgan-fast info` in {duration(seconds['info'])}."
    )


def host(cases: Cases) -> str:
    def natural_order(case: cells.Case) -> tuple[str, int, str]:
        return case["title"].partition(",")[0], len(case["title"]), case["title"]

    rows = []
    for case in sorted(cases.values(), key=natural_order):
        ours, floor = case["seconds"]["ours"], case["seconds"].get("an empty Function")
        rows.append([case["title"], *map(str, case["counts"]), duration(ours), f"{ours / floor:.2f}x" if floor else ""])
    return table(
        ["call", "launches", "allocations", "synchronisations", "host time", "against an empty Function"], rows
    )


# Each marked part of the pages: what writes it, and a pattern for the cases that it reads.
PARTS = {
    "families": (summary.families, summary.ALL_CASES),
    "losses": (summary.losses, summary.ALL_CASES),
    "pyramids": (pyramids, "pyramid"),
    "single": (one_image_in_torch, "pyramid"),
    "then_read": (races, "then_read"),
    "axes": (axes, "axes"),
    "new_length": (new_length, "new_length"),
    "blend": (blend, "blend"),
    "loss": (loss, "loss"),
    "variants": (variants, "variant"),
    "parzen": (parzen, "parzen|mean_and|nearest|few_|fitted_"),
    "small_sets": (small_sets, "small"),
    "trees": (races, "tree"),
    "streaming": (streaming, "conditional|memory|mapped"),
    "scores": (scores, "precision_recall|feature_likelihood|frechet_distance|kernel_distance"),
    "training": (training, "training"),
    "sampling": (sampling, "sampling"),
    "folders": (folders, "folder"),
    "breadth": (three_sizes, "breadth"),
    "commands": (three_sizes, "command"),
    "once": (once, "once"),
    "start": (start, "start"),
    "host": (host, "host"),
}
