"""`csr_conv` on buffers: the lists are checked, cut into blocks that fit the scratch, and turned into tables of taps.

Where edges have no factors and share no tap, a block's table points at the features themselves. Otherwise the edges of
each (output, tap) are first merged into one row.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from voxloom.frameworks.checks import MAX_ROWS
from voxloom.primitives import CSR
from voxloom.runtime.buffers import arange, cast, full, namespace, repeat, zeros
from voxloom.runtime.dispatch import KERNELS, Buffer, Kernel
from voxloom.sparse.limits import MAX_TABLE

_FIXED_BYTES = 1 << 20  # the kernels' small buffers
_EDGE_BYTES = 80  # index arrays, and the sort of a block's edges on a GPU
_LEAST_ROWS, _LEAST_EDGES = 64, 2048
_CPU_MERGED_BYTES = 8 << 20  # more would leave the cache before it is read

# (splits, indices, taps, *, count) -> (table, filled). All are int32, and the splits start at 0. The table is
# (count, rows), as `conv` takes it. `filled`, (1,), is its number of entries: fewer than the edges if some collide.
_tabulate = Kernel("tabulate_lists", "voxloom.sparse.{}.csr")

# (x, splits, indices, taps, edge_scale, input_scale, output_scale, *, count) -> (merged, table), where row
# table[t, i] of `merged` is the sum of x[j] times the scales that are not None, over the edges of i with tap t.
_merge = Kernel("merge_lists", "voxloom.sparse.{}.csr")


class _Block(NamedTuple):
    rows: slice
    edges: slice
    splits: Buffer  # int32, from 0

    def csr(self, indices: Buffer) -> CSR:
        return CSR(self.splits, cast(indices[self.edges], "int32"))


def _costs(count: int, inputs: int, outputs: int, itemsize: int) -> tuple[int, int, int]:
    """Bytes of scratch: once, for each output of a block, and for each edge that is merged."""
    weight = count * (inputs + 32) * (outputs + 32) * itemsize  # kernels pad it, pack it and keep partial sums of it
    per_row = 16 * count + inputs + 2 * (outputs + 48) * itemsize + weight // 1024
    return _FIXED_BYTES + 4 * weight, per_row, _EDGE_BYTES + 2 * inputs * itemsize


def least_scratch(shape: Sequence[int], dtype: str) -> int:
    """The smallest cap that can be kept, forward and backward, for a weight of this shape."""
    count, inputs, outputs = shape
    widest = max(inputs, outputs)
    itemsize = 8 if dtype == "float64" else 4
    _, per_row, per_edge = _costs(count, widest, widest, itemsize)
    return _costs(count, inputs, outputs, itemsize)[0] + 2 * max(_LEAST_ROWS * per_row, _LEAST_EDGES * per_edge)


def convolve(x: Buffer, weight: Buffer, *graph: Buffer, caller: str, scratch: int) -> tuple[Buffer]:
    y = None
    for rows, source, table in _tables(caller, x, graph, tuple(weight.shape), scratch):
        (part,) = KERNELS["conv"](source, weight, table, None, groups=1, mirror=False)
        if len(part) == len(graph[0]) - 1 and y is None:
            y = part
        else:
            y = zeros((len(graph[0]) - 1, weight.shape[2]), x) if y is None else y
            y[rows] += part
        del source, table, part  # before the next block is made
    return (y,)


def weight_gradient(x: Buffer, g: Buffer, *graph: Buffer, caller: str, scratch: int, count: int) -> tuple[Buffer]:
    _check_rows(caller, "the output's gradient", g, len(graph[0]) - 1, "output")
    xp, shape = namespace(x), (count, x.shape[1], g.shape[1])
    total = full(shape, 0, x, "float64" if x.itemsize == 8 else "float32")
    for rows, source, table in _tables(caller, x, graph, shape, scratch):
        total += KERNELS["conv_weight"](source, g[rows], table, None, groups=1, mirror=False)[0]
        del source, table
    return (xp.asarray(total, dtype=x.dtype),)


def totals(splits: Buffer, indices: Buffer, scale: Buffer, *, caller: str, dtype: str, scratch: int) -> tuple[Buffer]:
    if scale is None or not len(scale):
        check_lists(caller, splits, len(indices))
        return (as_divisors(cast(splits[1:] - splits[:-1], dtype)),)
    _check_rows(caller, "the edge importance", scale, len(indices), "edge")
    return (as_divisors(list_sums(caller, scale, splits, scratch)),)


def as_divisors(sums: Buffer) -> Buffer:
    """A sum of 0 counts as 1."""
    return namespace(sums).where(sums == 0, 1, sums)


def list_sums(caller: str, values: Buffer, splits: Buffer, scratch: int) -> Buffer:
    """The sum of each list of a vector."""
    check_lists(caller, splits, len(values))
    sums = zeros((len(splits) - 1,), values)
    for block in _blocks(splits, 0, 0, scratch // 64, scratch // 64):
        listed = values[block.edges, None]
        (part,) = KERNELS["spmm"](listed, None, block.splits, arange(len(listed), listed), None, None, None)
        sums[block.rows] += part[:, 0]
    return sums


def reverse_lists(splits: Buffer, indices: Buffer, source: Buffer, *payload: Buffer, caller: str) -> tuple[Buffer, ...]:
    check_lists(caller, splits, len(indices), ("input rows", indices, len(source)))
    for array in payload:
        if len(array):
            _check_rows(caller, "an attribute of the edges", array, len(indices), "edge")
    splits, indices, slots = KERNELS["transpose_csr"](cast(indices, "int32"), cast(splits, "int32"), source)
    return splits, indices, *[array[slots[: len(array)]] for array in payload]


def check_lists(caller: str, splits: Buffer, edges: int, *ranges: tuple[str, Buffer, int]) -> None:
    """Require splits that rise from 0 to `edges`, and for each (name, array, end) an entry per edge below `end`."""
    if not len(splits):
        raise ValueError(f"{caller}: the row splits are empty. Pass one more entry than there are rows, from 0.")
    if max(edges, len(splits)) > MAX_ROWS:
        raise ValueError(f"{caller}: there are over {MAX_ROWS:,} edges or rows. Split the input.")
    for name, array, _ in ranges:
        _check_rows(caller, f"the list of {name}", array, edges, "edge")
    ends = [end for _, array, _ in ranges if edges for end in (array.min(), array.max())]
    first, last, falls, *ends = (
        namespace(splits).stack([splits[0], splits[-1], (splits[1:] < splits[:-1]).any(), *ends]).tolist()
    )
    if first != 0 or last != edges or falls:
        raise ValueError(
            f"{caller}: the row splits run from {first} to {last}{', and fall on the way' * falls}. "
            f"They must rise from 0 to the number of edges, {edges}."
        )
    for (name, _, end), low, high in zip(ranges, ends[::2], ends[1::2]):
        if low < 0 or high >= end:
            raise ValueError(
                f"{caller}: the edges name {name} from {low} to {high}, but there are {end}. "
                "Number them from 0, and leave missing neighbours out."
            )


def _check_rows(caller: str, name: str, array: Buffer, rows: int, each: str) -> None:
    if len(array) != rows:
        raise ValueError(f"{caller}: {name} has {len(array)} entries. Pass one for each {each}: {rows}.")


def _tables(
    caller: str, x: Buffer, graph: tuple[Buffer, ...], shape: tuple[int, ...], scratch: int
) -> Iterator[tuple[slice, Buffer, Buffer]]:
    """For each block, at least one: its outputs, an array of input rows, and a table of taps into those."""
    (splits, indices, taps, *scales), count = graph, shape[0]
    check_lists(caller, splits, len(indices), ("input rows", indices, len(x)), ("taps", taps, count))
    scales = [scale if scale is not None and len(scale) else None for scale in scales]
    sizes = {"edge": len(indices), "input": len(x), "output": len(splits) - 1}
    for scale, each in zip(scales, ("edge", "input", "output", "input", "output")):
        if scale is not None:
            _check_rows(caller, f"the {each} importance", scale, sizes[each], each)
    fixed, per_row, per_edge = _costs(count, shape[1], shape[2], max(x.itemsize, 4))
    spare, row, edge = scratch - fixed, 0, 0
    if all(scale is None for scale in scales):
        per_entry = 8 if isinstance(x, np.ndarray) else 32
        edges_per_row = 1 + len(indices) // len(splits)
        most_rows = min(spare // (per_row + per_entry * edges_per_row), MAX_TABLE // count)
        for block in _blocks(splits, 0, 0, most_rows, (spare - most_rows * per_row) // per_entry):
            row, edge = block.rows.start, block.edges.start
            lists = *block.csr(indices)[:2], cast(taps[block.edges], "int32")
            table, filled = _tabulate(*lists, count=count)
            if int(filled[0]) != len(lists[1]):
                break
            del lists
            yield block.rows, x, table
            del table
        else:
            return
        del lists, table
    merged_bytes = min(spare // 2, 2 * _CPU_MERGED_BYTES) if isinstance(x, np.ndarray) else spare // 2
    for block in _blocks(splits, row, edge, min(spare // 2 // per_row, MAX_TABLE // count), merged_bytes // per_edge):
        lists = *block.csr(indices)[:2], cast(taps[block.edges], "int32")
        yield block.rows, *_merge(x, *lists, *_block_scales(block, lists[1], *scales), count=count)  # type: ignore[misc]


def _block_scales(block: _Block, indices: Buffer, *scales: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """The scales of a block's edges, which take in the totals; of all inputs; and of its outputs."""
    edges, inputs, outputs, input_totals, output_totals = scales
    edges = edges if edges is None else edges[block.edges]
    if input_totals is not None:
        edges = (1 if edges is None else edges) / input_totals[indices]
    if output_totals is not None:
        edges = (1 if edges is None else edges) / repeat(output_totals[block.rows], block.splits, len(indices))
    return edges, inputs, outputs if outputs is None else outputs[block.rows]


def _blocks(splits: Buffer, row: int, edge: int, most_rows: int, most_edges: int) -> Iterator[_Block]:
    """Cut the lists, from a row and an edge of it on. Only a list that is too long by itself is cut in two."""
    xp, rows, most_rows, most_edges = namespace(splits), len(splits) - 1, max(most_rows, 1), max(most_edges, 1)
    while True:
        ahead = cast(splits[row : row + most_rows + 1], "int64") - edge
        whole = int((ahead[1:] <= most_edges).sum())
        taken = min(max(whole, 1), rows - row)
        local = cast(xp.clip(ahead[: taken + 1], 0, min(most_edges, MAX_ROWS)), "int32")
        size = int(local[-1])
        del ahead
        yield _Block(slice(row, row + taken), slice(edge, edge + size), local)
        row, edge = row + whole, edge + size
        if row == rows:
            return
