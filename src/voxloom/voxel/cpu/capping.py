"""Giving the points of each voxel their slots."""

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def order_by_arrival(splits: np.ndarray, order: np.ndarray, batch: np.ndarray | None) -> tuple[np.ndarray]:
    keys, bits = order.take(splits[:-1]).astype(np.int64), len(order).bit_length()
    if batch is not None and len(batch):
        keys, bits = keys | batch.astype(np.int64) << bits, bits + int(batch[-1]).bit_length()
    return (sort_keys(keys, bits)[1].astype(np.int64),)


def assign_slots(
    splits: np.ndarray, order: np.ndarray, coords: np.ndarray, kept: np.ndarray, *, width: int
) -> tuple[np.ndarray, ...]:
    members, slots = np.full(len(kept) * width, -1, np.int32), np.full(len(order), -1, np.int32)
    inverse, counts = np.full(len(order), -1, np.int64), np.empty(len(kept), np.int32)
    parallel(_assign, len(kept), splits, order, kept, width, members, slots, inverse, counts, grain=8192)
    return members, slots, inverse, counts, coords.take(kept, 0)


@cpu_kernel
def _assign(
    start: int,
    stop: int,
    splits: np.ndarray,
    order: np.ndarray,
    kept: np.ndarray,
    width: int,
    members: np.ndarray,
    slots: np.ndarray,
    inverse: np.ndarray,
    counts: np.ndarray,
) -> None:
    for v in range(start, stop):
        first, last = splits[kept[v]], splits[kept[v] + 1]
        counts[v] = min(last - first, width)
        for rank in range(last - first):
            row = np.uintp(order[np.uintp(first + rank)])
            inverse[row] = v
            if rank < width:
                slot = np.uintp(v * width + rank)
                members[slot], slots[row] = row, slot
