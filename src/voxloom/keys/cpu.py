"""A stable radix sort of packed keys.

Each key shares one word with its row, and the words are sorted from their lowest digit up. If they are too many for
the cache, a first pass deals them into buckets by their top digit, and threads then sort a bucket at a time.
"""

import numpy as np

from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import get_num_threads, parallel

_DIGIT_BITS = 11  # 2,048 write cursors still fit the first two cache levels
_BUCKET_BITS = 10  # a bucket holds about 2**this words
_ONE_BUCKET = 65536  # words that are not worth dealing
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
    if (keys[:-1] <= keys[1:]).all():
        return keys, np.arange(count, dtype=np.int32)
    row_bits = count.bit_length()
    room = 63 - row_bits
    if bits > room:  # in two rounds, the low bits first
        order = sort_keys(keys & ((1 << room) - 1), room)[1]
        order = order[sort_keys(keys[order] >> room, bits - room)[1]]
        return keys[order], order
    words, order = np.empty(count, np.int64), np.empty(count, np.int32)
    if count <= _ONE_BUCKET:
        _make_words(keys, row_bits, words)
        _sort_buckets(0, 1, np.array([0, count], np.int32), bits, row_bits, words, keys, order)
        return keys, order
    top_bits = min(row_bits - _BUCKET_BITS, _DIGIT_BITS, bits)
    low_bits, blocks = bits - top_bits, min(count // (8 * _GRAIN) + 1, 4 * get_num_threads())
    counts = np.zeros((blocks, 1 << top_bits), np.int32)
    parallel(_count_buckets, blocks, keys, low_bits, counts)
    cursors = (counts.T.cumsum(dtype=np.int32).reshape(-1, blocks).T - counts).copy()
    starts = np.append(cursors[0], np.int32(count))
    parallel(_deal, blocks, keys, low_bits, row_bits, cursors, words)
    parallel(_sort_buckets, count, starts, low_bits, row_bits, words, keys, order, grain=_GRAIN)
    return keys, order


@cpu_kernel
def _make_words(keys: np.ndarray, row_bits: int, words: np.ndarray) -> None:
    for i in range(len(keys)):
        words[i] = keys[i] << row_bits | i


@cpu_kernel
def _count_buckets(start: int, stop: int, keys: np.ndarray, low_bits: int, counts: np.ndarray) -> None:
    for block in range(start, stop):
        for i in range(np.uintp(len(keys) * block // len(counts)), np.uintp(len(keys) * (block + 1) // len(counts))):
            counts[np.uintp(block), np.uintp(keys[i] >> low_bits)] += 1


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
    # Each pass counts the next digit as it goes.
    cursors, counts = np.empty(1 << _DIGIT_BITS, np.uint32), np.empty(1 << _DIGIT_BITS, np.uint32)
    for bucket in range(len(starts) - 1):
        first, last = np.uintp(starts[bucket]), np.uintp(starts[bucket + 1])
        if first == last or not start <= starts[bucket] < stop:
            continue
        widest = _DIGIT_BITS if last - first > 1024 else 8 if last - first > 128 else 5
        passes = max((low_bits + widest - 1) // widest, 1)
        digit_bits = (low_bits + passes - 1) // passes
        source, target, shift, mask = words, keys, row_bits, (1 << digit_bits) - 1
        for digit in range(mask + 1):
            counts[digit] = 0
        for i in range(first, last):
            counts[np.uintp(words[i] >> shift & mask)] += 1
        for left in range(passes - 1, -1, -1):
            total = first
            for digit in range(mask + 1):
                cursors[digit], total, counts[digit] = total, total + counts[digit], 0
            for i in range(first, last):
                word = source[i]
                at = cursors[np.uintp(word >> shift & mask)]
                target[at], cursors[np.uintp(word >> shift & mask)] = word, at + 1
                if left:
                    counts[np.uintp(word >> shift + digit_bits & mask)] += 1
            source, target, shift = target, source, shift + digit_bits
        for i in range(first, last):
            word = source[i]
            keys[i], order[i] = word >> row_bits, word & ((1 << row_bits) - 1)
