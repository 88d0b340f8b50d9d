"""`keys.layout` for Numba kernels, and a stable radix sort of keys.

In the sort, each key shares one word with its row, and the words are sorted from their lowest digit up. If they are
too many for the cache, a first pass partitions them into buckets by their top digit, and threads then sort a bucket at
a time.
"""

import numpy as np

from voxloom.keys import layout
from voxloom.keys.layout import Field
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import get_num_threads, parallel

_DIGIT_BITS = 11  # 2,048 write cursors still fit the first two cache levels
_BUCKET_BITS = 10  # a bucket holds about 2**this words
_ONE_BUCKET = 65536  # words that are not worth partitioning
_BLOCK = 131072  # words that a thread partitions, at least


pack_field, unpack_field = cpu_inline(layout.pack_field), cpu_inline(layout.unpack_field)


@cpu_kernel
def unpack_keys(keys: np.ndarray, fields: tuple[Field, ...], coords: np.ndarray, batch: np.ndarray) -> None:
    """Write the site of each key to the first rows of `coords` and `batch`."""
    flat, ndim = (
        coords.reshape(-1),
        len(fields) - 1,
    )  # the compiler knows a tuple's length, and unrolls the loop over it
    for i in range(len(keys)):
        key = keys[i]
        batch[i] = unpack_field(key, fields[0])
        for axis in range(ndim):
            flat[np.uintp(i * ndim + axis)] = unpack_field(key, fields[1 + axis])


def sort_keys(keys: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort int64 keys from [0, 2**bits), ties in order of row. Overwrites `keys`.

    Returns:
        The sorted keys, and the int32 row that each came from.
    """
    count = len(keys)
    if count <= 512:  # fewer calls
        order = keys.argsort(kind="stable")
        return keys[order], order.astype(np.int32)
    if (keys[:-1] <= keys[1:]).all():
        return keys, np.arange(count, dtype=np.int32)
    row_bits = count.bit_length()
    room = 63 - row_bits
    if bits > room:  # in two rounds, the low bits first
        order = sort_keys(keys & ((1 << room) - 1), room)[1]
        order = order[sort_keys(keys[order] >> room, bits - room)[1]]
        return keys[order], order
    top_bits = 0 if count <= _ONE_BUCKET else min(row_bits - _BUCKET_BITS, _DIGIT_BITS, bits)
    shift, blocks = row_bits + bits - top_bits, min(count // _BLOCK + 1, 4 * get_num_threads())
    counts, spare = np.zeros((blocks, 1 << top_bits), np.uint32), np.empty(count, np.int64)
    parallel(_make_words, blocks, keys, row_bits, shift, counts)
    words, starts = keys, np.array([0, count], np.uint32)
    if top_bits:
        cursors = (counts.T.cumsum(dtype=np.uint32).reshape(-1, blocks).T - counts).copy()
        words, spare, starts = spare, keys, np.append(cursors[0], starts[1])
        parallel(_partition, blocks, keys, words, shift, cursors)
    order = np.empty(count, np.int32)
    parallel(
        _sort_buckets, count, starts, row_bits, shift, words, spare, keys, order, grain=8192 if top_bits else count
    )
    return keys, order


@cpu_inline
def _count_digits(
    words: np.ndarray, first: int, last: int, shift: int, mask: int, counts: np.ndarray, row: int
) -> None:
    for i in range(np.uintp(first), np.uintp(last)):
        counts[np.uintp(row), np.uintp(words[i] >> shift & mask)] += 1


@cpu_inline
def _advance(cursors: np.ndarray, row: int, digit: int) -> int:
    at = cursors[np.uintp(row), np.uintp(digit)]
    cursors[np.uintp(row), np.uintp(digit)] = at + 1
    return at


@cpu_inline
def _scatter(
    source: np.ndarray, target: np.ndarray, first: int, last: int, shift: int, mask: int, cursors: np.ndarray, row: int
) -> None:
    # Four at a time: where digits often repeat, the processor holds each load back until earlier stores are placed.
    rest = last - (last - first) % 4
    for i in range(first, rest, 4):
        a, b, c, d = source[np.uintp(i)], source[np.uintp(i + 1)], source[np.uintp(i + 2)], source[np.uintp(i + 3)]
        at_a, at_b = _advance(cursors, row, a >> shift & mask), _advance(cursors, row, b >> shift & mask)
        at_c, at_d = _advance(cursors, row, c >> shift & mask), _advance(cursors, row, d >> shift & mask)
        target[at_a], target[at_b], target[at_c], target[at_d] = a, b, c, d
    for i in range(np.uintp(rest), np.uintp(last)):
        target[_advance(cursors, row, source[i] >> shift & mask)] = source[i]


@cpu_kernel
def _make_words(start: int, stop: int, keys: np.ndarray, row_bits: int, shift: int, counts: np.ndarray) -> None:
    # Turns the keys into words, and counts the top digits of each block.
    for block in range(start, stop):
        first, last = len(keys) * block // len(counts), len(keys) * (block + 1) // len(counts)
        for i in range(np.uintp(first), np.uintp(last)):
            keys[i] = keys[i] << row_bits | np.intp(i)
        if counts.shape[1] > 1:
            _count_digits(keys, first, last, shift, np.intp(-1), counts, block)


@cpu_kernel
def _partition(start: int, stop: int, source: np.ndarray, target: np.ndarray, shift: int, cursors: np.ndarray) -> None:
    for block in range(start, stop):
        first, last = len(source) * block // len(cursors), len(source) * (block + 1) // len(cursors)
        _scatter(source, target, first, last, shift, np.intp(-1), cursors, block)


@cpu_kernel
def _sort_buckets(
    start: int,
    stop: int,
    starts: np.ndarray,
    low: int,
    high: int,
    words: np.ndarray,
    spare: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
) -> None:
    # Sorts the buckets that begin in the range by their bits from `low` to `high`, and takes the words apart.
    cursors, only = np.empty((1, 1 << _DIGIT_BITS), np.uint32), np.intp(0)  # a literal would recompile the helpers
    for bucket in range(len(starts) - 1):
        first, last = np.intp(starts[bucket]), np.intp(starts[bucket + 1])
        if first == last or not start <= first < stop:
            continue
        widest = _DIGIT_BITS if last - first > 1024 else 8 if last - first > 128 else 5
        source, target, shift = words, spare, low
        while shift < high:
            digit_bits = (high - shift) // ((high - shift + widest - 1) // widest)
            mask, total = (1 << digit_bits) - 1, first
            for digit in range(mask + 1):
                cursors[0, digit] = 0
            _count_digits(source, first, last, shift, mask, cursors, only)
            for digit in range(mask + 1):
                cursors[0, digit], total = total, total + cursors[0, digit]
            _scatter(source, target, first, last, shift, mask, cursors, only)
            source, target, shift = target, source, shift + digit_bits
        for i in range(np.uintp(first), np.uintp(last)):
            order[i] = source[i] & ((1 << low) - 1)
        for i in range(np.uintp(first), np.uintp(last)):
            keys[i] = source[i] >> low
