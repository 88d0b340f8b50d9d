"""A stable radix sort of packed keys."""

import numpy as np

from voxloom.runtime.jit import cpu_kernel

_DIGIT_BITS = 11  # 2,048 write cursors still fit the first two cache levels


def sort_keys(keys: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort int64 keys from [0, 2**bits), ties in order of row. Overwrites `keys`.

    Returns:
        The sorted keys, and the int32 row that each came from.
    """
    order = np.arange(len(keys), dtype=np.int32)
    if _ascending(keys):
        return keys, order
    passes = -(-bits // (_DIGIT_BITS if len(keys) > 2048 else 7))
    digit = -(-bits // passes)
    spare_keys, spare_order, cursors = np.empty_like(keys), np.empty_like(order), np.empty(1 << digit, np.int32)
    for shift in range(0, bits, digit):
        _scatter(keys, order, shift, cursors, spare_keys, spare_order)
        keys, order, spare_keys, spare_order = spare_keys, spare_order, keys, order
    return keys, order


@cpu_kernel
def _ascending(keys: np.ndarray) -> bool:
    for i in range(1, len(keys)):  # noqa: SIM110 (Numba has no generator expressions)
        if keys[i] < keys[i - 1]:
            return False
    return True


@cpu_kernel
def _scatter(
    keys: np.ndarray, order: np.ndarray, shift: int, cursors: np.ndarray, new_keys: np.ndarray, new_order: np.ndarray
) -> None:
    mask, total = len(cursors) - 1, 0
    for digit in range(len(cursors)):
        cursors[digit] = 0
    for i in range(len(keys)):
        cursors[np.uintp(keys[i] >> shift & mask)] += 1
    for digit in range(len(cursors)):
        cursors[digit], total = total, total + cursors[digit]
    for i in range(len(keys)):
        bucket = np.uintp(keys[i] >> shift & mask)
        at = np.uintp(cursors[bucket])
        new_keys[at], new_order[at] = keys[i], order[i]
        cursors[bucket] += 1
