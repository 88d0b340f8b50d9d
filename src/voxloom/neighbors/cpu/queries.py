"""Gets a search's queries ready: finds each one's cloud, and visits near ones one after another."""

from typing import NamedTuple

import numpy as np

from voxloom.keys.cpu import sort_keys
from voxloom.neighbors.cpu.tree import NO_LABELS, build_tree, cloud_span
from voxloom.neighbors.tree import LEAF, SLOT_VALUES, Tree
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel

NO_ORDER = np.empty(0, np.int32)
SORT_FROM = 2**16
"""A tree of fewer points stays in the cache, in whatever order the queries come."""

_SAMPLES = 512
_SPAN_BITS = 12  # clouds that start within so many slots of each other share the cache


class Search(NamedTuple):
    """The arguments that every search kernel takes after its range. An empty `labels` or `order` means none."""

    leaves: np.ndarray
    boxes: np.ndarray
    clouds: np.ndarray
    queries: np.ndarray
    labels: np.ndarray
    order: np.ndarray


def item_labels(array: np.ndarray) -> np.ndarray:
    """The item of each row of a (B, N, 3) array."""
    return np.arange(array.shape[0]).repeat(array.shape[1])


def prepare(
    queries: np.ndarray, points: np.ndarray, labels: np.ndarray | None, batch: np.ndarray | None, tree: Tree
) -> Search:
    if points.ndim == 3:
        labels, batch = item_labels(queries), item_labels(points)
        queries, points = queries.reshape(-1, 3), points.reshape(-1, 3)
    leaves, boxes, clouds = build_tree(points, batch) if tree[0] is None else tree
    clouds = clouds.astype(np.int64, copy=False)
    labels = NO_LABELS if labels is None else labels.astype(np.int64, copy=False)
    search = Search(leaves, boxes, clouds, queries, labels, NO_ORDER)
    if len(points) < SORT_FROM or len(queries) < SORT_FROM // 8 or _in_order(search):
        return search
    return search._replace(order=_morton_order(queries, labels, clouds))


def _sample(array: np.ndarray, shift: int = 0) -> np.ndarray:
    return array[np.linspace(0, len(array) - 2, _SAMPLES).astype(np.intp) + shift]


def _in_order(search: Search) -> bool:
    """Whether the step from one query to the next is mostly well within the size of a leaf."""
    if len(search.labels) and np.mean(_sample(search.labels) != _sample(search.labels, 1)) > 0.1:
        return False
    leaves = _sample(search.leaves.reshape(-1, SLOT_VALUES, LEAF))[:, :3]
    with np.errstate(all="ignore"):
        steps, sizes = abs(_sample(search.queries) - _sample(search.queries, 1)).max(1), np.ptp(leaves, 2).max(1)
        return bool(np.sort(steps)[_SAMPLES // 2] <= np.sort(sizes)[_SAMPLES // 2] / 3)


def _morton_order(queries: np.ndarray, labels: np.ndarray, clouds: np.ndarray) -> np.ndarray:
    """An order along a Morton curve, on a grid that a few stray queries do not stretch."""
    sample = np.nan_to_num(_sample(queries)).astype(np.float64) / 4  # so that no difference overflows
    low, high = np.sort(sample, 0)[[2, -3]]
    keys = np.empty(len(queries), np.int64)
    parallel(_morton_keys, len(queries), queries, labels, clouds, low, (high - low).max(), keys, grain=8192)
    return sort_keys(keys, 30 + (len(clouds) >> _SPAN_BITS).bit_length())[1]


@cpu_kernel
def _morton_keys(
    start: int,
    stop: int,
    queries: np.ndarray,
    labels: np.ndarray,
    clouds: np.ndarray,
    low: np.ndarray,
    extent: float,
    keys: np.ndarray,
) -> None:
    scale = 1023 / extent
    for q in range(start, stop):
        key = cloud_span(clouds, len(clouds), labels[q])[0] >> _SPAN_BITS << 30 if len(labels) else 0
        for axis in range(3):
            place = (queries[q, axis] / 4 - low[axis]) * scale
            bits = int(min(place, 1023.0)) if place > 0 else 0
            bits = (bits | bits << 16) & 0x30000FF
            bits = (bits | bits << 8) & 0x300F00F
            bits = (bits | bits << 4) & 0x30C30C3
            key |= ((bits | bits << 2) & 0x9249249) << axis
        keys[q] = key


@cpu_inline
def read_query(
    leaves: np.ndarray, clouds: np.ndarray, queries: np.ndarray, labels: np.ndarray, q: int, span: tuple[int, int]
) -> tuple[tuple[float, float, float], tuple[int, int]]:
    """A query's position and span of slots, given the span of the query before it, or an empty one."""
    if not len(labels):
        span = np.int64(0), len(leaves) // SLOT_VALUES  # type: ignore[assignment]
    elif span[0] == span[1] or clouds[span[0]] != labels[q]:
        span = cloud_span(clouds, len(clouds), labels[q])
    return (queries[np.uintp(q), 0], queries[np.uintp(q), 1], queries[np.uintp(q), 2]), span
