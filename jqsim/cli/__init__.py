"""The `jqsim` command. Heavy imports wait inside the commands, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import jqsim
from jqsim.errors import Error

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jqsim {jqsim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train Flax models on the exact integer arithmetic of the device that will run them.

    Exit status: 0 on success, 1 when a check finds a difference, 2 for a refused input.
    """


@app.command()
def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML config, such as configs/digits.toml.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. By default, a new one under runs/.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.seed=1. May be repeated."),
    ] = None,
) -> None:
    """Train in float, then on the exact integers, and export a .tflite."""
    from jqsim.cli.train import train

    raise typer.Exit(train(config, out, settings or []))


def main() -> None:
    try:
        app(prog_name="jqsim")
    except Error as error:
        print(f"jqsim: {error}", file=sys.stderr)
        sys.exit(2)
