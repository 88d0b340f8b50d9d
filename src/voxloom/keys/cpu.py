"""A stable radix sort of packed keys.

Each key shares one word with its row. A first pass deals the words into buckets by their top digit;
each bucket, now small enough for the cache, is then sorted by itself from its lowest digit up.
"""

import numpy as np

from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import get_num_threads, parallel

_DIGIT_BITS = 11  # 2,048 write cursors still fit the first two cache levels
_FEW = 32  # words that an insertion sort handles faster
_GRAIN = 16384


def sort_keys(keys: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort int64 keys from [0, 2**bits), ties in order of row. Overwrites `keys`.

    Returns:
        The sorted keys, and the int32 row that each came from.
    """
    count = len(keys)
    if count <= 512:  # fewer calls
        order = keys.argsort(stable=True)
        return keys[order], order.astype(np.int32)
    if _ascending(keys):
        return keys, np.arange(count, dtype=np.int32)
    row_bits = count.bit_length()
    room = 63 - row_bits
    if bits > room:  # in two rounds, the low bits first
        order = sort_keys(keys & ((1 << room) - 1), room)[1]
        order = order[sort_keys(keys[order] >> room, bits - room)[1]]
        return keys[order], order
    top_bits = max(min(row_bits - 10, _DIGIT_BITS, bits), 0)
    low_bits, blocks = bits - top_bits, min(count // (8 * _GRAIN) + 1, 4 * get_num_threads())
    cursors, starts = np.zeros((blocks, 1 << top_bits), np.int32), np.empty((1 << top_bits) + 1, np.int32)
    words, order = np.empty(count, np.int64), np.empty(count, np.int32)
    parallel(_count_buckets, blocks, keys, low_bits, cursors)
    _place_buckets(cursors, starts)
    parallel(_deal, blocks, keys, low_bits, row_bits, cursors, words)
    parallel(_sort_buckets, count, starts, low_bits, row_bits, words, keys, order, grain=_GRAIN)
    return keys, order


@cpu_kernel
def _ascending(keys: np.ndarray) -> bool:
    for i in range(1, len(keys)):  # noqa: SIM110 (Numba has no generator expressions)
        if keys[i] < keys[i - 1]:
            return False
    return True


@cpu_kernel
def _count_buckets(start: int, stop: int, keys: np.ndarray, low_bits: int, counts: np.ndarray) -> None:
    for block in range(start, stop):
        for i in range(np.uintp(len(keys) * block // len(counts)), np.uintp(len(keys) * (block + 1) // len(counts))):
            counts[np.uintp(block), np.uintp(keys[i] >> low_bits)] += 1


@cpu_kernel
def _place_buckets(cursors: np.ndarray, starts: np.ndarray) -> None:
    total = starts[0] = 0
    for bucket in range(cursors.shape[1]):
        for block in range(len(cursors)):
            cursors[block, bucket], total = total, total + cursors[block, bucket]
        starts[bucket + 1] = total


@cpu_kernel
def _deal(
    start: int, stop: int, keys: np.ndarray, low_bits: int, row_bits: int, cursors: np.ndarray, words: np.ndarray
) -> None:
    for block in range(start, stop):
        for i in range(np.uintp(len(keys) * block // len(cursors)), np.uintp(len(keys) * (block + 1) // len(cursors))):
            key = keys[i]
            at = cursors[np.uintp(block), np.uintp(key >> low_bits)]
            cursors[np.uintp(block), np.uintp(key >> low_bits)] = at + 1
            words[np.uintp(at)] = key << row_bits | np.intp(i)


@cpu_kernel
def _sort_buckets(
    start: int,
    stop: int,
    starts: np.ndarray,
    low_bits: int,
    row_bits: int,
    words: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
) -> None:
    # Sorts the buckets that begin in the range. Until the end, `keys` is the second buffer that the passes need.
    cursors = np.empty(1 << _DIGIT_BITS, np.int32)
    for bucket in range(len(starts) - 1):
        first, last = np.intp(starts[bucket]), np.intp(starts[bucket + 1])
        if not start <= first < stop:
            continue
        source, target = words, keys
        if last - first <= _FEW:
            _insertion_sort(words, first, last)
        elif low_bits:
            widest = _DIGIT_BITS if last - first > 1024 else 8 if last - first > 128 else 6
            passes = (low_bits + widest - 1) // widest
            digit_bits = (low_bits + passes - 1) // passes
            for shift in range(row_bits, row_bits + low_bits, digit_bits):
                _sort_by_digit(source, target, first, last, shift, (1 << digit_bits) - 1, cursors)
                source, target = target, source
        for i in range(np.uintp(first), np.uintp(last)):
            word = source[i]
            keys[i], order[i] = word >> row_bits, word & ((1 << row_bits) - 1)


@cpu_inline
def _insertion_sort(words: np.ndarray, first: int, last: int) -> None:
    for i in range(first + 1, last):
        word, at = words[np.uintp(i)], i
        while at > first and words[np.uintp(at - 1)] > word:
            words[np.uintp(at)] = words[np.uintp(at - 1)]
            at -= 1
        words[np.uintp(at)] = word


@cpu_inline
def _sort_by_digit(
    source: np.ndarray, target: np.ndarray, first: int, last: int, shift: int, mask: int, cursors: np.ndarray
) -> None:
    for digit in range(mask + 1):
        cursors[digit] = 0
    for i in range(np.uintp(first), np.uintp(last)):
        cursors[np.uintp(source[i] >> shift & mask)] += 1
    total = first
    for digit in range(mask + 1):
        cursors[digit], total = total, total + cursors[digit]
    for i in range(np.uintp(first), np.uintp(last)):
        word = source[i]
        at = cursors[np.uintp(word >> shift & mask)]
        target[np.uintp(at)], cursors[np.uintp(word >> shift & mask)] = word, at + 1
