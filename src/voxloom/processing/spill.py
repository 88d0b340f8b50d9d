"""Sets tables aside on disk, and sorts more of them than memory holds."""

import os
import pickle
import tempfile
import weakref
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from voxloom.processing.tables import Table, blocks, bounds, join, length, take

_HELD_BYTES = 1 << 23  # what a spill keeps in memory, so that small jobs never touch the disk
_PAGE_ROWS, _PAGES = 2048, 128  # a merge holds a page of each sorted run, and reads so many at a time


class Spill:
    """Tables in numbered buckets, kept in a temporary file in `folder`, or in memory if that is None.

    The file has no name and is private. The system frees it when the spill is dropped or the process ends, however
    that happens.

    Attributes:
        counts: The number of rows in each bucket.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.counts = folder, Counter[int]()
        self._pieces: dict[int, list[Table | int]] = defaultdict(list)  # a table, or its place in the file
        self._bytes = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self.folder, prefix=".voxloom-")  # noqa: SIM115
        weakref.finalize(self, _discard, file)
        return file

    def add(self, table: Table, bucket: int = 0) -> None:
        if not length(table):
            return
        self.counts[bucket] += length(table)
        self._bytes += sum(column.nbytes for column in table.values())
        if self.folder is None or self._bytes <= _HELD_BYTES:
            self._pieces[bucket].append(table)
            return
        try:
            self._pieces[bucket].append(self._file.seek(0, os.SEEK_END))
            pickle.dump(table, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            cure = "Make room there for temporary data, or name another folder in TMPDIR"
            raise OSError(error.errno, f"{error.strerror}. {cure}", str(self.folder.absolute())) from None

    def scatter(self, table: Table, rows: np.ndarray, buckets: np.ndarray) -> None:
        """Add each of some rows to its bucket, in order."""
        order = np.argsort(buckets.astype(np.min_scalar_type(buckets.max(initial=0))), kind="stable")
        counts = np.bincount(buckets)
        used = np.flatnonzero(counts)
        for bucket, part in zip(used.tolist(), np.split(rows[order], np.cumsum(counts[used]))):
            self.add(take(table, part), bucket)

    def read(self, bucket: int = 0) -> Iterator[Table]:
        """Yield a bucket's tables in the order in which they came."""
        for piece in self._pieces.get(bucket, ()):
            if isinstance(piece, int):
                self._file.seek(piece)
                yield pickle.load(self._file)
            else:
                yield piece


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries once more to write to a full disk
        file.close()


def _sorted(table: Table) -> Table:
    keys = table["key"]
    low, high = bounds(keys)
    try:
        return take(table, np.argsort(np.ravel_multi_index(tuple((keys - low).T), tuple(high - low + 1))))
    except ValueError:  # the keys do not fit one integer
        return take(table, np.lexsort(keys.T[::-1]))


class Sorter:
    """An external merge sort by the column "key", which is (N, K) int64 with no two rows equal."""

    def __init__(self, folder: Path | None) -> None:
        self._pages, self._runs = Spill(folder), 0
        self._first_keys: list[list[int]] = []

    def __len__(self) -> int:
        return self._pages.counts.total()

    def add(self, table: Table) -> None:
        self._runs += 1
        for page in blocks([_sorted(table)], _PAGE_ROWS):
            self._pages.add(page, len(self._first_keys))
            self._first_keys.append(page["key"][0].tolist())

    def __iter__(self) -> Iterator[Table]:
        """Read the pages in order of their first keys. What comes before the next unread page is final."""
        order = sorted(range(len(self._first_keys)), key=self._first_keys.__getitem__)
        step, held = max(_PAGES, self._runs), list[Table]()
        for stop in range(step, len(order) + step, step):
            table = _sorted(join(held + [page for at in order[stop - step : stop] for page in self._pages.read(at)]))
            final = length(table)
            if stop < len(order):
                final = bisect_left(table["key"], self._first_keys[order[stop]], key=np.ndarray.tolist)
            yield take(table, slice(final))
            held = [take(table, slice(final, None))]
