"""The `voxloom` command. Each subcommand is the `command` function of the module of that name.

Those modules import NumPy and the rest of voxloom inside their functions, so that `--help` is quick.
"""

import io
import signal
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

import voxloom
from voxloom.cli.errors import reported

COMMANDS = ("info", "convert", "downsample", "register", "merge", "train", "segment", "demo", "doctor")

_STYLE: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
_FUNCTIONS = {name: reported(import_module(f"voxloom.cli.{name}").command) for name in COMMANDS}

app = typer.Typer(no_args_is_help=True, **_STYLE)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"voxloom {voxloom.__version__}")
        raise typer.Exit


@app.callback(context_settings=_CONTEXT)
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Inspect, convert, thin, align and label point clouds.

    \b
    Example:
      voxloom register scan2.laz scan1.laz -o aligned.laz
    """


for _name in COMMANDS:
    app.command(_name)(_FUNCTIONS[_name])


def main() -> None:
    """Run a command, and exit with its status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind as for Ctrl-C, removing scratch files
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup has it ignored
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name in a file may be beyond the terminal's encoding
    # Typer expands wildcards, which Windows leaves to each program, only if it reads `sys.argv` itself.
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        # Going through `app` would have Typer import its validators first, which trebles the wait for --help.
        name, alone = sys.argv.pop(1), typer.Typer(**_STYLE)
        alone.command(context_settings=_CONTEXT)(_FUNCTIONS[name])
        alone(prog_name=f"voxloom {name}")
    else:
        app(prog_name="voxloom")
