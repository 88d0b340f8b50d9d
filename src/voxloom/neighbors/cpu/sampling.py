"""Farthest points. Each node knows its farthest point, so a new sample updates only the nodes that it comes nearer to.

A point's *gap* is its squared distance to the nearest sample, or -1 if it cannot be chosen.
"""

import numpy as np

from voxloom.neighbors.cpu.lanes import (
    FAN,
    LEAF_VALUES,
    farthest_box,
    farthest_point,
    lower_gaps,
    measure_boxes,
    measure_leaf,
    row_in,
    stack,
)
from voxloom.neighbors.cpu.queries import item_labels
from voxloom.neighbors.cpu.tree import NO_LABELS, build_tree, cloud_span
from voxloom.neighbors.cpu.walk import top_height
from voxloom.neighbors.tree import BOX_VALUES, L2, LEAF, NO_ROW, SLOT_VALUES
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def farthest(
    points: np.ndarray,
    batch: np.ndarray | None,
    starts: np.ndarray | None,
    *,
    clouds: int,
    count: int,
    ceiling: float,
    repeat: bool,
) -> tuple[np.ndarray]:
    flat, chosen = points.reshape(-1, 3), np.full((clouds, count), -1)
    tree = build_tree(flat, item_labels(points) if points.ndim == 3 else batch)
    starts = NO_LABELS if starts is None else starts.astype(np.int64, copy=False)
    parallel(_sample, clouds, flat, *tree, starts, ceiling, repeat, chosen, grain=1 + 4096 * clouds // (len(flat) + 1))
    if points.ndim == 3:
        chosen = np.maximum(chosen - np.arange(clouds)[:, None] * points.shape[1], -1)
    return (chosen,)


@cpu_kernel
def _sample(
    start: int,
    stop: int,
    points: np.ndarray,
    leaves: np.ndarray,
    boxes: np.ndarray,
    clouds: np.ndarray,
    starts: np.ndarray,
    ceiling: float,
    repeat: bool,
    chosen: np.ndarray,
) -> None:
    # Slots continue the heap of nodes: the entries of leaf node n are 16 n to 16 n + 15, less `shift`.
    width, trail = len(boxes) // BOX_VALUES, stack(leaves)
    top, entries, shift = top_height(width), 2 * width + len(leaves) // SLOT_VALUES, (LEAF - 2) * width
    gaps, rows = np.empty(entries, leaves.dtype), np.empty(entries, np.int32)
    queue, heights = np.empty(2 * width, np.int32), np.empty(2 * width, np.int8)
    for cloud in range(start, stop):
        span = cloud_span(clouds, len(clouds), cloud) if len(clouds) else (np.int64(0), len(points))
        first, last, row = width + (span[0] >> 4), width + ((span[1] - 1) >> 4), NO_ROW
        for height in range(top + 1):
            for node in range(first >> 3 * height & -FAN, (last >> 3 * height | FAN - 1) + 1):
                gaps[node] = np.inf if first >> 3 * height <= node <= last >> 3 * height else -1
                rows[node] = NO_ROW
        for slot in range(span[0] & -LEAF, (span[1] + LEAF - 1) & -LEAF):
            x, own = leaves[(slot >> 4) * LEAF_VALUES + (slot & 15)], row_in(leaves, slot >> 4, slot & 15)
            eligible = x == x and span[0] <= slot < span[1]
            gaps[2 * width + slot], rows[2 * width + slot] = ceiling if eligible else -1, own
            row = min(row, own) if eligible else row
        row = starts[cloud] if len(starts) else row
        for turn in range(chosen.shape[1]):
            if row == NO_ROW:
                break
            chosen[cloud, turn], sample = row, row
            query = points[row, 0], points[row, 1], points[row, 2]
            queue[0], heights[0], done, queued = width >> 3 * top + 3, top, 0, 1
            while done < queued and heights[done] >= 0:
                group, height = np.int64(queue[done]), heights[done]
                measure_boxes(boxes, group, query, L2, (first >> 3 * height, last >> 3 * height), trail, 0)
                for lane in range(FAN):
                    at = np.uintp(group * FAN + lane)
                    queue[np.uintp(queued)], heights[np.uintp(queued)] = at, height - 1
                    queued += (trail[lane] < gaps[at]) | (rows[at] == sample) | (gaps[at] == np.inf)
                done += 1
            for i in range(queued - 1, -1, -1):
                node = np.int64(queue[i])  # type: ignore[assignment]
                if i < done:
                    most, row = farthest_box(gaps, rows, node * FAN)
                else:
                    measure_leaf(leaves, node - width, query, L2, 0.0, trail)
                    lower_gaps(gaps, rows, node * LEAF - shift, trail, -1 if repeat else sample)
                    most, row = farthest_point(gaps, rows, node * LEAF - shift)
                row = row if most >= 0 else NO_ROW
                if i:
                    gaps[np.uintp(node)], rows[np.uintp(node)] = most, row


def farthest_in_matrix(distances: np.ndarray, order: np.ndarray, *, count: int, ceiling: float) -> tuple[np.ndarray]:
    chosen = np.empty((len(distances), count), np.int64)
    parallel(
        _sample_matrix, len(distances), distances, order, ceiling, chosen, grain=1 + 50_000 // (len(order) * count)
    )
    return (chosen,)


@cpu_kernel
def _sample_matrix(
    start: int, stop: int, distances: np.ndarray, order: np.ndarray, ceiling: float, chosen: np.ndarray
) -> None:
    gaps = np.empty(len(order), distances.dtype)
    for cloud in range(start, stop):
        for place in range(len(order)):
            gaps[place] = ceiling
        sample = 0
        for turn in range(chosen.shape[1]):
            chosen[cloud, turn], row, most = sample, order[sample], -np.inf
            for place in range(len(order)):
                distance = distances[cloud, row, np.uintp(order[place])]
                gaps[place] = distance if distance < gaps[place] else gaps[place]
                if gaps[place] > most:
                    most, sample = gaps[place], place
