"""Rewrite the tables and the chart of docs/benchmarks.md, and the README's table, from the results files."""

import json
import math
import re
from pathlib import Path
from typing import Any

import gpu_record
import results
from matplotlib.figure import Figure
from results import Cases

ROOT = Path(__file__).resolve().parents[1]
NOT_RIVALS = ("ours", "ours, backward", "copy", "read", "pause", "planar float32", "ours, in Triton alone")
GRAPHED = ", in a graph"
SHAPES = ("1x3x32x32", "128x3x32x32", "128x3x64x64", "16x3x256x256", "odd", "1080p", "8x3x1024x1024")
MORE_SHAPES = ("256x1x28x28", "4x2x480x854", "2x4x721x1281", "12 megapixels")
PYRAMID_CALLS = "blend|gaussian_|laplacian_|pyr_|reconstruct"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def against_best(case: dict[str, Any], ours: str = "ours") -> list[str]:
    seconds = case["seconds"]
    # Either both sides are replayed from CUDA graphs, or neither is.
    alike = [name for name in seconds if name.endswith(GRAPHED) == ours.endswith(GRAPHED)]
    rival = min((name for name in alike if name.removesuffix(GRAPHED) not in NOT_RIVALS), key=seconds.__getitem__)
    return [duration(seconds[ours]), rival, duration(seconds[rival]), f"**{seconds[rival] / seconds[ours]:.1f}x**"]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


RACE = ["ours", "fastest peer", "its time", "speed-up"]


def pyramids(cases: Cases) -> str:
    rows = []
    for op in ("laplacian_pyramid", "reconstruct", "pyr_down", "pyr_up"):
        ratios = []
        found = [cases[f"pyramid[{op}-{shape}]"] for shape in SHAPES + MORE_SHAPES]
        for case in sorted(found, key=lambda case: math.prod(case["shape"])):
            seconds, name = case["seconds"], "x".join(map(str, case["shape"]))
            rates = [f"{case['bytes'] / seconds['ours'] / 1e9:.0f}", f"{seconds['ours'] / seconds['copy']:.1f}x"]
            rows.append([f"`{op}`", name, *against_best(case), *rates])
            ratios.append(seconds[against_best(case)[1]] / seconds["ours"])
        mean = math.prod(ratios[1:]) ** (1 / len(ratios[1:]))
        rows.append([f"`{op}`", "geometric mean, without the first", "", "", "", f"**{mean:.1f}x**", "", ""])
    return table(["op", "shape", *RACE, "GB/s", "time against a copy"], rows)


def single(cases: Cases) -> str:
    rows = []
    for op in ("laplacian_pyramid", "reconstruct", "pyr_down", "pyr_up"):
        seconds = cases[f"pyramid[{op}-1x3x32x32]"]["seconds"]
        in_torch = {name: time for name, time in seconds.items() if not name.startswith(("OpenCV", "kornia-rs"))}
        rows.append([f"`{op}`", *against_best({"seconds": in_torch})])
    return table(["op", *RACE], rows)


def then_read(cases: Cases) -> str:
    rows = [
        [f"`{op}`", shape, *against_best(case)] for name, case in cases.items() for op, shape in [_parameters(name)]
    ]
    return table(["op", "shape", *RACE], rows)


def _parameters(name: str) -> list[str]:
    """Of a case's name, such as "axes[audio-forward]"."""
    return name[name.index("[") + 1 : -1].split("-")


