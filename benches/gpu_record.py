"""Which code a GPU check ran, and from that the docs' account of what has run. It needs only the standard library."""

import hashlib
import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS, WHEELS = ROOT / "benches" / "results-gpu.json", ROOT / "wheels"
PACKED = WHEELS / "packed.json"

# The files of each part that runs differently on a GPU, and the stages that check it.
PARTS = {
    "pyramids": (
        ["csrc/cuda/*", "kernels/pyramid.py", "kernels/launch.py", "lapgan_fast/pyramid/*.py"],
        ["info", "tests"],
    ),
    "Parzen": (["kernels/*.py", "lapgan_fast/parzen/*.py"], ["info", "tests"]),
    "training and sampling": (
        ["lapgan_fast/cascade.py", "lapgan_fast/nets/*.py", "lapgan_fast/training/*.py"],
        ["tests", "train"],
    ),
}


def digests() -> dict[str, str]:
    found = {}
    for part, (patterns, _) in PARTS.items():
        files = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
        found[part] = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    return found


def commit() -> str:
    """With "-dirty" if the files differ from it."""
    if (ROOT / ".git").exists():
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=ROOT, text=True
        ).strip()
    if not PACKED.exists():
        return "unknown"
    packed = json.loads(PACKED.read_text())
    return packed["commit"] if packed["digests"] == digests() else packed["commit"].removesuffix("-dirty") + "-dirty"


def what_has_run(check: dict[str, Any]) -> str:
    """As Markdown, for the last check and the code as it now is."""
    stages, now = check["stages"], digests()
    lines = [f"The last check ran on {check['gpu']}, at commit {check['commit']}.", ""]
    lines += ["| stage | outcome |", "| --- | --- |"]
    lines += [f"| {name} | {found['outcome']} |" for name, found in stages.items()]
    lines += ["", "| code | as it is today |", "| --- | --- |"]
    for part, (_, checked_by) in PARTS.items():
        unpassed = [name for name in checked_by if stages.get(name, {}).get("outcome") != "passed"]
        if check["digests"].get(part) != now[part]:
            verdict = "**has changed since, and has not run on a GPU**"
        else:
            verdict = f"**did not pass {' or '.join(unpassed)}**" if unpassed else f"passed {' and '.join(checked_by)}"
        lines.append(f"| {part} | {verdict} |")
    return "\n".join(lines)
