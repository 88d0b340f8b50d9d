"""Kernel maps onto every site that the inputs reach: list the links, sort them by output, and number the outputs."""

import math
from typing import Any

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.sparse.cpu.index import Index, key_layout, unpack
from voxloom.sparse.limits import check_capacity, check_table, generated_box, key_bits
from voxloom.sparse.window import Axes, Window


def plan_generated(
    index: np.ndarray,
    coords: np.ndarray,
    batch: np.ndarray,
    *,
    window: Any,
    transposed: bool,
    shape: Axes | None,
    capacity: int | None,
) -> tuple[np.ndarray, ...]:
    window, (rows, ndim) = Window(*window), coords.shape
    taps = math.prod(window.kernel)
    check_table(taps, rows)
    box = generated_box(unpack(index, ndim).box, window, transposed, shape)
    layout = key_layout(box)
    geometry = coords, batch, layout, np.array(window, np.int64), _tap_rules(window, transposed), transposed
    ends = np.zeros(rows + 1, np.int64)
    parallel(_list_links, rows, *geometry, ends, np.empty(0, np.int64), np.empty((0, 2), np.int32), grain=4096)
    np.cumsum(ends, out=ends)
    keys, links = np.empty(ends[-1], np.int64), np.empty((ends[-1], 2), np.int32)
    if len(keys):
        parallel(_list_links, rows, *geometry, ends, keys, links, grain=2048)
    keys, order = sort_keys(keys, sum(key_bits(box)))
    count = int(np.count_nonzero(keys[1:] != keys[:-1])) + bool(len(keys))
    rows = check_capacity(count, capacity)
    check_table(taps, rows)
    coords, batch = np.zeros((rows, ndim), np.int32), np.full(rows, -1, np.int32)
    table = np.full((taps, rows), -1, np.int32)
    _number_outputs(keys, order, links, layout, coords, batch, table)
    return Index(box, keys[:count], np.arange(count, dtype=np.int32)).packed(rows), coords, batch, table


def _tap_rules(window: Window, transposed: bool) -> np.ndarray:
    """Per axis and tap: the remainder by the stride that an input must leave, and what is added to its quotient.

    Transposed, every input passes, and the offset is added to its product with the stride.
    """
    _, stride, padding, dilation = np.array(window, np.int64)[:, :, None]
    reach = np.arange(max(window.kernel)) * dilation - padding
    return np.stack([0 * reach, reach] if transposed else [reach % stride, -(reach // stride)], 2)


@cpu_kernel
def _list_links(
    start: int,
    stop: int,
    coords: np.ndarray,
    batch: np.ndarray,
    layout: np.ndarray,
    window: np.ndarray,
    rules: np.ndarray,
    transposed: bool,
    ends: np.ndarray,
    keys: np.ndarray,
    links: np.ndarray,
) -> None:
    # With no room in `keys`, count row j's links into ends[j + 1]. Otherwise write each link's output key and
    # (tap, j) from ends[j] on, multiplying out the choices of one axis after another.
    fields, choices = np.empty(rules.shape[1], np.int64), np.empty(rules.shape[1], np.int64)
    for j in range(start, stop):
        first, count = ends[j], 1
        if batch[j] < 0 or (len(keys) and first == ends[j + 1]):
            continue
        if len(keys):
            keys[first], links[first, 0] = (batch[j] - layout[0, 0]) << layout[2, 0], 0
        for axis in range(coords.shape[1]):
            stride, low, high, found = window[1, axis], layout[0, axis + 1], layout[1, axis + 1], 0
            base, remainder = (coords[j, axis] * stride, 0) if transposed else divmod(np.int64(coords[j, axis]), stride)
            for tap in range(window[0, axis]):
                value = base + rules[axis, tap, 1]
                fields[found], choices[found] = (value - low) << layout[2, axis + 1], tap
                found += (rules[axis, tap, 0] == remainder) & (low <= value) & (value <= high)
            if len(keys):
                for old in range(count - 1, -1, -1):
                    key, tap = keys[first + old], links[first + old, 0] * window[0, axis]
                    for n in range(found):
                        at = np.uintp(first + old * found + n)
                        keys[at], links[at, 0], links[at, 1] = key | fields[n], tap + choices[n], j
            count *= found
        if not len(keys):
            ends[j + 1] = count


@cpu_kernel
def _number_outputs(
    keys: np.ndarray,
    order: np.ndarray,
    links: np.ndarray,
    layout: np.ndarray,
    coords: np.ndarray,
    batch: np.ndarray,
    table: np.ndarray,
) -> None:
    # Leaves the distinct keys at the front of `keys`.
    i, previous = -1, -1
    for at in range(len(keys)):
        key, link = keys[at], np.uintp(order[at])
        i += key != previous
        keys[np.uintp(i)] = previous = key
        table[np.uintp(links[link, 0]), np.uintp(i)] = links[link, 1]
    for row in range(i + 1):
        rest = keys[row]
        for field in range(layout.shape[1]):
            value = rest >> layout[2, field]
            rest -= value << layout[2, field]
            if field:
                coords[row, field - 1] = value + layout[0, field]
            else:
                batch[row] = value + layout[0, 0]
