"""Voxel queries on the CPU."""

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel


def scan_voxels(
    queries: np.ndarray,
    points: np.ndarray,
    cells: np.ndarray,
    table: np.ndarray,
    *,
    count: int,
    reach: tuple[int, ...],
    limit: float,
) -> tuple[np.ndarray]:
    rows = np.full((len(queries), count), -1)
    low, high = (cells - (0, *reach)).clip(0), np.minimum(cells + np.add((0, *reach), 1), table.shape)
    parallel(_scan, len(queries), queries, points, low, high, table, limit, rows, grain=128)
    return (rows,)


@cpu_inline
def _squared_distance(queries: np.ndarray, q: int, points: np.ndarray, row: int) -> float:
    dx, dy, dz = points[row, 0] - queries[q, 0], points[row, 1] - queries[q, 1], points[row, 2] - queries[q, 2]
    return dx * dx + dy * dy + dz * dz


@cpu_kernel
def _scan(
    start: int,
    stop: int,
    queries: np.ndarray,
    points: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    table: np.ndarray,
    limit: float,
    rows: np.ndarray,
) -> None:
    count = rows.shape[1]
    for q in range(start, stop):
        found = 0
        for x in range(low[q, 1], high[q, 1] if low[q, 0] < high[q, 0] else 0):
            for y in range(low[q, 2], high[q, 2] if found < count else 0):
                for z in range(low[q, 3], high[q, 3]):
                    row = table[low[q, 0], x, y, z]
                    if row >= 0 and found < count and _squared_distance(queries, q, points, row) <= limit:
                        rows[q, found] = row
                        found += 1
