"""What the planners of both back ends refuse, and the boxes that they pack keys in.

A box is two lists of Python integers, the least and the greatest value of (batch, *coords).
"""

import operator
from collections.abc import Sequence

from voxloom.keys.layout import KeyLayout, key_layout
from voxloom.sparse.window import Axes, Window

MAX_TABLE = MAX_WEIGHTS = 2**31 - 1
KEY_BITS = 63
_INT32 = range(-(2**31), 2**31)

Box = tuple[list[int], list[int]]


class DuplicateSiteError(ValueError):
    """One cloud has the same site twice."""

    @classmethod
    def at(cls, site: Sequence[int], cloud: int) -> "DuplicateSiteError":
        return cls(
            f"Sites: coords has {tuple(site)} more than once in cloud {cloud}. "
            "Merge the points of each voxel with voxel_pool, or tell clouds apart with batch."
        )


def check_box(box: Box, shape: Axes | None, batch_size: int | None) -> None:
    """Check a caller's sites. The box leaves out padding rows, but not those with a batch below -1."""
    (first, *low), (last, *high) = box
    if first < 0 or last >= (2**31 if batch_size is None else batch_size):
        wanted = "0 up" if batch_size is None else f"0 to batch_size - 1 = {batch_size - 1}"
        raise ValueError(f"Sites: batch runs from {first} to {last}. Number clouds from {wanted}, and padding -1.")
    if shape is not None and (min(low) < 0 or any(map(operator.ge, high, shape))):
        raise ValueError(
            f"Sites: coords run from {tuple(low)} to {tuple(high)}, outside shape {shape}. "
            "Shift or drop those sites, enlarge the shape, or give none."
        )
    site_layout(box)


def site_layout(box: Box) -> KeyLayout:
    """The keys of the sites in a box, which must fit int32 and a key."""
    low, high = box
    if min(low) not in _INT32 or max(high) not in _INT32:
        raise ValueError(
            f"Sites: coords would run from {tuple(low[1:])} to {tuple(high[1:])}, beyond int32. "
            "Move the cloud towards the origin, or use larger voxels."
        )
    layout = key_layout(low, high)
    if layout.bits > KEY_BITS:
        raise ValueError(
            f"Sites: coords from {tuple(low[1:])} to {tuple(high[1:])} in clouds {low[0]} to {high[0]} need "
            f"{layout.bits} bits to tell apart, and the limit is {KEY_BITS}. Drop stray sites, or use larger voxels."
        )
    return layout


def generated_box(box: Box, window: Window, transposed: bool, shape: Axes | None) -> Box:
    """A box around every site that the sites in `box` feed. It is empty if any low passes its high."""
    low, high = box[0][:1], box[1][:1]
    for axis, (a, b, k, s, p, d) in enumerate(zip(box[0][1:], box[1][1:], *window)):
        if transposed:
            a, b = a * s - p, b * s - p + (k - 1) * d
        else:
            a, b = -(((k - 1) * d - a - p) // s), (b + p) // s
        low.append(a if shape is None else max(a, 0))
        high.append(b if shape is None else min(b, shape[axis] - 1))
    return low, high


def check_table(taps: int, rows: int) -> None:
    """Refuse a kernel map that is too large, before it is allocated."""
    if taps * rows > MAX_TABLE:
        raise ValueError(
            f"Sites: a kernel of {taps:,} taps on {rows:,} or more sites needs a map of {taps * rows:,} entries, and "
            f"the limit is {MAX_TABLE:,}. Split the cloud, or use a smaller kernel."
        )


def check_capacity(rows: int, capacity: int | None) -> int:
    """Return how many rows to allocate for `rows` sites."""
    if capacity is not None and rows > capacity:
        raise ValueError(f"Sites: there are {rows:,} sites, but capacity is {capacity:,}. Raise the capacity.")
    return rows if capacity is None else capacity
