"""The `voxloom` command. Each subcommand is the `command` function of the module of that name.

Those modules import NumPy and the rest of voxloom inside their functions, so that `--help` is quick.
"""

import signal
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import voxloom
from voxloom.cli.errors import reported

COMMANDS = ("info", "convert", "downsample", "register", "train", "segment", "demo", "doctor")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"voxloom {voxloom.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Inspect, convert, thin, align and label point clouds.

    \b
    Example:
      voxloom register scan2.laz scan1.laz -o aligned.laz
    """


for _name in COMMANDS:
    app.command(_name)(reported(import_module(f"voxloom.cli.{_name}").command))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with its status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind as for Ctrl-C, removing scratch files
    app(arguments, prog_name="voxloom")
