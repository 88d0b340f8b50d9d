"""The SIMD steps that find all the points within a fixed limit. Order is of no use then, so boxes are not ranked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from voxloom.neighbors.cpu.lanes import FAN, Values, between, box_gaps, leaf_distances, length
from voxloom.neighbors.tree import LEAF, SLOT_VALUES
from voxloom.runtime.tracing import INT64, Memory, Value, Variable, loop, repeat, set_bits, traced, when

COMPRESS_TABLE = (~np.arange(2**FAN)[:, None] >> np.arange(FAN) & 1).argsort(kind="stable").astype(np.int32)
"""For each set of 8 flags, the flagged lanes first."""


@contextmanager
def _near_leaves(
    tree: tuple[Memory, Memory, Value, Value], ball: tuple, span: Values, waiting: Memory, going: Callable[[], Value]
) -> Iterator[tuple[Value, Value]]:
    """While `going`, loop over the leaves that a ball touches. Gives each, and a bit for each of its hits."""
    (leaves, boxes, width, top), (query, metric, limit), waiting = tree, ball, waiting.bits()
    first, last = width + (span[0] >> 4), width + (span[1] - 1 >> 4)
    x, y, z = query
    waiting[0], waiting[1] = width >> top * 3 + 3, top
    depth = Variable(width.constant(2) & ((x - x) + (y - y) + (z - z)).equals(0))  # nothing, unless all are finite
    with repeat(lambda: (depth.value > 0) & going()):
        depth.value -= 2
        group, height = waiting[depth.value].to(INT64), waiting[depth.value + 1].to(INT64)
        real = between(boxes, (first >> height * 3) - group * FAN, (last >> height * 3) + 1 - group * FAN, FAN)
        near = ((box_gaps(boxes, group, query, metric) <= limit) & real).mask()
        with when(height > 0), set_bits(near) as lane:
            waiting[depth.value], waiting[depth.value + 1] = group * FAN + lane, height - 1
            depth.value += 2
        with when(height <= 0), set_bits(near) as lane:
            leaf = group * FAN + lane - width
            hits = Variable((leaf_distances(leaves, leaf, query, metric) <= limit).mask())
            with when((span[0] > leaf * LEAF) | (span[1] < leaf * LEAF + LEAF), likely=False):
                hits.value &= between(leaves, span[0] - leaf * LEAF, span[1] - leaf * LEAF, LEAF).mask()
            yield leaf, hits.value


@traced
def count_near(tree: tuple, ball: tuple, span: Values, waiting: Memory, enough: Value) -> Value:
    """How many points lie in a ball, or at least `enough`.

    `tree` is the leaves, boxes, width and top height; `ball` is a query, metric and limit; `waiting` is a `stack`.
    """
    count = Variable(enough.constant(0))
    with _near_leaves(tree, ball, span, waiting, lambda: count.value < enough) as (_, hits):
        count.value += hits.bit_count()
    return count.value


@traced
def gather_near(
    tree: tuple,
    ball: tuple,
    span: Values,
    waiting: Memory,
    wanted: Value,
    compress_table: Memory,
    found: Memory,
    rows: Memory,
) -> Value:
    """The same, and write their distances and rows. It may write up to `FAN * LEAF + FAN` entries beyond `wanted`."""
    count = Variable(wanted.constant(0))
    with _near_leaves(tree, ball, span, waiting, lambda: count.value < wanted) as (leaf, hits):
        for first in range(0, LEAF, FAN):  # packing slots, and measuring them again, takes no branch
            flags = hits >> first & 2**FAN - 1
            rows[count.value] = compress_table.run(flags * FAN, FAN) + (leaf * LEAF + first)
            count.value += flags.bit_count()
    query, metric, _ = ball
    with loop(0, count.value) as i:
        slot = rows[i].to(INT64)
        point = tree[0] + ((slot & -LEAF) * SLOT_VALUES + (slot & LEAF - 1))
        found[i] = length([point[axis * LEAF] - x for axis, x in enumerate(query)], metric)
        rows[i] = point.bits()[3 * LEAF]
    return count.value