def axes(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        direction = {"forward": "forward", "both": "forward and backward"}[_parameters(name)[1]]
        rows.append([_parameters(name)[0], "x".join(map(str, case["shape"])), direction, *against_best(case)])
    return table(["input", "shape", "passes", *RACE], rows)


def new_length(cases: Cases) -> str:
    first, later = (duration(cases["new_length"]["seconds"][name]) for name in ("ours", "a length seen before"))
    return f"Five levels of about 160,000 samples take {first} at a new length, and {later} at one seen before."


def blend(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        race = against_best(case)
        rows.append(
            [*_parameters(name), *race, *(f"{case['peak_bytes'][job] / 2**20:.0f}" for job in ("ours", race[1]))]
        )
    return table(["pictures", *RACE, "our peak, MiB", "its peak, MiB"], rows)


def loss(cases: Cases) -> str:
    rows = []
    for case in (cases[f"loss[{shape}]"] for shape in SHAPES):
        peaks = [f"{peak / 2**20:.3g}" for peak in case["peak_bytes"].values()]
        rows.append(["x".join(map(str, case["shape"])), *against_best(case), *peaks])
    for option in ("a mask", "learned weights", "l2", "charbonnier", "each item"):
        rows.append([f"16x3x256x256, {option}", *against_best(cases[f"loss_with[{option}]"]), "", ""])
    return table(["shape", *RACE, "our peak, MiB", "its peak, MiB"], rows)


def variants(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        if match := re.fullmatch(r"variant\[(.*)-(pyr_down|laplacian_pyramid)-(.*)\]", name):
            relative = case["seconds"]["ours"] / case["seconds"]["planar float32"]
            rows.append([match[1], f"`{match[2]}`", match[3], *against_best(case), f"{relative:.1f}x"])
    return table(["variant", "op", "shape", *RACE, "time against planar float32"], rows)


def parzen(cases: Cases) -> str:
    jobs = ("cifar10", "generated", "z-scored", "photos", "ten sigmas", "sigma 5", "white noise")
    jobs += ("uint8, sigma 2", "uint8, sigma 5", "DINOv2", "Inception")
    named = [
        (f"{job}, " + " x ".join(f"{n:,}" for n in cases[f"parzen[{job}]"]["shape"]), f"parzen[{job}]") for job in jobs
    ]
    named += [
        ("posterior mean", "mean_and_gradient"),
        ("forward and backward", "mean_and_gradient"),
        ("a step of fitting a sigma for each sample, 10,000 x 10,000 x 384", "fitted_sigmas"),
        ("`nearest`, k = 10, cifar10", "nearest[cifar10]"),
        ("`nearest`, k = 10, DINOv2", "nearest[dinov2]"),
        ("`nearest`, k = 10, Inception", "nearest[inception]"),
    ]
    for how in ("prepared with a copy", "prepared", "unprepared"):
        named += [(f"{n} {'query' if n == 1 else 'queries'}, {how}", f"few_queries[{n}-{how}]") for n in (1, 8, 128)]
    named += [(f"{n} dimensions", f"few_dimensions[{n}]") for n in (2, 8, 16, 32, 64)]
    rows = []
    for title, name in named:
        ours = "ours, backward" if "backward" in title else "ours"
        cells = against_best(cases[name], ours)
        rows.append(
            [title, *cells, *(f"{cases[name]['error'][job]:.0e}".replace("0e+00", "0") for job in (ours, cells[1]))]
        )
    return table(["job", *RACE, "our error", "its error"], rows)


def small_sets(cases: Cases) -> str:
    calls, rows = ("log_prob", "leave_one_out", "select_sigma"), []
    shapes = {tuple(map(int, re.findall(r"\d+", name))) for name in cases}
    for dimensions, count in sorted(shapes):
        races = (against_best(cases[f"small[{dimensions}-{count}-{call}]"]) for call in calls)
        rows.append([f"{count:,} x {dimensions:,}", *(f"{ours}, {ratio}" for ours, _, _, ratio in races)])
    return table(["samples x dimensions", *(f"`{call}`" for call in calls)], rows)


def trees(cases: Cases) -> str:
    rows = [
        [
            name[len("tree[") : -1],
            *against_best(case)[:3],
            f"{min(case['seconds'].values()) / case['seconds']['ours']:.3f}x",
        ]
        for name, case in cases.items()
    ]
    return table(["dimensions", *RACE], rows)


def scores(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        call, count, encoder = re.findall(r"\w+", name)
        race = against_best(case) if len(case["seconds"]) > 1 else [duration(case["seconds"]["ours"]), "", "", ""]
        remarks = [f"differs by {case['difference']:.0e}".replace("0e+00", "0")] if "difference" in case else []
        remarks += [f"{case['peak_bytes']['ours'] / 2**20:.0f} MiB"] if "peak_bytes" in case else []
        if race[1] == "torch.compile":
            remarks.append(f"{case['seconds']['torch'] / case['seconds']['ours']:.1f}x eager torch")
        rows.append(((call, int(count)), [f"`{call}`", f"{int(count):,}, {encoder}", *race, "; ".join(remarks)]))
    return table(["score", "rows of each set", *RACE, ""], [row for _, row in sorted(rows)])


def streaming(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        seconds, argument = case["seconds"], name[name.find("[") + 1 : -1]
        if name.startswith("conditional"):
            figure = f"{seconds['ours'] / seconds['read']:.2f}x the time of `samples.sum()`"
            rows.append([f"`parzen_conditional`, samples {argument}", duration(seconds["ours"]), figure])
        elif name.startswith(("memory", "mapped")):
            figure = f"{case['peak_bytes']['ours'] / 2**20:.0f} MiB beyond the inputs"
            kind = "uint8 samples in a memory map" if name.startswith("mapped") else "samples"
            rows.append([f"10,000 queries, {int(argument):,} {kind}", duration(seconds["ours"]), figure])
    return table(["job", "time", ""], rows)


def ratios(case: dict[str, Any], rivals: list[str], ours: str = "ours") -> list[str]:
    """A tuned rival counts with the better of its eager and its compiled form."""
    seconds = dict(case["seconds"])
    if "tuned, eager" in seconds:
        seconds["tuned"] = min(seconds["tuned"], seconds["tuned, eager"])
    return [
        duration(seconds[ours]),
        *(f"{seconds[name] / seconds[ours]:.1f}x" if name in seconds else "" for name in rivals),
    ]


def training(cases: Cases) -> str:
    rivals, rows = ["plain", "tuned", "plain, a process per level", "tuned, a process per level"], []
    for name, case in cases.items():
        per_step = {"seconds": {job: seconds / case["steps"] for job, seconds in case["seconds"].items()}}
        rows.append([name.removeprefix("training[")[:-1], *ratios(per_step, rivals)])
    return table(["preset", "our step at every level", *(f"against {rival}" for rival in rivals)], rows)


def sampling(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        preset, count = name.removeprefix("sampling[")[:-1].rsplit("-", 1)
        share = case["seconds"].get("matrix products", 0) / case["seconds"]["ours"]
        rows.append(
            [f"`{preset}`, {int(count):,} samples", *ratios(case, ["plain", "tuned"]), f"{share:.0%}" * bool(share)]
        )
    return table(["job", "ours", "against plain", "against tuned", "of the matrix rate"], rows)


def folders(cases: Cases) -> str:
    rows = [
        [
            f"{case['pictures']:,} {name.removeprefix('folder[')[:-1]}",
            *ratios(case, ["ImageFolder", "ImageFolder, tuned"]),
            duration(case["seconds"]["ours, cached"]),
        ]
        for name, case in cases.items()
    ]
    return table(["folder", "ours", "against ImageFolder", "against tuned ImageFolder", "ours from the cache"], rows)


def breadth(cases: Cases) -> str:
    sizes, rows = ("small", "large", "ten times"), []
    for name in cases:
        if match := re.fullmatch(r"(breadth|command)\[(.*)-small\]", name):
            found, command = [cases[name.replace("small", size)] for size in sizes], match[1] == "command"
            cells = [duration(c["seconds"]["ours"]) + ("" if command else f", {against_best(c)[3]}") for c in found]
            peaks = " / ".join(f"{case['peak_bytes']['ours'] / 2**20:.0f}" for case in found[1:])
            beside = "" if command else against_best(found[2])[1]
            rows.append([f"`{'lapgan-fast ' * command}{match[2]}`", beside, *cells, peaks])
    return table(["call", "beside", *sizes, "peak MiB, large / ten times"], rows)


def start(cases: Cases) -> str:
    seconds = cases["start"]["seconds"]
    return (
        f"`import lapgan_fast` adds {duration(cases['start']['import_seconds'])} to torch's own "
        f"{duration(seconds['import torch'])}. `lapgan-fast --help` answers in {duration(seconds['ours'])}, and "
        f"`lapgan-fast info` in {duration(seconds['info'])}."
    )


def gpu_pyramids(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        if name.startswith(("pyr_", "laplacian")):
            op, shape = name[:-1].split("[")
            graphed = against_best(case, "ours" + GRAPHED) if "ours" + GRAPHED in case["seconds"] else [""] * 4
            eager = against_best(case)
            rows.append([f"`{op}`", shape, graphed[0], graphed[3], eager[0], eager[3], _peer_name(eager[1])])
    header = ["op", "shape", "ours in a graph", "speed-up, both in graphs", "ours, no graph", "speed-up, no graphs"]
    return table([*header, "fastest peer, no graph"], rows)


def gpu_parzen(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        time, rival, _, ratio = against_best(case)
        against_tf32 = min(time for job, time in case["seconds"].items() if "TF32" in job) / case["seconds"]["ours"]
        errors = [f"{case['error'][job]:.0e}" if "error" in case else "" for job in ("ours", rival)]
        rows.append([name[7:-1], case["data"], time, f"{against_tf32:.1f}x", f"{ratio} {_peer_name(rival)}", *errors])
    return table(["job", "data", "ours", "against TF32", "against the fastest peer", "our error", "its error"], rows)


def host(cases: Cases) -> str:
    rows = []
    for case in cases.values():
        ours, floor = case["seconds"]["ours"], case["seconds"].get("an empty Function")
        ratio = f"{ours / floor:.2f}x" if floor else ""
        rows.append([case["title"], *map(str, case["counts"]), duration(ours), ratio])
    header = ["call", "launches", "allocations", "synchronisations", "host time", "against an empty Function"]
    return table(header, sorted(rows, key=lambda row: (row[0].split(",")[0], len(row[0]), row[0])))


def gpu_models(cases: Cases) -> str:
    titles = {"training": "50 steps at every level", "sampling": "50,000 samples"}
    rows = [
        [f"`{preset}`, {title}", *ratios(cases[f"{job}[{preset}]"], ["plain", "tuned"])]
        for job, title in titles.items()
        for preset in ("default", "cifar10-paper")
        if f"{job}[{preset}]" in cases
    ]
    return (
        table(["job", "ours", "against eager", "against compiled, with graphs"], rows)
        if rows
        else "Training and sampling have not been raced on a GPU."
    )


PEER_NAMES = {
    "conv": "convolutions",
    "conv, channels-last": "convolutions",
    "conv, compiled": "compiled convolutions",
    "dense": "dense products",
    "dense, compiled": "compiled dense products",
    "TF32": "a TF32 product",
    "TF32, compiled": "a compiled TF32 product",
    "float16, compiled": "a compiled float16 product",
    "NumPy": "a NumPy product",
    "torch.compile": "a compiled product",
}
# A title, and its case on a CPU and on a GPU.
HEADLINES = [
    ("`laplacian_pyramid`, 128x3x32x32", "pyramid[laplacian_pyramid-128x3x32x32]", "laplacian_pyramid[128x3x32x32]"),
    (
        "`laplacian_pyramid`, 8x3x1024x1024",
        "pyramid[laplacian_pyramid-8x3x1024x1024]",
        "laplacian_pyramid[8x3x1024x1024]",
    ),
    ("`laplacian_loss` with backward, 16x3x256x256", "loss[16x3x256x256]", "laplacian_loss[16x3x256x256]"),
    ("Parzen on CIFAR-10, 10,000 x 50,000", "parzen[cifar10]", "parzen[best sigma]"),
]
HEADLINE_CASES = "|".join(re.escape(name) for _, *names in HEADLINES for name in names)


def _peer_name(name: str) -> str:
    name = name.removesuffix(GRAPHED)
    return "OpenCV" if name.startswith("OpenCV") else PEER_NAMES.get(name, name)


def headline_races(cases: Cases) -> list[tuple[str, dict[str, Any], str]]:
    """Each job's title, its case, and which of our times counts: that in a CUDA graph, where there is one."""
    found = [(title, cases[name]) for title, *names in HEADLINES for name in names if name in cases]
    return [(title, case, "ours" + GRAPHED * ("ours" + GRAPHED in case["seconds"])) for title, case in found]


def headline(cases: Cases) -> str:
    rows = []
    for title, case, ours in headline_races(cases):
        time, rival, _, ratio = against_best(case, ours)
        both = ", both in CUDA graphs" if ours.endswith(GRAPHED) else ""
        error = f"{case['error']['ours']:.0e} nats" if "error" in case else "float32 rounding"
        title = title.replace("CIFAR-10", case.get("data", "CIFAR-10"))
        rows.append([title, time, f"{ratio} {_peer_name(rival)}{both}", error])
    return table(["job", "time", "against the fastest peer", "error"], rows)


def chart(by_hardware: dict[str, Cases], path: Path) -> None:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, (hardware, cases) in zip(figure.subplots(1, 2, sharex=True, sharey=True), by_hardware.items()):
        races = headline_races(cases)
        gains = [case["seconds"][against_best(case, ours)[1]] / case["seconds"][ours] for _, case, ours in races]
        axes.bar_label(axes.barh([title.replace("`", "") for title, *_ in races], gains), fmt="%.1fx", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=hardware, xlabel="speed against the fastest peer", xmargin=0.2, ylim=(len(races) - 0.5, -0.5))
    figure.savefig(path, metadata={"Software": None})


def machine(about: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    hardware = about["gpu"] or f"{about['cpu']}; {about['threads']} threads, {about['instruction_set']}"
    commit = f" Commit {about['commit']}." if "commit" in about else ""
    return f"{hardware}. Python {about['python']}, {versions}.{commit}"


# Each part of the pages: what writes it, and the cases that it reads.
CPU_PARTS = {
    "headline": (headline, HEADLINE_CASES),
    "pyramids": (pyramids, "pyramid"),
    "single": (single, "pyramid"),
    "then_read": (then_read, "then_read"),
    "axes": (axes, "axes"),
    "new_length": (new_length, "new_length"),
    "blend": (blend, "blend"),
    "loss": (loss, "loss"),
    "variants": (variants, "variant"),
    "parzen": (parzen, "parzen|mean_and|nearest|few_|fitted_"),
    "small_sets": (small_sets, "small"),
    "trees": (trees, "tree"),
    "streaming": (streaming, "conditional|memory|mapped"),
    "scores": (scores, "precision_recall|feature_likelihood|frechet_distance|kernel_distance"),
    "training": (training, "training"),
    "sampling": (sampling, "sampling"),
    "folders": (folders, "folder"),
    "breadth_pyramids": (breadth, rf"breadth\[({PYRAMID_CALLS})"),
    "breadth": (breadth, rf"breadth\[(?!{PYRAMID_CALLS})|command"),
    "start": (start, "start"),
    "host": (host, "host"),
}
GPU_PARTS = {
    "gpu_headline": (headline, HEADLINE_CASES),
    "gpu_pyramids": (gpu_pyramids, "pyr_|laplacian"),
    "gpu_parzen": (gpu_parzen, r"parzen\["),
    "gpu_models": (gpu_models, "training|sampling"),
}


def written(parts: dict[str, Any], measured: list[results.Measured], select: Any) -> tuple[str, dict[str, str]]:
    """The machine of the first part, and each part's text. A part from another machine names it."""
    texts, usual = {}, ""
    for name, (write, pattern) in parts.items():
        about, cases = select(measured, pattern)
        usual = usual or machine(about)
        texts[name] = write(cases) + ("" if machine(about) == usual else f"\n\nMeasured on {machine(about)}")
    return usual, texts


def main() -> None:
    cpu, gpu = (results.read(ROOT / "benches" / name) for name in ("results.json", "results-gpu.json"))
    cpu_machine, cpu_parts = written(CPU_PARTS, cpu, results.of_one_machine)
    gpu_machine, gpu_parts = written(GPU_PARTS, gpu, results.latest)
    parts = cpu_parts | gpu_parts | {"machine": cpu_machine, "gpu_machine": gpu_machine}
    parts["gpu_has_run"] = gpu_record.what_has_run(json.loads(gpu_record.RESULTS.read_text())["check"])
    on_cpu, on_gpu = results.of_one_machine(cpu, HEADLINE_CASES), results.latest(gpu, HEADLINE_CASES)
    by_hardware = {f"{on_cpu.machine['threads']} CPU cores": on_cpu.cases, on_gpu.machine["gpu"]: on_gpu.cases}
    chart(by_hardware, ROOT / "docs" / "images" / "speed.png")
    for page in (ROOT / "docs" / "benchmarks.md", ROOT / "README.md"):
        marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.S)
        page.write_text(marked.sub(lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}", page.read_text()))


if __name__ == "__main__":
    main()
