"""Kernel maps onto every site that the inputs reach: list the links, sort them by output, and number the outputs."""

import math
from typing import Any

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import trailing_zeros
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
    keys, links = _list_links(coords, batch, layout, window, transposed)
    keys, order = sort_keys(keys, sum(key_bits(box)))
    fresh = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=fresh[1:-1])
    starts = np.flatnonzero(fresh)  # of each output's links, and then their end
    count = len(starts) - 1
    rows = check_capacity(count, capacity)
    check_table(taps, rows)
    coords, batch, table = np.empty((rows, ndim), np.int32), np.empty(rows, np.int32), np.empty((taps, rows), np.int32)
    coords[count:], batch[count:], table[:, count:] = 0, -1, -1
    distinct = np.empty(count, np.int64)
    arrays = keys, order, links, starts, layout, distinct, coords, batch, table
    parallel(_write_outputs, count, *arrays, grain=1 + 100_000 // (taps + 16))
    return Index(box, distinct, np.arange(count, dtype=np.int32)).packed(rows), coords, batch, table


def _list_links(
    coords: np.ndarray, batch: np.ndarray, layout: np.ndarray, window: Window, transposed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each link's output key and its (tap, input row), multiplying out one axis after another."""
    rows = np.flatnonzero((batch >= layout[0, 0]) & (batch <= layout[1, 0]))
    keys, links = (batch[rows] - layout[0, 0]) << layout[2, 0], np.zeros((len(rows), 2), np.int32)
    links[:, 1] = rows
    for axis, (size, stride, padding, dilation) in enumerate(zip(*window)):
        # The output under tap t is c · scale // divisor + offsets[t], if the division leaves remainders[t].
        scale, divisor = (stride, 1) if transposed else (1, stride)
        quotients, remainders = np.divmod(np.arange(size) * dilation - padding, divisor)
        offsets = quotients if transposed else -quotients
        room = len(keys) * -(-size * math.gcd(divisor, dilation) // divisor)
        old, keys, links = (keys, links), np.empty(room, np.int64), np.empty((room, 2), np.int32)
        rule = scale, divisor, remainders, offsets, *layout[:, axis + 1].tolist()
        count = _multiply_out(coords, axis, *rule, *old, keys, links)
        keys, links = keys[:count], links[:count]
    return keys, links


@cpu_kernel
def _multiply_out(
    coords: np.ndarray,
    axis: int,
    scale: int,
    divisor: int,
    remainders: np.ndarray,
    offsets: np.ndarray,
    low: int,
    high: int,
    shift: int,
    keys: np.ndarray,
    links: np.ndarray,
    new_keys: np.ndarray,
    new_links: np.ndarray,
) -> int:
    span = np.uint64(max(high - low + 1, 0))
    at, quotients, left = np.uintp(0), np.empty(64, np.int64), np.empty(64, np.int64)
    for first in range(0, len(keys), 64):
        base, count = np.uintp(first), min(64, len(keys) - first)
        for n in range(count):
            product = coords[np.uintp(links[base + np.uintp(n), 1]), np.uintp(axis)] * scale
            quotient = product >> (divisor - 1) if divisor <= 2 else product // divisor
            quotients[n], left[n] = quotient, product - quotient * divisor
        for tap in range(len(offsets)):
            offset, remainder, kept = offsets[tap] - low, remainders[tap], np.uint64(0)  # a bit per link, not a branch
            for n in range(count):
                kept |= np.uint64((left[n] == remainder) & (np.uint64(quotients[n] + offset) < span)) << np.uint64(n)
            while kept:
                bit = np.uintp(trailing_zeros(kept))
                new_keys[at] = keys[base + bit] | (quotients[bit] + offset) << shift
                new_links[at, 0], new_links[at, 1] = links[base + bit, 0] * len(offsets) + tap, links[base + bit, 1]
                at += np.uintp(1)
                kept &= kept - np.uint64(1)
    return np.intp(at)  # type: ignore[return-value]


@cpu_kernel
def _write_outputs(
    start: int,
    stop: int,
    keys: np.ndarray,
    order: np.ndarray,
    links: np.ndarray,
    starts: np.ndarray,
    layout: np.ndarray,
    distinct: np.ndarray,
    coords: np.ndarray,
    batch: np.ndarray,
    table: np.ndarray,
) -> None:
    for tap in range(len(table)):
        for row in range(np.uintp(start), np.uintp(stop)):
            table[tap, row] = -1
    i, previous = start - 1, -1
    for at in range(np.uintp(starts[start]), np.uintp(starts[stop])):
        key, link = keys[at], np.uintp(order[at])
        i += key != previous
        distinct[np.uintp(i)] = previous = key
        table[np.uintp(links[link, 0]), np.uintp(i)] = links[link, 1]
    for row in range(np.uintp(start), np.uintp(stop)):
        batch[row] = (distinct[row] >> layout[2, 0]) + layout[0, 0]
    for axis in range(coords.shape[1]):
        below, shift, low = ~(-1 << layout[2, axis]), layout[2, axis + 1], layout[0, axis + 1]
        for row in range(np.uintp(start), np.uintp(stop)):
            coords[row, axis] = ((distinct[row] & below) >> shift) + low
