"""The library names its own arguments, and the command line turns them into options."""

import ast
import re
from pathlib import Path

import pytest

from lapgan_fast_cli.messages import with_options

PACKAGE = Path(__file__).resolve().parents[1] / "lapgan_fast"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `size=`", "set --size"),
        ("go on with `accept_data=True`", "go on with --accept-data"),
        ("as in `pixel_range=(-1, 1)`", "as in --pixel-range -1 1"),
        ("with `init='my runs/$HOME'`", "with --init 'my runs/$HOME'"),
        ("use `conditional=False`", "use --unconditional"),
        ("use `copy=True` or `stream`", "use `copy=True` or `stream`"),
        ("cannot read `size=a b`.png", "cannot read `size=a b`.png"),
    ],
)
def test_arguments_become_options(message, expected):
    assert with_options(message, ["--size", "--accept-data", "--pixel-range", "--init"]) == expected


def test_the_library_names_no_option():
    """In a message, that is. A docstring may name a whole command, between backticks."""
    found = [
        f"{path.name}: {node.value}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "commands"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if re.search(r"(^|[\s`])--[a-z]", re.sub(r"`lapgan-fast [^`]*`", "", node.value))
    ]
    assert not found
