"""The text of --help."""

import subprocess
import sys

import typer

import lapgan_fast_cli


def test_every_argument_is_explained():
    commands = typer.main.get_command(lapgan_fast_cli.app).commands
    helps = {(name, argument.name): argument.help or "" for name in commands for argument in commands[name].params}
    assert not [key for key, text in helps.items() if len(text.split()) < 4 or not text.endswith(".")]


def test_help_does_not_load_torch():
    code = """
import sys, typer, lapgan_fast_cli
for command in typer.main.get_command(lapgan_fast_cli.app).commands:
    lapgan_fast_cli.app([command, "--help"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert "--pixel-range" in subprocess.check_output([sys.executable, "-c", code], text=True)
