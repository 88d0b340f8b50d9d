"""Kernel maps onto every site that the inputs reach: list the links, sort them by output, and number the outputs."""

import math
from typing import Any

import numpy as np

from voxloom.keys import layout
from voxloom.keys.cpu import pack_field, sort_keys, unpack_keys
from voxloom.keys.layout import Field
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import trailing_zeros
from voxloom.sparse.cpu.index import Index, unpack
from voxloom.sparse.limits import check_capacity, check_table, generated_box, site_layout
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
    fields, bits, _ = site_layout(box)
    keys, links = _list_links(coords, batch, fields, window, transposed)
    keys, order = sort_keys(keys, bits)
    fresh = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=fresh[1:-1])
    starts = np.flatnonzero(fresh)  # of each output's links, and then their end
    count = len(starts) - 1
    rows = check_capacity(count, capacity)
    check_table(taps, rows)
    coords, batch, table = np.empty((rows, ndim), np.int32), np.empty(rows, np.int32), np.empty((taps, rows), np.int32)
    coords[count:], batch[count:], table[:, count:] = 0, -1, -1
    distinct = np.empty(count, np.int64)
    parallel(_write_outputs, count, keys, order, links, starts, distinct, table, grain=1 + 100_000 // (taps + 16))
    unpack_keys(distinct, fields, coords, batch)
    return Index(box, distinct, np.arange(count, dtype=np.int32)).packed(rows), coords, batch, table


def _list_links(
    coords: np.ndarray, batch: np.ndarray, fields: tuple[Field, ...], window: Window, transposed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each link's output key and its (tap, input row), multiplying out one axis after another."""
    rows = np.flatnonzero((batch >= fields[0][0]) & (batch <= fields[0][1]))
    keys, links = layout.pack_field(batch[rows].astype(np.int64), fields[0]), np.zeros((len(rows), 2), np.int32)
    links[:, 1] = rows
    for axis, (size, stride, padding, dilation) in enumerate(zip(*window)):
        # The output under tap t is c · scale // divisor + offsets[t], if the division leaves remainders[t].
        scale, divisor = (stride, 1) if transposed else (1, stride)
        quotients, remainders = np.divmod(np.arange(size) * dilation - padding, divisor)
        offsets = quotients if transposed else -quotients
        room = len(keys) * -(-size * math.gcd(divisor, dilation) // divisor)
        old, keys, links = (keys, links), np.empty(room, np.int64), np.empty((room, 2), np.int32)
        rule = scale, divisor, remainders, offsets, fields[1 + axis]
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
    field: Field,
    keys: np.ndarray,
    links: np.ndarray,
    new_keys: np.ndarray,
    new_links: np.ndarray,
) -> int:
    low, span = field[0], np.uint64(max(field[1] - field[0] + 1, 0))
    at, quotients, left = np.uintp(0), np.empty(64, np.int64), np.empty(64, np.int64)
    for first in range(0, len(keys), 64):
        base, count = np.uintp(first), min(64, len(keys) - first)
        for n in range(count):
            product = coords[np.uintp(links[base + np.uintp(n), 1]), np.uintp(axis)] * scale
            quotient = product >> (divisor - 1) if divisor <= 2 else product // divisor
            quotients[n], left[n] = quotient, product - quotient * divisor
        for tap in range(len(offsets)):
            offset, remainder, kept = offsets[tap], remainders[tap], np.uint64(0)  # a bit per link, not a branch
            for n in range(count):
                kept |= np.uint64(
                    (left[n] == remainder) & (np.uint64(quotients[n] + offset - low) < span)
                ) << np.uint64(n)
            while kept:
                bit = np.uintp(trailing_zeros(kept))
                new_keys[at] = keys[base + bit] | pack_field(quotients[bit] + offset, field)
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
    distinct: np.ndarray,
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
