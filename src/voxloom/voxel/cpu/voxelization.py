"""Hard voxelisation: each of a voxel's first points gets a slot, which is a row of the padded result."""

import numpy as np

from voxloom.frameworks.numpy import kernel_view
from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.voxel.cpu.hashing import number_keys
from voxloom.voxel.cpu.keys import key_cells, voxel_keys
from voxloom.voxel.grid import Grid
from voxloom.voxel.limits import check_slots, within_cap


def hard_voxelize(
    points: np.ndarray,
    batch: np.ndarray | None,
    *,
    caller: str,
    grid: Grid,
    max_points: int,
    max_voxels: int,
    first_seen: bool,
) -> tuple[np.ndarray, ...]:
    keys, skipped, packing = voxel_keys(kernel_view(points[:, : len(grid.size)]), batch, caller, grid)
    distinct = number_keys(keys, skipped)
    coords, clouds = key_cells(distinct, packing)
    if batch is None or len(distinct) <= max_voxels:
        kept = np.arange(min(len(distinct), max_voxels))
    else:
        clouds_in_order, kept = sort_keys(clouds.astype(np.int64), int(clouds.max()).bit_length())
        kept = kept[within_cap(clouds_in_order, max_voxels)]
    if not first_seen:
        kept = kept[sort_keys(distinct[kept], skipped.bit_length())[1]]
    check_slots(caller, len(kept), max_points)
    places = np.full(len(distinct) + 1, -1, np.int32)
    places[kept] = np.arange(len(kept))
    slots, inverse, counts = np.empty(len(keys), np.int32), keys, np.zeros(len(kept), np.int32)
    _assign_slots(places, max_points, inverse, slots, counts)
    return slots, inverse, coords.take(kept, 0), clouds.take(kept), counts


def fill_slots(x: np.ndarray, slots: np.ndarray, counts: np.ndarray, *, max_points: int) -> tuple[np.ndarray]:
    y = np.zeros((len(counts) * max_points, x.shape[1]), x.dtype)
    _fill(x, slots, y)
    return (y,)


@cpu_kernel
def _assign_slots(
    places: np.ndarray, max_points: int, inverse: np.ndarray, slots: np.ndarray, counts: np.ndarray
) -> None:
    # Renumbers `inverse` by `places`, whose last entry is for skipped points.
    for row in range(len(inverse)):
        v = places[inverse[row]]
        inverse[row], slots[row] = v, -1
        if v >= 0 and counts[v] < max_points:
            slots[row] = v * max_points + counts[v]
            counts[v] += 1


@cpu_kernel
def _fill(x: np.ndarray, slots: np.ndarray, y: np.ndarray) -> None:
    for row in range(len(slots)):
        slot = slots[row]
        if slot >= 0:
            for c in range(x.shape[1]):
                y[np.uintp(slot), c] = x[row, c]
