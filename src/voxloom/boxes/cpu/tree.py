"""A packed R-tree of footprints, so that a box or a point meets only the boxes near it.

An *entry* is a range of x, y and label, and a *node* is FAN entries. The first entries are the boxes, in
sort-tile-recursive order; after them comes an entry for each node in turn, until the last node holds all that is left.
"""

import math

import numpy as np

from voxloom.boxes.cpu.geometry import COS, HALF_X, HALF_Y, SIN, X, Y
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.tracing import trailing_zeros

FAN = 16
STACK = 10 * FAN
"""The nodes that a search may have waiting."""

Tree = tuple[np.ndarray, np.ndarray]
"""The lows and then the highs of each node's entries, (nodes, 6, FAN); and the box of each of the first entries."""

Region = tuple[float, float, float, float, float]
"""The low x and y, the high x and y, and a label."""


def build_tree(frames: np.ndarray, labels: np.ndarray) -> Tree:
    count = len(frames)
    order = np.lexsort((frames[:, X], labels))
    slabs = np.arange(count) // (FAN * (math.isqrt(count // FAN) + 1))
    order = order[np.lexsort((frames[order, Y], labels[order], slabs))]
    leaves = max(-(-count // FAN), 1)
    nodes = np.empty((-(-(FAN * leaves - 1) // (FAN - 1)), 6, FAN))
    nodes[:, :3], nodes[:, 3:] = np.inf, -np.inf
    _fill_nodes(frames, labels, order, nodes)
    return nodes, order


@cpu_inline
def region_of(frames: np.ndarray, i: int, label: int) -> Region:
    """Upright bounds of box i, with room for rounding."""
    half_x, half_y, cos, sin = frames[i, HALF_X], frames[i, HALF_Y], abs(frames[i, COS]), abs(frames[i, SIN])
    slack = (half_x + half_y) * 1e-5
    reach_x, reach_y = half_x * cos + half_y * sin + slack, half_x * sin + half_y * cos + slack
    return frames[i, X] - reach_x, frames[i, Y] - reach_y, frames[i, X] + reach_x, frames[i, Y] + reach_y, float(label)


@cpu_kernel
def _fill_nodes(frames: np.ndarray, labels: np.ndarray, order: np.ndarray, nodes: np.ndarray) -> None:
    for entry in range(len(order)):
        low_x, low_y, high_x, high_y, label = region_of(frames, order[entry], labels[order[entry]])
        if not np.isnan(low_x):
            for bound, value in enumerate((low_x, low_y, label, high_x, high_y, label)):
                nodes[entry // FAN, bound, entry % FAN] = value
    for node in range(len(nodes) - 1):
        parent, place = (len(order) + FAN - 1) // FAN + node // FAN, node % FAN
        for axis in range(3):
            for lane in range(FAN):
                nodes[parent, axis, place] = min(nodes[parent, axis, place], nodes[node, axis, lane])
                nodes[parent, axis + 3, place] = max(nodes[parent, axis + 3, place], nodes[node, axis + 3, lane])


@cpu_inline
def search(nodes: np.ndarray, order: np.ndarray, region: Region, waiting: np.ndarray, found: np.ndarray) -> int:
    """Put the boxes whose entries meet a region in `found`, and count them. Labels past 2**53 may be confused."""
    low_x, low_y, high_x, high_y, label = region
    first_inner, depth, count = max((len(order) + FAN - 1) // FAN, 1) * FAN, 1, 0
    waiting[0] = len(nodes) - 1
    while depth:
        depth -= 1
        node, hits = np.uintp(waiting[depth]), 0
        for lane in range(nodes.shape[2]):  # LLVM would unroll a loop of FAN, where it vectorises this one
            meets = (nodes[node, 0, lane] <= high_x) & (nodes[node, 3, lane] >= low_x)
            meets &= (nodes[node, 1, lane] <= high_y) & (nodes[node, 4, lane] >= low_y)
            meets &= (nodes[node, 2, lane] <= label) & (nodes[node, 5, lane] >= label)
            hits |= int(meets) << lane
        while hits:
            entry = np.int64(node) * FAN + trailing_zeros(hits)
            hits &= hits - 1
            if entry < first_inner:
                found[count] = order[entry]
                count += 1
            else:
                waiting[depth] = entry - first_inner
                depth += 1
    return count
