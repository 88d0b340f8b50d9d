"""Numbering the cells of a batch of dense grids."""

import numpy as np

from voxloom.sparse.window import Axes


def number_cells(coords: np.ndarray, batch: np.ndarray, *, shape: Axes, count: int) -> tuple[np.ndarray, np.ndarray]:
    cells = batch
    for axis, size in enumerate(shape):
        cells = cells * size + coords[:, axis]
    cells = np.where((batch >= 0) & (cells >= 0) & (cells < count), cells, -1)
    rows = np.full(count + 1, -1, np.int32)  # padding lands in the last cell
    rows[cells] = np.arange(len(cells), dtype=np.int32)
    return rows[:-1], cells
