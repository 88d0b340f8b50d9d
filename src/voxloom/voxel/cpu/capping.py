"""Giving the points of each voxel their slots, and filling those."""

import numpy as np

from voxloom.frameworks.numpy import kernel_view
from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.voxel.cpu.grouping import sort_into_voxels
from voxloom.voxel.extent import check_slots, within_cap
from voxloom.voxel.grid import Grid


def seat_points(
    points: np.ndarray, batch: np.ndarray | None, *, caller: str, grid: Grid, width: int, most: int, first_seen: bool
) -> tuple[np.ndarray, ...]:
    rows, points = len(points), kernel_view(points[:, : len(grid.size)])
    splits, order, inverse, coords, clouds, _ = sort_into_voxels(points, batch, caller=caller, grid=grid, means=False)
    kept = np.arange(len(coords))
    if first_seen or len(kept) > most:
        arrivals = clouds.astype(np.int64) * rows + order.take(splits[:-1])
        kept = sort_keys(arrivals, int(arrivals.max(initial=0)).bit_length())[1]
        kept = kept[:most] if batch is None else kept[within_cap(clouds, most)]
        kept = kept if first_seen else np.sort(kept)
    check_slots(caller, len(kept), width)
    places, slots, counts = np.full(len(coords) + 1, -1, np.int32), order, np.zeros(len(kept), np.int32)
    places[kept] = np.arange(len(kept))
    _seat(places, width, inverse, slots, counts)
    return slots, inverse, coords.take(kept, 0), clouds.take(kept), counts


def fill_slots(x: np.ndarray, slots: np.ndarray, counts: np.ndarray, *, width: int) -> tuple[np.ndarray]:
    y = np.zeros((len(counts) * width, x.shape[1]), x.dtype)
    _fill(x, slots, y)
    return (y,)


@cpu_kernel
def _seat(places: np.ndarray, width: int, inverse: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> None:
    # Renumbers `inverse` by `places`, whose last entry is for skipped points.
    for row in range(len(inverse)):
        v = places[inverse[row]]
        inverse[row], slots[row] = v, -1
        if v >= 0 and counts[v] < width:
            slots[row] = v * width + counts[v]
            counts[v] += 1


@cpu_kernel
def _fill(x: np.ndarray, slots: np.ndarray, y: np.ndarray) -> None:
    for row in range(len(slots)):
        slot = slots[row]
        if slot >= 0:
            for c in range(x.shape[1]):
                y[np.uintp(slot), c] = x[row, c]
