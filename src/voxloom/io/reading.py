"""`read` and its kin, which pick a format's module by the file's extension."""

import errno
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_choice
from voxloom.io.clouds import conformed, sliced
from voxloom.io.formats import FORMATS, check_signature, suffix_of
from voxloom.io.request import Source, Table, naming
from voxloom.io.scans import CHUNK_ROWS, Scan, in_chunks, pieces, whole


def _open(
    path: str | os.PathLike[str],
    format: str | None = None,
    columns: str | Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
) -> tuple[Source, list[Table]]:
    path = Path(path)
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "This is a folder, not a file", str(path))
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path}: this is a pipe or a device. Save its contents to a file, and read that.")
    suffix = suffix_of(path, format)
    module = FORMATS[suffix].module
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
        source.note(f"a {suffix} file names its own columns, so `columns` (--columns) does not apply to it.")
    with naming(path):
        check_signature(path, module)
        tables: list[Table] = import_module(f"voxloom.io.{module}").tables(source)
    numbers = [f"_{number}" * (len(tables) > 1) for number in range(len(tables))]
    stem = path.name[: -len(suffix)] if format is None else path.stem
    return source, [replace(table, name=table.name or stem + number) for table, number in zip(tables, numbers)]


def _placed(cloud: PointCloud, tables: list[Table], number: int) -> PointCloud:
    """Move a station's points into the file's frame, and note where they came from."""
    pose = tables[number].pose
    if pose is None:
        return cloud
    cloud = cloud if np.array_equal(pose, np.eye(4)) else cloud.transform(pose)
    attributes = {"scan": np.full(len(cloud), number, np.min_scalar_type(len(tables))), **cloud.attributes}
    stations = tuple((table.name, tuple(np.asarray(table.pose).ravel().tolist())) for table in tables)
    return replace(cloud, attributes=attributes, metadata={**cloud.metadata, "stations": stations})


def read(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    columns: str | Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
) -> PointCloud:
    """Read a PLY, PCD, LAS, LAZ, E57, PTX, XYZ, PTS, CSV, KITTI or nuScenes `.bin`, or `.npy` file.

    Every row is kept, in order, those with NaN included. Points are float32 if the file's are,
    and otherwise float64. The stations of an E57 or PTX file are put in their places and joined,
    less the rows that are no returns; the attribute `scan` numbers them.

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
    source, tables = _open(path, format, columns, delimiter, decimal)
    if (count := sum(table.count for table in tables)) > MAX_ROWS:
        raise ValueError(f"{path}: it has {count:,} points, and a cloud holds {MAX_ROWS:,}. Use `read_chunks`.")
    clouds = [_placed(whole(source, table), tables, number) for number, table in enumerate(tables)]
    return clouds[0] if len(clouds) == 1 else PointCloud.concatenate(clouds)


def read_chunks(path: str | os.PathLike[str], rows: int = CHUNK_ROWS, **options: Any) -> Iterator[PointCloud]:
    """Read a file piece by piece, in memory that follows `rows` and not the file's size.

    Joined, the chunks are what `read` gives. Where a type or the depth of the colours depends on
    the whole file, a first pass finds it. Damage far into a file raises when it is reached.

    Args:
        path: As for `read`.
        rows: The points in each chunk but the last. A file without points gives one empty chunk.
        **options: `format`, `columns`, `delimiter` and `decimal`, as for `read`.

    >>> import pathlib, tempfile
    >>> import numpy as np
    >>> import voxloom as vl
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     vl.write(path := pathlib.Path(folder, "cloud.laz"), np.zeros((5, 3)))
    ...     sizes = [len(chunk) for chunk in vl.read_chunks(path, rows=2)]
    >>> sizes
    [2, 2, 1]
    """
    rows = as_integer("read_chunks", "rows", rows, 1, MAX_ROWS)
    source, tables = _open(path, **options)

    def station(number: int, rows: int) -> Iterator[PointCloud]:
        return (_placed(cloud, tables, number) for cloud in pieces(source, tables[number], rows))

    def stations() -> Iterator[PointCloud]:
        """Give each station's points the fields that any of them has."""
        heads = (next(station(number, 1)) for number in range(len(tables)))
        joined = PointCloud.concatenate(head.select(slice(1)) for head in heads)
        for number in range(len(tables)):
            yield from (conformed(cloud, sliced(joined, 0, 0)) for cloud in station(number, rows))

    return in_chunks(station(0, rows) if len(tables) == 1 else stations(), rows)


def read_scans(path: str | os.PathLike[str], **options: Any) -> list[Scan]:
    """Return the stations of an E57 or PTX file apart. Any other file is one scan, whose pose is the identity.

    Args:
        path: As for `read`.
        **options: `format`, `columns`, `delimiter` and `decimal`, as for `read`.

    Returns:
        For each station its `name`, its `cloud` in its own frame, and the `pose` that `read` would apply.
    """
    source, tables = _open(path, **options)
    poses = (np.eye(4) if table.pose is None else table.pose for table in tables)
    return [Scan(str(table.name), pose, table.count, source, table) for table, pose in zip(tables, poses)]


def count_points(path: str | os.PathLike[str], **options: Any) -> int:
    """Return about how many points `read` would give, from the file's head: enough to show progress."""
    return sum(scan.count for scan in read_scans(path, **options))
