"""Turns a file's tables into clouds, whole or in chunks."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.frameworks.checks import MAX_ROWS, as_integer
from voxloom.io.clouds import sliced
from voxloom.io.fields import assemble, color_scale
from voxloom.io.request import Source, Table, naming

CHUNK_ROWS = 1_000_000
_LEAST_ROWS = 2**16  # read at a time, however small the chunks


def _warn(source: Source) -> None:
    for note, said in source.notes.items():
        if not said:
            source.notes[note] = True
            warnings.warn(f"{source.path}: {note}", stacklevel=5)


def whole(source: Source, table: Table) -> PointCloud:
    with naming(source.path):
        blocks = list(table.blocks(None))
        columns = blocks.pop() if len(blocks) == 1 else {}
        for name in list(blocks[0]) if blocks else ():
            columns[name] = np.concatenate([block.pop(name) for block in blocks])
        cloud = assemble(columns, table, color_scale(lambda: [columns], table.color_scale))
    _warn(source)
    return cloud


def pieces(source: Source, table: Table, rows: int) -> Iterator[PointCloud]:
    """Yield a table as one cloud or more, of whatever sizes near `rows` its format finds convenient."""
    with naming(source.path):
        scale = color_scale(lambda: table.blocks(_LEAST_ROWS), table.color_scale)
        for columns in table.blocks(max(rows, _LEAST_ROWS)):
            cloud = assemble(columns, table, scale)
            _warn(source)
            yield cloud


def in_chunks(clouds: Iterable[PointCloud], rows: int) -> Iterator[PointCloud]:
    """Cut and join clouds into chunks of `rows` points and a last one of fewer. Each knows the row where it starts."""
    waiting, held, start = list[PointCloud](), 0, 0

    def chunk() -> PointCloud:
        joined = waiting[0] if len(waiting) == 1 else PointCloud.concatenate(waiting)
        return replace(joined, metadata={**cloud.metadata, "start": start})

    for cloud in clouds:
        taken = 0
        while held + len(cloud) - taken >= rows:
            waiting.append(sliced(cloud, taken, taken := taken + rows - held))
            yield chunk()
            waiting, held, start = [], 0, start + rows
        if taken < len(cloud) or not (start or waiting):
            waiting.append(sliced(cloud, taken, len(cloud)))
            held += len(cloud) - taken
    if waiting:
        yield chunk()


@dataclass(frozen=True, eq=False)
class Scan:
    """One station of a file. Its points are read when they are first asked for.

    Attributes:
        name: What the file calls it, or else the file's own name, with a number if it has several.
        pose: (4, 4) float64, from the station's frame into the file's.
        count: Its rows. Some may turn out to be no returns, and for a text table this is an estimate.
    """

    name: str
    pose: np.ndarray = field(repr=False)
    count: int
    _source: Source = field(repr=False)
    _table: Table = field(repr=False)

    @cached_property
    def cloud(self) -> PointCloud:
        """The points, in the station's own frame."""
        return whole(self._source, self._table)

    def chunks(self, rows: int = CHUNK_ROWS) -> Iterator[PointCloud]:
        """Yield the same points so many at a time, without holding them all."""
        rows = as_integer("chunks", "rows", rows, 1, MAX_ROWS)
        return in_chunks(pieces(self._source, self._table, rows), rows)
