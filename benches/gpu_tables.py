"""The tables of docs/benchmarks.md that come from results-gpu.json."""

import cells
from cells import GRAPHED, argument, race, table
from results import Cases

PEER_NAMES = {
    "conv": "convolutions",
    "conv, channels-last": "convolutions",
    "conv, compiled": "compiled convolutions",
    "dense": "dense products",
    "dense, compiled": "compiled dense products",
    "TF32": "a TF32 product",
    "TF32, compiled": "a compiled TF32 product",
    "float16, compiled": "a compiled float16 product",
}


def pyramids(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        graphed_time = graphed_ratio = ""
        if "ours" + GRAPHED in case["seconds"]:
            graphed_time, _, _, graphed_ratio = race(case, "ours" + GRAPHED)
        time, rival, _, ratio = race(case)
        op, peer = name.partition("[")[0], PEER_NAMES.get(rival, rival)
        rows.append([f"`{op}`", argument(name), graphed_time, graphed_ratio, time, ratio, peer])
    header = ["op", "shape", "ours in a graph", "speed-up, both in graphs", "ours, no graph", "speed-up, no graphs"]
    return table([*header, "fastest peer, no graph"], rows)


def parzen(cases: Cases) -> str:
    rows = []
    for name, case in cases.items():
        time, rival, _, ratio = race(case)
        tf32_seconds = min(seconds for job, seconds in case["seconds"].items() if "TF32" in job)
        against_tf32 = cells.times(tf32_seconds / case["seconds"]["ours"])
        errors = [cells.error(case["error"][job]) if "error" in case else "" for job in ("ours", rival)]
        rows.append(
            [argument(name), case["data"], time, against_tf32, f"{ratio} {PEER_NAMES.get(rival, rival)}", *errors]
        )
    return table(["job", "data", "ours", "against TF32", "against the fastest peer", "our error", "its error"], rows)


def models(cases: Cases) -> str:
    titles = {"training": "50 steps at every level", "sampling": "50,000 samples"}
    rows = [
        [f"`{preset}`, {title}", *cells.against_each(cases[f"{job}[{preset}]"], ["plain", "tuned"])]
        for job, title in titles.items()
        for preset in ("default", "cifar10-paper")
        if f"{job}[{preset}]" in cases
    ]
    if not rows:
        return "Training and sampling have not been raced on a GPU."
    return table(["job", "ours", "against eager", "against compiled, with graphs"], rows)


PARTS = {
    "gpu_pyramids": (pyramids, "pyr_|laplacian"),
    "gpu_parzen": (parzen, r"parzen\["),
    "gpu_models": (models, "training|sampling"),
}
