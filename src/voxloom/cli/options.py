"""Options that several commands share."""

import os
import re
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[
    str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N; auto is the GPU if there is one.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist already.")]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Share the files out over this Dask cluster.")
]
Wait = Annotated[
    float, typer.Option("--wait", min=0, metavar="SECONDS", help="How long the cluster may be without workers.")
]
WAIT = 15
Format = Annotated[
    str | None,
    typer.Option("--format", metavar="EXT", help="The format of files written to a folder; by default each input's."),
]
Columns = Annotated[
    str | None,
    typer.Option("--columns", metavar="NAMES", help="The columns of a text, .bin or .npy input, such as id,y,x,z."),
]
Delimiter = Annotated[
    str | None,
    typer.Option(
        "--delimiter",
        metavar="CHAR",
        parser=lambda text: {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text),
        help="What separates values in a text input: a character, tab or space.",
    ),
]
Decimal = Annotated[
    str | None, typer.Option("--decimal", metavar="CHAR", help="The decimal mark of a text input: a point or a comma.")
]


def choose_device(name: str) -> str:
    """Return "cpu" or a PyTorch device that exists. PyTorch is imported only where there may be a GPU."""
    if name == "cpu" or (name == "auto" and not (has_gpu_driver() and find_spec("torch") and find_spec("triton"))):
        return "cpu"
    if not re.fullmatch(r"auto|[a-z]+(:\d{1,3})?", name):
        raise ValueError(f"--device is {name!r}. Choose auto, cpu, cuda or cuda:N.")
    import torch

    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    count = getattr(getattr(torch, kind, None), "device_count", int)()
    if int(index or 0) >= count:
        raise ValueError(f"--device is {name!r}, but PyTorch finds {count} {kind} device(s). Use --device cpu.")
    return "cpu" if kind == "cpu" else name


def has_gpu_driver() -> bool:
    """Whether there may be a GPU, which is far quicker to learn than whether PyTorch finds one."""
    import ctypes

    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")  # AMD's
    return True
