"""Finding voxels with a hash table.

Where they are few, the table stays in the cache, and their means take one pass over the points. That is two or three
times as quick as sorting the points, and gives the same bits.
"""

import numpy as np

from voxloom.keys.layout import key_layout, pack_field
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.tracing import INT32, INT64, Memory, Value, traced, vector, where
from voxloom.voxel.cpu.keys import Rule, grid_rule, key_cells
from voxloom.voxel.grid import Grid

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_MAX_VOXELS = 2**17
_SAMPLES = 1024

_REACH = 2**20 - 1
_FIELDS = key_layout([0, *[-_REACH] * 3], [0, *[_REACH] * 3]).fields
"""Keys span the most cells that they can around a middle one, near the first point, which spares a pass for bounds."""

_LANES, _CHUNK = 8, 512
_SKIPPED, _TOO_FAR = -1, -2  # keys


def number_keys(keys: np.ndarray, skipped: int) -> np.ndarray:
    """Replace each key by its number in the order first seen, or `skipped` by -1. Returns the key of each number."""
    distinct = np.empty(min(len(keys), skipped) + 1, np.int64)
    return distinct[: _number_all(keys, skipped, *_table(len(distinct)), distinct)]


def voxel_means(points: np.ndarray, caller: str, grid: Grid, inverse: bool) -> tuple[np.ndarray, ...] | None:
    """The inverse, coords, batch, counts and means of one cloud; or None if its voxels are too many or far apart.

    Unless asked for, the inverse is empty.
    """
    flat, rule, room = points.ravel(), _centred_rule(points, grid_rule(caller, grid, points.dtype)), len(points)
    if len(points) > 8 * _SAMPLES:
        expected = _estimate_voxels(flat, rule, *_table(_SAMPLES), np.zeros((3, _SAMPLES), np.int64))
        # Sorting gives the inverse at no further cost, and shares its work among threads.
        if expected > min(len(points) // (24 if inverse else 4), _MAX_VOXELS // 3):
            return None
        room = min(8 * expected, _MAX_VOXELS)
    numbers, keys = np.empty(len(points) if inverse else _CHUNK, np.int64), np.empty(room + _CHUNK, np.int64)
    memory = np.empty(4 * len(keys) + 8)
    sums = np.ndarray((len(keys) + 1, 4), float, memory, -memory.ctypes.data % 32)  # no row straddles two cache lines
    voxels = _sum(flat, rule, *_table(len(keys)), numbers, keys, sums)
    if voxels > room:
        return None
    order, numbers = keys[:voxels].argsort(), numbers if inverse else numbers[:0]
    if voxels and keys[order[0]] == _TOO_FAR:
        return None
    counts, means = np.empty(voxels, np.int32), np.empty((voxels, 3), points.dtype)
    _sort_voxels(order, sums[1:], np.empty(voxels + 1, np.int32), numbers, counts, means)
    low = [0, *[int(middle) - _REACH for _, _, middle in rule]]
    fields = tuple([(least, *field[1:]) for least, field in zip(low, _FIELDS)])
    return numbers, *key_cells(keys[order], fields), counts, means


def _centred_rule(points: np.ndarray, rule: Rule) -> Rule:
    """Each axis's origin, size and middle cell, which a float32 holds exactly."""
    centred = []
    for p, (origin, size, *_) in zip(points[0].tolist() if len(points) else (0, 0, 0), rule):
        cell = (p - origin) / size
        centred.append((origin, size, float(int(cell) & -128 if abs(cell) < 2**30 else 0)))
    return tuple(centred)


def _table(room: int) -> tuple[np.ndarray, int]:
    """An empty table that so many keys fill less than half, and the shift that takes a hash to a slot."""
    bits = room.bit_length() + 1
    return np.zeros(1 << bits, np.int32), 64 - bits


@cpu_inline
def _number(
    keys: np.ndarray,
    first: int,
    last: int,
    skipped: int,
    table: np.ndarray,
    shift: int,
    distinct: np.ndarray,
    count: int,
) -> int:
    # Numbers a range of keys, given the `count` distinct ones so far. The table holds numbers plus 1.
    one, mask = np.uint64(1), np.uint64(len(table) - 1)
    for row in range(np.uintp(first), np.uintp(last)):
        key, number = keys[row], 0
        if key != skipped:
            slot = np.uint64(key) * _GOLDEN >> np.uint64(shift)
            while table[slot] and distinct[np.uintp(table[slot] - 1)] != key:
                slot = slot + one & mask
            if not table[slot]:
                distinct[np.uintp(count)], table[slot] = key, count + 1
                count += 1
            number = table[slot]
        keys[row] = number - 1
    return count


@cpu_kernel
def _number_all(keys: np.ndarray, skipped: int, table: np.ndarray, shift: int, distinct: np.ndarray) -> int:
    return _number(keys, np.intp(0), len(keys), skipped, table, shift, distinct, np.intp(0))  # type: ignore[arg-type]


@traced
def _write_keys(points: Memory, row: Value, lanes: int, rule: tuple, keys: Memory, at: Value) -> None:
    run, key, fits, spoilt = points.run(3 * row, 3 * lanes), 0, row.constant(-1), 0
    for axis, (origin, size, middle) in enumerate(rule):
        p = run.shuffled(range(axis, 3 * lanes, 3))
        cell = ((p - origin) / size).call("floor") - middle
        fits, spoilt = (cell.call("fabs") <= _REACH).to(INT64) & fits, p - p + spoilt
        key = pack_field(cell.to(INT32).to(INT64), _FIELDS[1 + axis]) + key
    keys[at] = where(fits < 0, key, where(spoilt.equals(0), row.constant(_TOO_FAR), _SKIPPED))  # type: ignore[attr-defined]


@cpu_kernel
def _estimate_voxels(flat: np.ndarray, rule: Rule, table: np.ndarray, shift: int, scratch: np.ndarray) -> int:
    # Chao's estimate, from the voxels that a sample meets once and twice. It runs low, often by half or more.
    numbers, keys, counts, zero = scratch[0], scratch[1], scratch[2], np.intp(0)
    stride = len(flat) // (3 * _SAMPLES)
    for i in range(_SAMPLES):  # unevenly, or it might keep step with the lines of a scan
        _write_keys(flat, i * stride + (stride * (i * i * 40503 & 65535) >> 16), 1, rule, numbers, i)
    found, once, twice = _number(numbers, zero, len(numbers), np.intp(_SKIPPED), table, shift, keys, zero), 0, 0
    for number in numbers:
        counts[number] += number >= 0
    for count in counts:
        once, twice = once + (count == 1), twice + (count == 2)
    return found + once * once // (2 * twice + 1)


@traced
def _add_point(points: Memory, row: Value, sums: Memory, at: Value) -> None:
    x, y, z = (points[3 * row + axis] for axis in range(3))
    sums[4 * at] = sums.run(4 * at, 4) + vector([x, y, z, x.constant(1)])


@cpu_kernel
def _sum(
    flat: np.ndarray,
    rule: Rule,
    table: np.ndarray,
    shift: int,
    numbers: np.ndarray,
    keys: np.ndarray,
    sums: np.ndarray,
) -> int:
    # sums[1 + v] adds up x, y, z and 1 over voxel v. It stops once another chunk might not find room.
    # `numbers` has an entry for each point, or else is scratch for one chunk.
    rows, voxels, cleared = len(flat) // 3, np.intp(0), 0
    for first in range(0, rows, _CHUNK):
        count, at = min(_CHUNK, rows - first), first if len(numbers) > _CHUNK else 0
        for i in range(0, count & -_LANES, _LANES):
            _write_keys(flat, first + i, _LANES, rule, numbers, at + i)
        for i in range(count & -_LANES, count):
            _write_keys(flat, first + i, 1, rule, numbers, at + i)
        voxels = _number(numbers, at, at + count, np.intp(_SKIPPED), table, shift, keys, voxels)
        if voxels + _CHUNK > len(keys):
            break
        for v in range(np.uintp(cleared), np.uintp(voxels + 1)):
            sums[v, 0] = sums[v, 1] = sums[v, 2] = sums[v, 3] = 0
        for i in range(count):
            _add_point(flat, first + i, sums, numbers[np.uintp(at + i)] + 1)
        cleared = voxels + 1
    return voxels  # type: ignore[return-value]


@cpu_kernel
def _sort_voxels(
    order: np.ndarray, sums: np.ndarray, ranks: np.ndarray, inverse: np.ndarray, counts: np.ndarray, means: np.ndarray
) -> None:
    ranks[0] = -1
    for v in range(len(order)):
        number = np.uintp(order[v])
        ranks[number + np.uintp(1)], counts[v] = v, sums[number, 3]
        for axis in range(3):
            means[v, axis] = sums[number, axis] / sums[number, 3]
    for row in range(len(inverse)):
        inverse[row] = ranks[np.uintp(inverse[row] + 1)]
