"""The clouds that a writer is given, which it can go through as often as it likes.

A header comes first in a file, yet its counts, types and scales depend on every point. So clouds that come only once
are spooled to disk, array by array. A pass over them then maps each into memory, and reads only the arrays it uses.
"""

import mmap
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from voxloom.cloud import PointCloud, joining, units
from voxloom.frameworks.lookup import find_framework
from voxloom.io.request import Columns
from voxloom.runtime.buffers import TEXT

Field = Callable[[PointCloud], np.ndarray]
"""Takes from a cloud what one field of a file stores."""

BLOCK = 500_000  # rows at a time: ten LAZ chunks, so that threads have work, and few enough to let Ctrl-C through
_ALIGNMENT = 64


def sliced(cloud: PointCloud, start: int, stop: int) -> PointCloud:
    """Return some rows as views, with the metadata of the whole."""
    return cloud if (start, stop) == (0, len(cloud)) else cloud._map(lambda array: array[start:stop])


def _schema(cloud: PointCloud) -> str:
    arrays = [*enumerate((cloud.points, cloud.normals, cloud.colors)), *cloud.attributes.items()]
    return repr([cloud.crs, cloud.no_data, *((k, v.dtype, v.shape[1:]) for k, v in arrays if v is not None)])


def conformed(cloud: PointCloud, head: PointCloud) -> PointCloud:
    """Give a cloud the fields, types and metadata of an empty one that has at least its own."""
    cloud = cloud if _schema(cloud) == _schema(head) else PointCloud.concatenate([head, cloud])
    return replace(cloud, metadata=head.metadata)


def _selected(load: Callable[[], PointCloud], keep: Field) -> PointCloud:
    return (cloud := load()).select(keep(cloud))


@dataclass(frozen=True)
class Clouds:
    """One cloud in blocks, none of them empty. `head` has no rows, but the fields, types and metadata of them all."""

    head: PointCloud
    count: int
    _parts: Sequence[Callable[[], PointCloud]]
    _progress: Callable[[int], object] | None

    def __iter__(self) -> Iterator[PointCloud]:
        return (load() for load in self._parts)

    def values(self, field: Field) -> Iterator[np.ndarray]:
        return map(field, self)

    def columns(self, fields: Mapping[str, Field]) -> Iterator[Columns]:
        """Yield what to append to the file. This is the pass that counts as progress."""
        for cloud in self:
            yield {name: field(cloud) for name, field in fields.items()}
            if self._progress is not None:
                self._progress(len(cloud))

    def changed(self, change: Callable[[PointCloud], PointCloud]) -> "Clouds":
        """Apply a function that keeps the number of rows to each block, whenever that is reached."""
        parts = [lambda load=load: change(load()) for load in self._parts]
        return replace(self, head=change(self.head), _parts=parts)

    def only(self, keep: Field) -> "Clouds":
        """Leave out the rows where a mask is False."""
        parts, count = list[Callable[[], PointCloud]](), 0
        for load in self._parts:
            mask = keep(load())
            count += int(np.count_nonzero(mask))
            if mask.any():
                parts.append(load if mask.all() else partial(_selected, load, keep))
        return replace(self, count=count, _parts=parts)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The (2, 3) lowest and highest finite coordinates, or zeros if there are none."""
        spans = [self.span(lambda cloud, axis=axis: cloud.points[:, axis]) for axis in range(3)]  # type: ignore[misc]
        return np.array(spans, np.float64).T

    def in_degrees(self) -> bool:
        """Whether x and y are longitude and latitude, by the corners of the whole."""
        corners = np.resize(self.bounds, (min(self.count, 10), 3))
        return units.in_degrees(PointCloud(corners, crs=self.head.crs, metadata=self.head.metadata))

    def span(self, field: Field) -> tuple[Any, Any]:
        """Return the lowest and highest finite value of a field, or zeros if there is none."""
        ends = []
        for values in self.values(field):
            found = [values.min().item(), values.max().item()]
            if values.dtype.kind == "f" and not np.isfinite(found).all():
                values = values[np.isfinite(values)]
                found = [values.min().item(), values.max().item()] if values.size else []
            ends += found
        return min(ends, default=0), max(ends, default=0)


def _on_host(cloud: Any) -> PointCloud:
    """Return NumPy arrays, with pandas' columns of Python strings as text."""
    cloud = (cloud if isinstance(cloud, PointCloud) else PointCloud(cloud)).numpy()
    texts = {
        name: values.astype(TEXT)
        for name, values in cloud.attributes.items()
        if values.dtype == object and all(isinstance(value, str) for value in values.flat)
    }
    return replace(cloud, attributes={**cloud.attributes, **texts})


def _spool(cloud: PointCloud, file: IO[bytes]) -> Callable[[], PointCloud]:
    """Append a cloud's arrays to a file, and return the function that maps them back."""
    arrays: list[pickle.PickleBuffer] = []
    bare = replace(cloud, metadata={"no_data": cloud.no_data})._map(np.ascontiguousarray)
    outline = pickle.dumps(bare, protocol=5, buffer_callback=arrays.append)
    spans = []
    for data in (memoryview(outline), *(array.raw() for array in arrays)):
        file.write(bytes(-file.tell() % _ALIGNMENT))
        spans.append((file.tell(), file.write(data)))
    file.flush()
    return partial(_unspool, file, spans)


def _unspool(file: IO[bytes], spans: list[tuple[int, int]]) -> PointCloud:
    first = spans[0][0] - spans[0][0] % mmap.ALLOCATIONGRANULARITY
    data = memoryview(mmap.mmap(file.fileno(), sum(spans[-1]) - first, access=mmap.ACCESS_READ, offset=first))
    outline, *arrays = (data[start - first :][:size] for start, size in spans)
    return pickle.loads(outline, buffers=arrays)


def gathered(given: Any, spool: IO[bytes], progress: Callable[[int], object] | None) -> Clouds:
    """Take in a cloud, its points, or an iterable of either. Unless that is a sequence, it goes to `spool`."""
    if not isinstance(given, Iterable) or find_framework(given) is not None:
        given = [given]
    held = isinstance(given, Sequence)
    parts: list[Callable[[], PointCloud]] = []
    samples: dict[tuple[str, bool], PointCloud] = {}  # a row of each kind of cloud
    count, metadata = 0, dict[str, Any]()
    for cloud in map(_on_host, given):
        metadata = joining.joined_metadata(metadata, count, cloud.metadata) if samples else dict(cloud.metadata)
        samples.setdefault((_schema(cloud), not len(cloud)), sliced(cloud, 0, 1)._map(np.copy))
        for start in range(0, len(cloud), BLOCK):
            stop = min(start + BLOCK, len(cloud))
            parts.append(partial(sliced, cloud, start, stop) if held else _spool(sliced(cloud, start, stop), spool))
        count += len(cloud)
    head = PointCloud.concatenate(samples.values() or [PointCloud(np.empty((0, 3)))])
    if metadata.get("start") or ("mesh" in metadata and metadata["mesh"].vertices != count):
        metadata = joining.rearranged(metadata)
    head = replace(sliced(head, 0, 0), metadata=metadata)
    clouds = Clouds(head, count, parts, progress)
    return clouds.changed(partial(conformed, head=head)) if len({schema for schema, _ in samples}) > 1 else clouds
