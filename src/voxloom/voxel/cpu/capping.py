"""Giving the points of each voxel their slots."""

import numpy as np

from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def assign_slots(splits: np.ndarray, order: np.ndarray, kept: np.ndarray, *, width: int) -> tuple[np.ndarray, ...]:
    members, slots, inverse = (np.full(size, -1, np.int32) for size in (len(kept) * width, len(order), len(order)))
    counts = np.empty(len(kept), np.int32)
    parallel(_assign, len(kept), splits, order, kept, width, members, slots, inverse, counts, grain=8192)
    return members, slots, inverse, counts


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
