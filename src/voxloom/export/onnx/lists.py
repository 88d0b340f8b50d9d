"""Sums and maxima over lists of rows, and the planners that make such lists."""

from typing import Any

import numpy as np

from voxloom.export.onnx.values import (
    INT32,
    Value,
    constant,
    flat,
    forbid,
    full,
    int32,
    int64,
    length,
    op,
    scan,
    sort,
    with_last_row,
    without_last,
)


def spmm(
    x: Value, weights: Value, splits: Value, columns: Value, edge_ids: Value, row_counts: Value, column_counts: Value
) -> Value:
    if edge_ids is not None or column_counts is not None or (splits is not None and weights is not None):
        raise NotImplementedError("spmm over weighted lists of uneven length")
    if splits is not None:
        y = _merge_lists(op.Gather(with_last_row(x), columns), splits, x, 0, "add")
    elif weights is not None:
        by_column = op.Transpose(op.Reshape(op.Cast(weights, to=x.dtype), [-1, columns.shape[1], 1]), perm=[1, 0, 2])
        y = merge_taps(x, op.Transpose(columns), "Add", 0, by_column)
    elif columns.shape[1] == 1:
        y = op.Gather(with_last_row(x), flat(columns))
    else:
        y = merge_taps(x, op.Transpose(columns), "Add", 0)
    return y if row_counts is None else y / op.Unsqueeze(op.Cast(op.Max(int64(row_counts), 1), to=x.dtype), [1])


def segment_max(x: Value, splits: Value, columns: Value, *, smallest: bool, winners: bool) -> tuple[Value, Value]:
    if winners:
        raise NotImplementedError("segment_max with the rows of its maxima")
    floats, zero = x.dtype.is_floating_point(), constant(0, x.dtype)
    neutral = ((-np.inf, np.inf) if floats else (x.dtype.min, x.dtype.max))[smallest]
    if splits is None:
        y = merge_taps(x, op.Transpose(columns), "Min" if smallest else "Max", neutral)
        filled = int64(op.ReduceMax(columns, [1])) >= 0
    else:
        values = op.Gather(with_last_row(x, neutral), columns)
        y = _merge_lists(values, splits, x, neutral, "min" if smallest else "max")
        if floats:  # a scatter passes over NaNs
            y += _merge_lists(op.Where(op.IsNaN(values), values, zero), splits, x, 0, "add")
        filled = op.Unsqueeze(int64(list_lengths(splits)) > 0, [1])
    return op.Where(filled, y, zero), full(op.Concat(length(y), constant([0]), axis=0), 0, INT32)


def merge_taps(x: Value, table: Value, merge: str, neutral: Any, factors: Value = None) -> Value:
    """Merge `x[table[t]] * factors[t]` over t by an operator, one tap at a time."""
    padded = with_last_row(x, neutral)

    def step(node: Any, y: Value, rows: Value, *factor: Value) -> Value:
        term = node("Gather", [padded, rows])
        return node(merge, [y, node("Mul", [term, *factor]) if factor else term])

    start = full(op.Concat(length(table, 1), length(x, 1), axis=0), neutral, x.dtype)
    return scan(step, x.dtype, (table, INT32), *[(factors, x.dtype)] * (factors is not None), state=start)


def _merge_lists(values: Value, splits: Value, like: Value, neutral: Any, reduction: str) -> Value:
    """Merge (E, C) values, a row for each entry of the lists. Those past the last split go to a spare row."""
    ends = op.Slice(splits, [1], length(splits))
    owners = without_last(op.CumSum(_histogram(ends, length(values) + 1), 0))
    blank = full(op.Concat(length(splits), length(like, 1), axis=0), neutral, like.dtype)
    places = op.Expand(op.Unsqueeze(owners, [1]), op.Shape(values))
    return without_last(op.ScatterElements(blank, places, values, reduction=reduction))


def _histogram(places: Value, count: Value) -> Value:
    return op.ScatterElements(full(count, 0), places, full(length(places), 1), reduction="add")


def list_lengths(splits: Value) -> Value:
    return op.Slice(splits, [1], length(splits)) - without_last(splits)


def lists_by_owner(owners: Value, count: Value) -> tuple[Value, Value]:
    """Int32 splits and members, from each row's int64 list. Rows of -1 come after the last split."""
    owners = op.Where(owners < 0, count, owners)
    return int32(op.CumSum(_histogram(owners, count + 1), 0, exclusive=1)), int32(sort(owners)[1])


def transpose_csr(columns: Value, splits: Value, source: Value) -> tuple[Value, ...]:
    if splits is not None:
        raise NotImplementedError("transpose_csr of lists of uneven length")
    splits, edges = lists_by_owner(int64(flat(columns)), length(source))
    return splits, int32(int64(edges) / columns.shape[1]), edges


def group_rows(index: Value, *, caller: str, count: Any, lowest: int) -> tuple[Value, ...]:
    owners = int64(index)
    if count is None:
        count = op.ReduceMax(op.Concat(owners, constant([-1]), axis=0)) + 1
    else:
        count = constant([count]) if isinstance(count, int) else flat(count)
    owners += forbid(op.Or(owners < lowest, owners >= count), f"{caller} was given an index that is out of range")
    splits, order = lists_by_owner(owners, count)
    return splits, order, int32(op.Unsqueeze(owners, [1])), list_lengths(splits)
