"""The formats, and which of them a file is in."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Format(NamedTuple):
    module: str
    encodings: tuple[str, ...] = ("binary",)  # the first is the default; with none, it is only read
    keeps: tuple[str, ...] = ()  # which of a cloud's metadata, or "crs"
    any_attribute: bool = True  # or only columns of fixed meaning


FORMATS = {
    ".ply": Format("ply", ("binary", "text"), ("mesh", "comments")),
    ".pcd": Format("pcd", ("binary", "text", "compressed"), ("grid", "viewpoint")),
    ".las": Format("las", ("binary",), ("crs", "las", "no_data")),
    ".laz": Format("las", ("compressed",), ("crs", "las", "no_data")),
    ".e57": Format("e57", ("binary",), ("crs", "stations")),
    ".ptx": Format("ptx", ()),
    **dict.fromkeys((".xyz", ".csv", ".tsv", ".txt", ".asc"), Format("text", ("text",), ("degrees",))),
    **dict.fromkeys((".pts", ".xyzn", ".xyzrgb"), Format("text", ("text",), any_attribute=False)),
    **dict.fromkeys((".pcd.bin", ".bin"), Format("kitti", any_attribute=False)),
    ".npy": Format("npy"),
}
# How files begin: ours by their module, and others that turn up under a point cloud's name.
_SIGNATURES = {
    "ply": rb"ply\s+(format|comment)",
    "pcd": rb"# \.PCD",
    "las": b"LASF",
    "e57": b"ASTM-E57",
    "npy": b"\x93NUMPY",
}
_STRANGERS = {
    rb"\x1f\x8b\x08[\0\x08]": "a gzip archive. Unpack it first",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"CCB2": "a CloudCompare project. Save the cloud as PLY or LAS there",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Run: git lfs pull",
}


def suffix_of(path: str | os.PathLike[str], format: str | None = None, *, writing: bool = False) -> str:
    """Return the key in `FORMATS` that a file's name, or else `format`, stands for."""
    name = Path(path).name if format is None else f".{format}"
    suffix = next((suffix for suffix in FORMATS if name.lower().endswith(suffix)), None)
    usable = [suffix for suffix, kind in FORMATS.items() if kind.encodings or not writing]
    if suffix is not None and suffix in usable:
        return suffix
    problem = "the extension names no known format" if format is None else f"there is no format {format!r}"
    problem = f"{suffix} files are read but not written" if suffix else problem
    raise ValueError(f"{os.fspath(path)}: {problem}. Use one of: {', '.join(usable)}.")


def check_signature(path: Path, module: str) -> None:
    """Refuse a file whose first bytes contradict its extension."""
    with path.open("rb") as file:
        start = file.read(32)
    for other, signature in _SIGNATURES.items():
        if other != module and re.match(signature, start):
            raise ValueError(f"its contents are {other.upper()}. Give it the extension .{other}.")
    for signature, cure in _STRANGERS.items():
        if re.match(signature, start):
            raise ValueError(f"it is {cure}.")
