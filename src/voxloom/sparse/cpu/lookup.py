"""Kernel maps onto given sites.

A line is the taps that differ only on the last axis. As outputs come in sorted order, the key at which
a line starts never falls, so one cursor per line sweeps the sorted inputs.
"""

import math
from typing import Any

import numpy as np

from voxloom.keys.cpu import pack_field, sort_keys
from voxloom.keys.layout import Field, key_layout
from voxloom.keys.layout import pack_field as pack_column
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.sparse.cpu.index import unpack
from voxloom.sparse.limits import KEY_BITS, check_table


def plan_submanifold(index: np.ndarray, coords: np.ndarray, batch: np.ndarray, *, window: Any) -> tuple[np.ndarray]:
    return _plan(index, unpack(index, coords.shape[1]).order, coords, batch, window, symmetric=True)


def plan_onto(*sites: np.ndarray, window: Any) -> tuple[np.ndarray]:
    index, _, _, target_index, coords, batch = sites
    return _plan(index, unpack(target_index, coords.shape[1]).order, coords, batch, window, symmetric=False)


def find_sites(*arrays: np.ndarray, window: Any) -> tuple[np.ndarray]:
    index, _, _, queries, batch = arrays
    low, high = unpack(index, queries.shape[1]).box
    low = [low[0], *(least - size + 1 for least, size in zip(low[1:], window[0]))]
    columns, layout = np.array([batch, *queries.T], np.int64), key_layout(low, high)
    (near,) = np.nonzero(((columns >= np.c_[low]) & (columns <= np.c_[high])).all(0))  # the others reach no site
    if layout.bits > KEY_BITS:
        order = np.lexsort(columns[::-1, near])
    else:
        order = sort_keys(sum(map(pack_column, columns[:, near], layout.fields)), layout.bits)[1]
    return _plan(index, near[order].astype(np.int32), queries, batch, window, symmetric=False)


def _plan(
    index: np.ndarray, targets: np.ndarray, coords: np.ndarray, batch: np.ndarray, window: Any, symmetric: bool
) -> tuple[np.ndarray]:
    """The table onto the rows of `coords` that `targets` lists in sorted order."""
    (rows, ndim), kernel = coords.shape, window[0]
    check_table(math.prod(kernel), rows)
    box, keys, order = unpack(index, ndim)
    table = np.full((math.prod(kernel), rows), -1, np.int32)
    lines = np.array(list(np.ndindex(*kernel[:-1], 1)), np.int64) * window[3]  # each line's first tap, in voxels
    if symmetric:  # the later half of the lines mirrors the earlier
        lines = lines[: len(lines) // 2 + 1]
    arrays = keys, order, key_layout(*box).fields, targets, coords, batch, np.array(window, np.int64), lines
    if len(keys):
        parallel(_sweep, len(targets), *arrays, symmetric, table, grain=1 + 8192 // len(lines))
    return (table,)


@cpu_inline
def _advance(keys: np.ndarray, cursor: int, key: int) -> int:
    """The first position from `cursor` on whose key is not below `key`; it gallops if that is far."""
    end = len(keys)
    if cursor + 3 < end:
        at = np.uintp(cursor)
        cursor += (keys[at] < key) + (keys[at + np.uintp(1)] < key) + (keys[at + np.uintp(2)] < key)
    step = 1
    while cursor < end and keys[np.uintp(cursor)] < key:
        if cursor + step < end and keys[np.uintp(cursor + step)] < key:
            cursor, step = cursor + step + 1, step * 2
        elif step > 1:
            step //= 4
            step += step == 0
        else:
            cursor += 1
    return cursor


@cpu_kernel
def _sweep(
    start: int,
    stop: int,
    keys: np.ndarray,
    order: np.ndarray,
    fields: tuple[Field, ...],
    targets: np.ndarray,
    coords: np.ndarray,
    batch: np.ndarray,
    window: np.ndarray,
    lines: np.ndarray,
    symmetric: bool,
    table: np.ndarray,
) -> None:
    last, taps = len(fields) - 2, len(table)
    length, spacing = window[0, last], window[3, last]
    cursors, corner = np.zeros(len(lines), np.intp), np.empty(last + 1, np.int64)
    for rank in range(start, stop):
        i = targets[rank]
        if not fields[0][0] <= batch[i] <= fields[0][1]:
            continue
        for axis in range(last + 1):
            corner[axis] = coords[i, axis] * window[1, axis] - window[2, axis]
        low, high = max(corner[last], fields[-1][0]), min(corner[last] + (length - 1) * spacing, fields[-1][1])
        if low > high:
            continue
        cloud, first = pack_field(batch[i], fields[0]), corner[last] - fields[-1][0]  # the last field has no shift
        low, high = low - fields[-1][0], high - fields[-1][0]
        for line in range(np.uintp(len(lines))):
            key, inside = cloud, True
            for axis in range(last):
                value, field = corner[axis] + lines[line, axis], fields[1 + axis]
                inside &= (value >= field[0]) & (value <= field[1])
                key |= pack_field(value, field)
            if not inside:
                continue
            at = cursors[line] = _advance(keys, cursors[line], key + low)
            while at < len(keys) and keys[np.uintp(at)] <= key + high:
                step, j = keys[np.uintp(at)] - key - first, order[np.uintp(at)]
                at += 1
                if spacing > 1:
                    if step % spacing:
                        continue
                    step //= spacing
                tap = np.intp(line) * length + step
                table[np.uintp(tap), np.uintp(i)] = j
                if symmetric and np.intp(line) < len(lines) - 1:
                    table[np.uintp(taps - 1 - tap), np.uintp(j)] = i
