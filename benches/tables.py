"""Rewrite the marked parts of README.md and docs/benchmarks.md, and the chart, from the results files."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cpu_tables
import gpu_record
import gpu_tables
import results
import summary

ROOT = Path(__file__).resolve().parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
CPU_RESULTS = ROOT / "benches" / "results.json"
MARKED_PART = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.S)


def machine_text(about: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    hardware = about["gpu"] or f"{about['cpu']}; {about['threads']} threads, {about['instruction_set']}"
    commit = f" Commit {about['commit']}." if "commit" in about else ""
    return f"{hardware}. Python {about['python']}, {versions}.{commit}"


def written(parts: dict[str, Any], path: Path, select: Callable[..., results.Measured]) -> tuple[str, dict[str, str]]:
    """The machine of the first part, and each part's text. A part from another machine names it."""
    measured = results.read(path)
    texts, usual_machine = {}, ""
    for name, (write, pattern) in parts.items():
        about, cases = select(measured, pattern)
        usual_machine = usual_machine or machine_text(about)
        texts[name] = write(cases)
        if machine_text(about) != usual_machine:
            texts[name] += f"\n\nMeasured on {machine_text(about)}"
    return usual_machine, texts


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    cpu_machine, cpu_parts = written(cpu_tables.PARTS, CPU_RESULTS, results.of_one_machine)
    gpu_machine, gpu_parts = written(gpu_tables.PARTS, gpu_record.RESULTS, results.latest)
    parts = cpu_parts | gpu_parts | {"machine": cpu_machine, "gpu_machine": gpu_machine}
    parts["gpu_has_run"] = gpu_record.what_has_run(json.loads(gpu_record.RESULTS.read_text())["check"])

    def filled(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        return f"{opening}{parts[name]}\n{closing}"

    return {page: MARKED_PART.sub(filled, page.read_text()) for page in PAGES}


def main() -> None:
    for page, text in pages().items():
        page.write_text(text)
    cases = results.of_one_machine(results.read(CPU_RESULTS), summary.ALL_CASES).cases
    summary.draw_chart(cases, ROOT / "docs" / "images" / "speed.png")


if __name__ == "__main__":
    main()
