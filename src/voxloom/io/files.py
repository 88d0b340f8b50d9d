"""`read` and `write`, which pick a format's module by the file's extension."""

import errno
import os
import re
import stat
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.frameworks.checks import check_choice
from voxloom.io.request import Source, Target
from voxloom.runtime.atomic import atomic_path


class Format(NamedTuple):
    module: str
    encodings: tuple[str, ...] = ("binary",)  # the first is the default
    keeps: tuple[str, ...] = ()  # which of `_EXTRAS`
    any_attribute: bool = True  # or only columns of fixed meaning


FORMATS = {
    ".ply": Format("ply", ("binary", "text")),
    ".pcd": Format("pcd", ("binary", "text", "compressed"), ("grid", "viewpoint")),
    ".las": Format("las", ("binary",), ("crs", "las")),
    ".laz": Format("las", ("compressed",), ("crs", "las")),
    **dict.fromkeys((".xyz", ".csv", ".tsv", ".txt", ".asc"), Format("text", ("text",))),
    **dict.fromkeys((".pts", ".xyzn", ".xyzrgb"), Format("text", ("text",), any_attribute=False)),
    **dict.fromkeys((".pcd.bin", ".bin"), Format("kitti", any_attribute=False)),
    ".npy": Format("npy"),
}
_EXTRAS = {
    "crs": "the coordinate system",
    "las": "the LAS header (scales, offsets, point format and records)",
    "grid": "the width and height of the organised cloud",
    "viewpoint": "the viewpoint",
}
# How files begin: ours by their module, and others that turn up under a point cloud's name.
_SIGNATURES = {"ply": rb"ply\s+(format|comment)", "pcd": rb"# \.PCD", "las": b"LASF", "npy": b"\x93NUMPY"}
_STRANGERS = {
    b"\x1f\x8b\x08\x00": "a gzip archive. Unpack it first",
    b"\x1f\x8b\x08\x08": "a gzip archive. Unpack it first",
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"CCB2": "a CloudCompare project. Save the cloud as PLY or LAS there",
    b"ASTM-E57": "an E57 file. Convert it to PLY or LAS, with CloudCompare or PDAL for example",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run: git lfs pull",
}


def suffix_of(path: str | os.PathLike[str], format: str | None = None) -> str:
    """Return the key in `FORMATS` that a file's name, or else `format`, stands for."""
    name = Path(path).name if format is None else f".{format}"
    for suffix in FORMATS:
        if name.lower().endswith(suffix):
            return suffix
    problem = "the extension names no known format" if format is None else f"there is no format {format!r}"
    raise ValueError(f"{os.fspath(path)}: {problem}. Use one of: {', '.join(FORMATS)}.")


def _check_signature(path: Path, module: str) -> None:
    """Refuse a file whose first bytes contradict its extension."""
    with path.open("rb") as file:
        start = file.read(32)
    for other, signature in _SIGNATURES.items():
        if other != module and re.match(signature, start):
            raise ValueError(f"{path}: its contents are {other.upper()}. Give it the extension .{other}.")
    for signature, cure in _STRANGERS.items():
        if start.startswith(signature):
            raise ValueError(f"{path}: it is {cure}.")


def _for_writing(cloud: PointCloud) -> PointCloud:
    """Return NumPy arrays, with pandas' columns of Python strings as text."""
    cloud = (cloud if isinstance(cloud, PointCloud) else PointCloud(cloud)).numpy()
    texts = {
        name: values.astype(np.dtypes.StringDType())
        for name, values in cloud.attributes.items()
        if values.dtype == object and all(isinstance(value, str) for value in values.flat)
    }
    return replace(cloud, attributes={**cloud.attributes, **texts})


