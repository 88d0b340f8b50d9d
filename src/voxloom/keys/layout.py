"""The one layout of a key, which sorts as its (batch, *coords) does.

Each column, less its least value, takes the fewest bits that hold its range. The first column has the highest bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Field = tuple[int, int, int, int]
"""A column's least and greatest value, and the shift and mask of its bits. Numba takes plain tuples quickest."""


class KeyLayout(NamedTuple):
    """The keys of a box: a field for each column, the bits that those take in all, and a number above every key."""

    fields: tuple[Field, ...]
    bits: int
    end: int


def key_layout(low: Sequence[int], high: Sequence[int]) -> KeyLayout:
    """The layout for a box with these inclusive corners. It may need more bits than a key has."""
    fields, shift, end = [], 0, 1
    for least, greatest in zip(low[::-1], high[::-1]):
        span = max(greatest - least, 0)
        bits = span.bit_length()
        fields.append((least, greatest, shift, (1 << bits) - 1))
        shift, end = shift + bits, end + (span << shift)
    return KeyLayout(tuple(fields[::-1]), shift, end)


def pack_field(value: Any, field: Field) -> Any:
    """A column's part of a key, for int64 numbers or buffers."""
    return (value - field[0]) << field[2]


def unpack_field(key: Any, field: Field) -> Any:
    return (key >> field[2] & field[3]) + field[0]
