"""The index of a set of sites: their keys in order, and the row of each.

It is one int32 array: a header of int64 (the count, then the box's least and greatest corner), the
keys as int64, and the rows.
"""

from typing import NamedTuple

import numpy as np

from voxloom.keys.cpu import pack_field, sort_keys
from voxloom.keys.layout import Field, key_layout
from voxloom.runtime.jit import cpu_kernel
from voxloom.sparse.limits import Box, DuplicateSiteError, check_box
from voxloom.sparse.window import Axes

_HEADER = 12


class Index(NamedTuple):
    box: Box
    keys: np.ndarray
    order: np.ndarray

    def packed(self, rows: int) -> np.ndarray:
        """The one array, whose size depends only on the number of rows, padding included."""
        index, count, columns = np.zeros(2 * _HEADER + 3 * rows, np.int32), len(self.keys), len(self.box[0])
        words = index[: 2 * (_HEADER + count)].view(np.int64)
        words[: 1 + 2 * columns] = count, *self.box[0], *self.box[1]
        words[_HEADER:] = self.keys
        index[len(index) - count :] = self.order
        return index


def unpack(index: np.ndarray, ndim: int) -> Index:
    count, *corners = index[: 2 * _HEADER].view(np.int64).tolist()
    keys = index[2 * _HEADER : 2 * (_HEADER + count)].view(np.int64)
    return Index((corners[: ndim + 1], corners[ndim + 1 : 2 * ndim + 2]), keys, index[len(index) - count :])


def index_sites(
    coords: np.ndarray, batch: np.ndarray | None, *, shape: Axes | None, batch_size: int | None
) -> tuple[np.ndarray, ...]:
    rows, ndim = coords.shape
    coords = np.stack(list(coords.T), 1, out=np.empty(coords.shape, coords.dtype))  # by rows, a strided copy is slow
    batch = np.zeros(rows, np.int32) if batch is None else batch.copy()
    corners = np.zeros((2, ndim + 1), np.int64)
    count = _bounds(coords, batch, corners)
    box = corners[0].tolist(), corners[1].tolist()
    if count:
        check_box(box, shape, batch_size)
    coords, batch = coords.astype(np.int32, copy=False), batch.astype(np.int32, copy=False)
    keys, layout = np.empty(count, np.int64), key_layout(*box)
    _pack(coords, batch, layout.fields, keys)
    keys, order = sort_keys(keys, layout.bits)
    if count < rows:
        order = np.flatnonzero(batch >= 0)[order]
    repeated = keys[1:] == keys[:-1]
    if repeated.any():
        row = order[repeated.argmax()]
        raise DuplicateSiteError.at(coords[row].tolist(), int(batch[row]))
    return Index(box, keys, order).packed(rows), coords, batch


@cpu_kernel
def _bounds(coords: np.ndarray, batch: np.ndarray, corners: np.ndarray) -> int:
    """Find the box around the rows that are not padding, and count them."""
    count = 0
    for field in range(corners.shape[1]):
        count, low, high = 0, 2**63 - 1, -(2**63 - 1)
        for i in range(len(coords)):
            if batch[i] != -1:
                value = coords[i, np.uintp(field - 1)] if field else batch[i]
                count, low, high = count + 1, min(low, value), max(high, value)
        if count:
            corners[0, field], corners[1, field] = low, high
    return count


@cpu_kernel
def _pack(coords: np.ndarray, batch: np.ndarray, fields: tuple[Field, ...], keys: np.ndarray) -> None:
    count = np.uintp(0)
    for i in range(len(coords)):
        if batch[i] >= 0:
            key = pack_field(batch[i], fields[0])
            for axis in range(len(fields) - 1):
                key |= pack_field(coords[i, axis], fields[1 + axis])
            keys[count] = key
            count += np.uintp(1)
