"""Turns exceptions and warnings into single lines on stderr."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from voxloom.cli.output import note

# The extra that supplies each optional module.
EXTRAS = {
    **dict.fromkeys(("torch", "safetensors", "matplotlib", "PIL"), "torch"),
    **dict.fromkeys(("dask", "distributed"), "dask"),
    "pye57": "e57",
}


def debugging() -> bool:
    return bool(os.environ.get("VOXLOOM_DEBUG"))


def explain(error: BaseException) -> str:
    """Say in one line what went wrong."""
    text = str(error)
    if isinstance(error, ModuleNotFoundError) and (module := (error.name or "").partition(".")[0]) in EXTRAS:
        text = f'this needs {module}, which is not installed. Run: pip install "voxloom[{EXTRAS[module]}]"'
    elif isinstance(error, OSError) and error.filename is not None:
        text = f"{error.filename}: {error.strerror}."
    elif isinstance(error, MemoryError):
        text = f"there is not enough memory. Split the cloud into tiles, or thin it first. {text}"
    elif not isinstance(error, ValueError | TypeError | OSError | ImportError):
        text = f"{type(error).__name__}: {text} (set VOXLOOM_DEBUG=1 for the traceback)"
    return " ".join(text.split())


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that a failure is one line and status 1, and Ctrl-C is status 130."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # one library telling another
                warnings.showwarning = lambda message, *_, **__: note(f"warning: {' '.join(str(message).split())}")
                command(*args, **kwargs)
            sys.stdout.flush()
        except (typer.Exit, typer.BadParameter, BrokenPipeError):  # Typer's to handle
            raise
        except KeyboardInterrupt:
            note("interrupted")
            raise typer.Exit(130) from None
        except Exception as error:
            if debugging():
                raise
            note(f"error: {explain(error)}")
            raise typer.Exit(1) from None

    return run
