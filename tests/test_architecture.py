"""docs/architecture.md is true: imports point down its layers, and its tables name exactly the modules that exist."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE, PAGE = ROOT / "lapgan_fast", (ROOT / "docs" / "architecture.md").read_text()


def rows_of_table(first_heading):
    """Each row's cells."""
    (body,) = re.findall(rf"^\| {first_heading} \|.*\n\| ---.*\n((?:\|.*\n)+)", PAGE, re.M)
    return [line.strip("| ").split(" | ") for line in body.splitlines()]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "lapgan_fast":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("lapgan_fast."):
            yield node.module.split(".")[1]


def test_imports_point_down():
    layers = [re.findall(r"`(\w+)`", parts) for _, parts in rows_of_table("layer")]
    depth = {part: number for number, parts in enumerate(layers) for part in parts}
    modules = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.name.startswith("__")]
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in modules
        for part in imported_parts(path)
        if depth[part] < depth[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert modules and not upward


@pytest.mark.parametrize("package", ["pyramid", "parzen", "data", "evaluation", "study", "training", "nets"])
def test_each_module_has_its_row(package):
    listed = {name for names, _ in rows_of_table(f"module of `{package}`") for name in re.findall(r"`(\w+)`", names)}
    assert listed == {path.stem for path in (PACKAGE / package).glob("[!_]*.py")}
