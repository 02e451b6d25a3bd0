"""The results files. Each figure is kept under the machine that measured it, so that no table mixes machines."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

Cases = dict[str, dict[str, Any]]


class Measured(NamedTuple):
    machine: dict[str, Any]  # hardware, threads and versions
    cases: Cases


def read(path: Path) -> list[Measured]:
    """With the machine that measured last at the end."""
    return [Measured(**entry) for entry in json.loads(path.read_text())["machines"]] if path.exists() else []


def add(path: Path, machine: dict[str, Any], case: str, figures: dict[str, Any]) -> None:
    """Another machine's figures stay until this one has measured all of its cases."""
    before = read(path)
    cases = next((entry.cases for entry in before if entry.machine == machine), {})
    cases[case] = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    others = [entry for entry in before if not entry.cases.keys() <= cases.keys()]
    entries = []
    for entry in [*others, Measured(machine, cases)]:
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry.cases[name])}" for name in sorted(entry.cases))
        entries.append(f'{{"machine": {json.dumps(entry.machine)},\n "cases": {{\n{lines}\n}}}}')
    path.write_text('{"machines": [\n' + ",\n".join(entries) + "\n]}\n")


def latest(measured: list[Measured], pattern: str) -> Measured:
    """The cases whose names match, from the latest machine that has any. A GPU's check may stop early."""
    for entry in reversed(measured):
        if cases := {name: case for name, case in sorted(entry.cases.items()) if re.match(pattern, name)}:
            return Measured(entry.machine, cases)
    return Measured(measured[-1].machine, {})


def of_one_machine(measured: list[Measured], pattern: str) -> Measured:
    """The cases whose names match, from the latest machine that has measured all of them."""
    wanted = {name for entry in measured for name in entry.cases if re.match(pattern, name)}
    for entry in reversed(measured):
        if wanted <= entry.cases.keys():
            return Measured(entry.machine, {name: entry.cases[name] for name in sorted(wanted)})
    raise ValueError(f"no one machine has measured all the cases that match {pattern!r}; run them together")
