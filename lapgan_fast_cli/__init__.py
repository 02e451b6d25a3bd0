"""The command line of `lapgan-fast`: its arguments, and the wording of its errors.

This is a package of its own so that --help need not wait for torch to load. So each command's function only declares
its arguments, and imports the module of `lapgan_fast.commands` that does the work once it is called.
"""

import importlib.metadata
import sys
import warnings
from typing import Annotated, Any

import typer
from typer import Option

from lapgan_fast_cli import messages, model_commands, score_commands

app = typer.Typer(
    help="Train, sample and evaluate Laplacian-pyramid GANs, and score any model's samples.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_given: bool) -> None:
    if is_given:
        print(f"lapgan-fast {importlib.metadata.version('lapgan_fast')}")
        raise typer.Exit


@app.callback()
def _options_before_the_command(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    pass


def info(
    check: Annotated[
        bool, Option("--check", help="Also compare each available back end with the plain-torch reference.")
    ] = False,
) -> None:
    """Show the back ends and the instruction set in use."""
    from lapgan_fast.commands.info import info

    passed = info(check)
    raise typer.Exit(0 if passed else 1)


# --help lists the commands in this order.
app.command()(model_commands.train)
app.command()(model_commands.sample)
app.command()(model_commands.export)
app.command()(model_commands.paper)
app.command()(score_commands.evaluate)
app.command()(score_commands.parzen)
app.command()(score_commands.study)
app.command()(score_commands.study_report)
app.command()(info)


def _one_line(message: object) -> str:
    """Return a library's error or warning as one line that names options instead of Python arguments."""
    from lapgan_fast.terminal import printable

    group: Any = typer.main.get_command(app)
    parameters = [parameter for command in group.commands.values() for parameter in command.params]
    option_names = {name for parameter in parameters for name in parameter.opts}
    reworded = messages.with_options(str(message), option_names)
    return printable(reworded.replace("\n", " "))


def main() -> None:
    """Run the command in `sys.argv`. Bad input ends it with one line instead of a traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {_one_line(message)}\n"
    try:
        app(prog_name="lapgan-fast")
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"Error: {_one_line(error)}")
    except ModuleNotFoundError as error:
        package = (error.name or "").split(".")[0]
        extra = messages.EXTRAS.get(package)
        if extra is None:
            raise
        sys.exit(f'Error: this needs the {extra} extra; in the repository, run: pip install -e ".[{extra}]"')