def read(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    columns: str | Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
) -> PointCloud:
    """Read a PLY, PCD, LAS, LAZ, XYZ, PTS, CSV, KITTI or nuScenes `.bin`, or `.npy` file.

    Every row is kept, in order, those with NaN included. Points are float32 if the file's are,
    and otherwise float64.

    Args:
        path: The file. Its extension, in any case, gives the format.
        format: An extension to go by instead, such as "csv".
        columns: A name for each column of a text, `.bin` or plain `.npy` file, as a list or as
            "id,y,x,z". They replace a header's names, and "_" skips a column.
        delimiter: What separates the values in a text file; " " is any run of spaces and tabs.
        decimal: The decimal mark of a text file, "." or ",". Both this and the delimiter are
            needed only when the file leaves them open.

    Returns:
        A cloud of NumPy arrays.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, cut short or ambiguous.

    >>> import pathlib, tempfile
    >>> import voxloom as vl
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "survey.csv")
    ...     _ = path.write_text("X;Y;Z;Intensity\\n1,5;2,5;3,5;40\\n")
    ...     cloud = vl.read(path)
    >>> cloud.points.tolist(), cloud.attributes
    ([[1.5, 2.5, 3.5]], {'intensity': array([40])})
    """
    path = Path(path)
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "This is a folder, not a file", str(path))
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path}: this is a pipe or a device. Save its contents to a file, and read that.")
    suffix = suffix_of(path, format)
    module = FORMATS[suffix].module
    _check_signature(path, module)
    if isinstance(columns, str):
        columns = [name.strip() for name in columns.split("," if "," in columns else None)]
    elif columns is not None:
        columns = [str(name) for name in columns]
    if decimal is not None:
        check_choice("read", "decimal", decimal, (".", ","))
    if delimiter is not None and not (isinstance(delimiter, str) and re.fullmatch(r'[^\w"\r\n\0.+-]', delimiter)):
        raise ValueError(f"read: delimiter is {delimiter!r}. Pass one character that is in no number, such as ';'.")
    source = Source(path, suffix, columns, delimiter, decimal)
    if columns is not None and module not in ("text", "kitti", "npy"):
        source.notes.append(f"a {suffix} file names its own columns, so `columns` (--columns) does not apply to it.")
    try:
        cloud = import_module(f"voxloom.io.{module}").read(source)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__
    for note in source.notes:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return cloud


def write(
    path: str | os.PathLike[str], cloud: PointCloud, *, format: str | None = None, encoding: str | None = None
) -> None:
    """Write a cloud in any format that `read` takes. The file appears whole or not at all.

    Whatever the format cannot hold is named in a warning.

    Args:
        path: The file, which is replaced if it exists. Its extension gives the format.
        cloud: A cloud of any framework, on any device, or just its (N, 3) points.
        format: An extension to go by instead, such as "csv".
        encoding: For PLY and PCD, "binary" (the default) or "text"; for PCD also "compressed".

    >>> import pathlib, tempfile
    >>> import numpy as np
    >>> import voxloom as vl
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "cloud.ply")
    ...     vl.write(path, vl.PointCloud(np.array([[500000.123, 4000000.456, 100.789]])))
    ...     vl.read(path).points.tolist()
    [[500000.123, 4000000.456, 100.789]]
    """
    path = Path(path)
    cloud = _for_writing(cloud)
    suffix = suffix_of(path, format)
    module, encodings, keeps, _ = FORMATS[suffix]
    encoding = encodings[0] if encoding is None else encoding
    check_choice(str(path), "encoding", encoding, encodings)
    present = {**cloud.metadata, "crs": cloud.crs}
    try:
        with atomic_path(path) as scratch:
            target = Target(scratch, suffix, encoding)
            target.drop(*(text for key, text in _EXTRAS.items() if present.get(key) is not None and key not in keeps))
            import_module(f"voxloom.io.{module}").write(target, cloud)
            for how, things in target.losses.items():  # first, so that a warning raised as an error leaves no file
                warnings.warn(f"{path}: this format {how.format(', '.join(things))}.", stacklevel=2)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__
