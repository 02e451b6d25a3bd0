"""Reading a recorded case, and writing its figures as Markdown."""

from typing import Any

Case = dict[str, Any]  # "seconds" holds each job's median time. The other keys are whatever its benchmark noted.

GRAPHED = ", in a graph"
FLOOR = "floor: "  # begins the name of a job that does only a part of our work, and so is no peer
_OTHER_JOBS = ("copy", "read", "pause", "planar float32", "matrix products")
RACE_HEADER = ["ours", "fastest peer", "its time", "speed-up"]


def duration(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e3, "ms")):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def times(ratio: float) -> str:
    """Near 1, and far below it, one decimal would hide a loss."""
    return f"{ratio:.2f}x" if ratio < 1 else f"{ratio:.1f}x"


def mebibytes(count: int) -> str:
    return f"{count / 2**20:.0f}"


def error(value: float) -> str:
    return f"{value:.0e}" if value else "0"


def fastest_rival(case: Case, ours: str = "ours") -> str | None:
    """The fastest peer, or else the case's floor. Either both sides are replayed from CUDA graphs, or neither is."""
    seconds = case["seconds"]
    rivals = [
        name
        for name in seconds
        if name.endswith(GRAPHED) == ours.endswith(GRAPHED)
        and not name.startswith("ours")
        and name.removesuffix(GRAPHED) not in _OTHER_JOBS
    ]
    return min(rivals, key=seconds.__getitem__, default=None)


def speed_up(case: Case, ours: str = "ours") -> float:
    return case["seconds"][fastest_rival(case, ours)] / case["seconds"][ours]


def race(case: Case, ours: str = "ours") -> list[str]:
    """The cells under RACE_HEADER."""
    our_time, rival = duration(case["seconds"][ours]), fastest_rival(case, ours)
    if rival is None:
        return [our_time, "", "", ""]
    return [our_time, rival, duration(case["seconds"][rival]), f"**{times(speed_up(case, ours))}**"]


def against_each(case: Case, rivals: list[str]) -> list[str]:
    """Our time, and our speed-up over each rival. "tuned" counts with the better of its eager and compiled forms."""
    seconds = dict(case["seconds"])
    if "tuned, eager" in seconds:
        seconds["tuned"] = min(seconds["tuned"], seconds["tuned, eager"])
    ratios = [times(seconds[name] / seconds["ours"]) if name in seconds else "" for name in rivals]
    return [duration(seconds["ours"]), *ratios]


def argument(name: str) -> str:
    """What stands between the brackets of a case's name, such as "axes[audio-forward]"."""
    return name[name.index("[") + 1 : -1]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])
