"""Leica's PTX: for each station its grid's size, its pose, and then a line for each direction, column by column."""

import re
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from voxloom.io import lines, numerals, records
from voxloom.io.fields import AXES, COLORS
from voxloom.io.request import Columns, Source, Table

_NAMES = {3: AXES, 4: (*AXES, "intensity"), 6: (*AXES, *COLORS), 7: (*AXES, "intensity", *COLORS)}
_HEADER = [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]  # values on each line: columns, rows, position, axes, matrix
_NO_RETURN = re.compile(rb"^(?:-?0(?:[.,]0*)? ){2}-?0(?:[.,]0*)?(?: .*)?$", re.MULTILINE)


def _read_header(file: BinaryIO, number: int) -> tuple[int, int, np.ndarray]:
    """Return the grid's columns and rows, and the pose. The matrix acts on row vectors, and repeats the axes."""
    text = b"".join(lines.line_blocks(file, len(_HEADER), f"lines above the points of station {number}"))
    words = [line.split() for line in text.decode("utf-8-sig", "replace").replace(",", ".").splitlines()]
    try:
        if list(map(len, words)) != _HEADER:
            raise ValueError
        pose = np.array(words[6:], np.float64).T
    except ValueError:
        raise ValueError(
            f"station {number} begins with {text[:60].decode('latin-1')!r}, not with two counts, a position, three "
            "axes and a matrix. It is damaged, or no PTX file."
        ) from None
    if not (np.isfinite(pose).all() and np.allclose(pose[3], (0, 0, 0, 1)) and np.linalg.det(pose)):
        raise ValueError(f"the matrix of station {number}, {pose.T.tolist()}, is no pose. Export the file again.")
    columns, rows = (records.parse_count(line[0], "the size of its grid") for line in words[:2])
    return columns, rows, pose


def _station(file: BinaryIO, source: Source, number: int) -> Table:
    """Pass over a station. A direction without a return is a line of zeros, to which some programs give no colour."""
    columns, height, pose = _read_header(file, number)
    start, width = file.tell(), 0
    body = lines.line_blocks(file, columns * height)
    for block in body:
        if returns := _NO_RETURN.sub(b"", numerals.squeezed(block)).lstrip():
            width = len(returns[: returns.index(b"\n")].split())
            break
    deque(body, maxlen=0)
    if width and width not in _NAMES:
        raise ValueError(f"the points of station {number} have {width} values, not x, y, z, intensity and a colour.")
    names = _NAMES[width or 4]
    row = records.row_type(("u1" if name in COLORS else "f8", 1) for name in names)
    zeros = b" ".join([b"0"] * len(names))
    grid = lines.Rows(
        source.path, start, row, columns * height, last=False, mend=lambda text: _NO_RETURN.sub(zeros, text)
    )

    def blocks(rows: int | None) -> Iterator[Columns]:
        done = 0
        for parts in grid.blocks(rows):
            kept = np.flatnonzero((parts[0] != 0) | (parts[1] != 0) | (parts[2] != 0))
            column_index, row_index = (part.astype(np.int32) for part in np.divmod(kept + done, height or 1))
            done += len(parts[0])
            returns = {name: part[kept] for name, part in zip(names, parts)}
            yield {**returns, "row_index": row_index, "column_index": column_index}

    return Table(columns * height, blocks, pose=pose)


def tables(source: Source) -> list[Table]:
    numerals.check_last_number(source.path)
    with source.path.open("rb") as file:
        stations = [_station(file, source, 0)]
        while (rest := file.read(4096)).strip(b"\0\r\n\t \x1a"):
            file.seek(-len(rest), 1)
            stations.append(_station(file, source, len(stations)))
    return stations
