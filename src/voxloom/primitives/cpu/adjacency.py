"""Reading and transposing CSR lists."""

from collections.abc import Callable, Iterator

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.tracing import INT64, Memory, Value, Variable, loop, minimum, when

NO_INDICES = np.empty(0, np.int32)
_AHEAD = 12  # edges between a row's prefetch and its use

FlatCSR = tuple[np.ndarray, np.ndarray, int]
"""Lists as kernels take them: splits (empty for a fixed width), flat columns, and that width."""


def flat_csr(splits: np.ndarray | None, columns: np.ndarray) -> tuple[int, FlatCSR]:
    """Return the number of lists, and their one form for kernels."""
    if splits is None:
        return len(columns), (NO_INDICES, columns.reshape(-1), columns.shape[1])
    return len(splits) - 1, (splits, columns, 0)


def list_grain(rows: int, columns: np.ndarray, channels: int) -> int:
    """How many lists are worth handing to a thread."""
    return 1 + 200_000 * rows // ((columns.size + rows) * (channels + 8) + 1)


@cpu_inline
def span(splits: np.ndarray, width: int, row: int) -> tuple[int, int]:
    """Where a list starts and stops."""
    if len(splits):
        return np.intp(splits[np.uintp(row)]), np.intp(splits[np.uintp(row + 1)])  # type: ignore[return-value]
    return row * width, (row + 1) * width


def narrow_tiles(x: Memory, channels: Value) -> Iterator[tuple[int, int]]:
    """Trace a branch for each tile that suits rows narrower than a register."""
    for vectors, lanes, stop in (1, 1, 2), (2, 2, 4), (2, 4, x.lanes):
        if lanes < x.lanes:
            with when((channels >= lanes) & (channels < stop)):
                yield vectors, lanes


def reduce_list(
    x: Memory,
    channels: Value,
    tile: tuple[int, int],
    columns: Memory,
    edges: tuple[Value, Value],
    y: Memory,
    initial: Callable[[Value], Value],
    step: Callable[[Value, Value], Callable[[Value, Value], Value]],
    finish: Callable[[Value], Value] = lambda vector: vector,
) -> None:
    """Trace the reduction of the rows of `x` that a span of edges lists into the row `y`, a tile of channels at a time.

    A tile is so many vectors of so many lanes. The vector at channel c starts as `initial(c)`, and `step(edge, j)`
    gives the function that folds row j's into it. One that would pass the end of the row is moved back to overlap.
    """
    vectors, lanes = tile
    with loop(0, channels, vectors * lanes) as first:
        offsets = [minimum(first + n * lanes, channels - lanes) for n in range(vectors)]
        held = [Variable(initial(c)) for c in offsets]
        with loop(*edges) as edge:
            coming = x + channels * columns[minimum(edge + _AHEAD * (1 if vectors == 4 else 2), columns.size - 1)]
            for c in offsets if vectors == 4 else offsets[:1]:
                coming.prefetch(c)
            j = columns[edge].to(INT64)
            with when(j >= 0):
                row, fold = x + j * channels, step(edge, j)
                for c, vector in zip(offsets, held):
                    vector.value = fold(vector.value, row.run(c, lanes))
        for c, vector in zip(offsets, held):
            y[c] = finish(vector.value)


def transpose_csr(columns: np.ndarray, splits: np.ndarray | None, source: np.ndarray) -> tuple[np.ndarray, ...]:
    rows, lists = flat_csr(splits, columns)
    starts = np.zeros(len(source) + 2, np.int32)
    targets, edge_ids = np.full(columns.size, -1, np.int32), np.zeros(columns.size, np.int32)
    _counting_sort(rows, *lists, starts, targets, edge_ids)
    return starts[:-1], targets, edge_ids


@cpu_kernel
def _counting_sort(
    rows: int,
    splits: np.ndarray,
    columns: np.ndarray,
    width: int,
    starts: np.ndarray,
    targets: np.ndarray,
    edge_ids: np.ndarray,
) -> None:
    # starts[j + 1] is first the start of list j, then its cursor, and so at last its end.
    for edge in range(splits[rows] if len(splits) else rows * width):
        if columns[edge] >= 0:
            starts[columns[edge] + 2] += 1
    for j in range(2, len(starts)):
        starts[j] += starts[j - 1]
    for row in range(rows):
        first, last = span(splits, width, row)
        for edge in range(first, last):
            j = columns[edge]
            if j >= 0:
                at = starts[j + 1]
                targets[at], edge_ids[at], starts[j + 1] = row, edge, at + 1
