"""Fits a plane to each point's neighbours. The points of a leaf walk the tree together, and no list is written."""

import numpy as np

from voxloom.neighbors.cpu import packets, planes
from voxloom.neighbors.cpu.lanes import FAN, stack, take_box
from voxloom.neighbors.cpu.nearest import fill_lists
from voxloom.neighbors.cpu.queries import NO_ORDER, Search
from voxloom.neighbors.cpu.tree import cloud_span
from voxloom.neighbors.cpu.walk import top_height
from voxloom.neighbors.cpu.within import count_within
from voxloom.neighbors.tree import BOX_VALUES, L2, LEAF, NO_ROW, SLOT_VALUES, Tree
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import stack_of

LONGEST_LIST = 255
"""A packet's lists take time as k squared, so beyond this each point's own search finds its k-th neighbour."""

_BLOCK_PAIRS = 2**20
_NO_VIEWPOINTS = np.full((1, 3), np.nan)
_lists_stack, _fresh_stack = stack_of((LONGEST_LIST + 1) * LEAF), stack_of((LEAF + 1) * LEAF)


def fit_normals(
    points: np.ndarray,
    viewpoints: np.ndarray | None,
    leaves: np.ndarray,
    boxes: np.ndarray,
    clouds: np.ndarray,
    *,
    k: int,
    limit: float,
) -> tuple[np.ndarray]:
    normals, slots, clouds = np.empty_like(points), len(leaves) // SLOT_VALUES, clouds.astype(np.int64, copy=False)
    limit = points.dtype.type(min(limit, float(np.finfo(points.dtype).max)))
    slot_limits, last_rows = np.full(slots, limit), np.full(slots, NO_ROW, np.int32)
    viewpoints = _NO_VIEWPOINTS if viewpoints is None else viewpoints.astype(np.float64, copy=False)
    if LONGEST_LIST < k < len(points):
        _stop_at_kth(points, (leaves, boxes, clouds), k, slot_limits, last_rows)
    arguments = leaves, boxes, clouds, slot_limits, last_rows, k if k <= LONGEST_LIST else 0, limit, viewpoints, normals

    def fit(start: int, stop: int) -> None:
        _fit(start, stop, *arguments, np.empty(slots, np.int64))

    parallel(fit, slots // LEAF, grain=1 + 1024 // k)
    return (normals,)


def _stop_at_kth(points: np.ndarray, tree: Tree, k: int, slot_limits: np.ndarray, last_rows: np.ndarray) -> None:
    """Lower the limit and last row of each slot that has more than k neighbours to those of its k-th."""
    rows = tree[0].view(f"i{points.itemsize}").reshape(-1, SLOT_VALUES, LEAF)[:, 3].ravel()[: len(points)]
    search, limits, block = (
        Search(*tree, points[rows], tree[2], NO_ORDER),
        slot_limits[:1].copy(),
        1 + _BLOCK_PAIRS // k,
    )
    crowded = np.flatnonzero(count_within(search, limits, k + 1, L2)[1:] > k)
    for first in range(0, len(crowded), block):
        slots = crowded[first : first + block]
        distances, indices = np.empty(len(slots) * k, points.dtype), np.empty(len(slots) * k, np.int64)
        some = search._replace(queries=search.queries[slots], labels=tree[2][slots] if len(tree[2]) else tree[2])
        fill_lists(some, distances, indices, k, limits)
        slot_limits[slots], last_rows[slots] = distances[k - 1 :: k], indices[k - 1 :: k]


@cpu_kernel
def _fit(
    start: int,
    stop: int,
    leaves: np.ndarray,
    boxes: np.ndarray,
    clouds: np.ndarray,
    slot_limits: np.ndarray,
    last_rows: np.ndarray,
    k: int,
    limit: float,
    viewpoints: np.ndarray,
    normals: np.ndarray,
    found: np.ndarray,
) -> None:
    # Each turn serves the slots that share a leaf and a cloud. With a k of 0, they take all within their limits.
    packet, trail, lists, fresh = stack(leaves), stack(leaves), _lists_stack(leaves), _fresh_stack(leaves)
    held, sums = planes.offsets_stack(leaves), planes.sums_stack(viewpoints)
    slot, width = start * LEAF, len(boxes) // BOX_VALUES
    top = top_height(width)
    while slot < min(stop * LEAF, len(normals)):
        span = cloud_span(clouds, len(clouds), clouds[slot]) if len(clouds) else (np.int64(0), len(normals))
        first, last = width + (span[0] >> 4), width + ((span[1] - 1) >> 4)
        packets.open_packet(packet, lists, k, leaves, slot >> 4, span, slot_limits, last_rows)
        group, height, descended, furthest, count = width >> 3 * top + 3, top, True, limit, 0
        while height <= top:
            if descended:
                nodes = first >> 3 * height, last >> 3 * height
                packets.measure_group(packet, boxes, group, nodes, trail, height * FAN)
            gap, lane = take_box(trail, height * FAN, boxes, group)
            node, descended = group * FAN + lane, False
            if not gap <= furthest:
                group, height = group >> 3, height + 1
            elif packets.lanes_near(packet, boxes, node):
                if height:
                    group, height, descended = node, height - 1, True
                else:
                    added = packets.add_candidates(packet, leaves, node - width, span, found, count, fresh)
                    furthest, count = packets.keep_nearest(packet, lists, k, fresh, added), count + added
        packets.break_ties(packet, lists, k, leaves, found, count)
        planes.sum_offsets(packet, leaves, found, count, held, sums)
        planes.solve_planes(sums)
        end = min(slot | LEAF - 1, max(span[1] - 1, slot)) + 1
        planes.write_normals(normals, leaves, slot, end, sums, viewpoints, 3 * (len(viewpoints) > 1))
        slot = end
