"""Giving the points of each voxel their slots."""

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.voxel.cpu.grouping import sort_into_voxels
from voxloom.voxel.extent import check_slots, within_cap
from voxloom.voxel.grid import Grid


def seat_points(
    points: np.ndarray, batch: np.ndarray | None, *, caller: str, grid: Grid, width: int, most: int, first_seen: bool
) -> tuple[np.ndarray, ...]:
    points = np.ascontiguousarray(points[:, : len(grid.size)])
    splits, order, _, coords, clouds, _ = sort_into_voxels(points, batch, caller=caller, grid=grid, means=False)
    kept = sort_keys(order.take(splits[:-1]) + (clouds.astype(np.int64) << 31), 62)[1][within_cap(clouds, most)]
    kept = (kept if first_seen else np.sort(kept)).astype(np.int64)
    check_slots(caller, len(kept), width)
    members, slots = np.full(len(kept) * width, -1, np.int32), np.full(len(order), -1, np.int32)
    inverse, counts = np.full(len(order), -1, np.int64), np.empty(len(kept), np.int32)
    parallel(_assign, len(kept), splits, order, kept, width, members, slots, inverse, counts, grain=8192)
    return members[:, None], slots[:, None], inverse, coords.take(kept, 0), clouds[kept], counts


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
