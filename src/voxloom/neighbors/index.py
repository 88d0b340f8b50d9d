"""An index of points, for nearest-neighbour and radius search."""

import math
from dataclasses import dataclass
from typing import Any

from voxloom.frameworks import Array, Framework, array_tree, common_framework, framework_of
from voxloom.frameworks.base import compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_both_batched, check_matrix
from voxloom.neighbors.arguments import as_length
from voxloom.neighbors.distances import differentiable
from voxloom.neighbors.search import find_nearest, find_within
from voxloom.neighbors.tree import NO_TREE, plan_tree

_TINY = 256


@array_tree()
@dataclass(frozen=True, eq=False)
class Neighbors:
    """The k nearest points of each query, nearest first.

    Attributes:
        indices: (Q, k) int64 rows of the indexed points; -1 where there are fewer than k.
        distances: (Q, k) Euclidean distances; inf where there are fewer than k.
    """

    indices: Array
    distances: Array


@array_tree()
@dataclass(frozen=True, eq=False)
class NeighborLists:
    """A list of points for each query, nearest first. Query q owns the entries `splits[q]:splits[q + 1]`.

    Attributes:
        indices: (E,) int64 rows of the indexed points.
        distances: (E,) Euclidean distances.
        splits: (Q + 1,) int64.
    """

    indices: Array
    distances: Array
    splits: Array


def _worth_a_tree(framework: Framework, points: Array) -> bool:
    """Other devices search without voxloom's tree, and the CPU builds a tiny one sooner than it is handed over."""
    if framework.uses_triton(points):
        return True
    return points.shape[0] > _TINY and getattr(framework.device(points), "type", "cpu") == "cpu"


@array_tree("_dtype", "_may_move")
class PointIndex:
    """Finds the exact neighbours of queries among a set of points.

    Build it once and query it often, from any thread. It keeps its own copy of the points, and can be pickled.
    Ties go to the lowest row. A point or query with a NaN or infinite coordinate has no neighbours and is nobody's.
    Gradients reach the points and the queries through the distances, and are 0 where a distance is 0.

    Args:
        points: (N, 3) float. Distances have this type, and are computed in it; half types, in float32.
        batch: (N,) integer labels, in any order. A query then finds only points with its own label.

    >>> import numpy as np, voxloom as vl
    >>> index = vl.PointIndex(np.array([[0.0, 0, 0], [3, 0, 0]]))
    >>> found = index.knn(np.array([[1.0, 0, 0]]), 3)
    >>> found.indices.tolist(), found.distances.tolist()
    ([[0, 1, -1]], [[1.0, 2.0, inf]])
    """

    def __init__(self, points: Array, *, batch: Array = None) -> None:
        framework = common_framework("PointIndex", points=points, batch=batch)
        check_matrix("PointIndex", framework, "points", points, 3, batch=batch)
        self._dtype = framework.dtype(points)
        self._may_move = framework.name in ("JAX", "TensorFlow")  # they carry trees of arrays between devices
        points = framework.widened(points)
        # A sum is a copy that gradients pass through, and that outlives a JAX array that is donated.
        self._points = points + 0 if self._may_move or framework.tracks(points) else framework.copy(points)
        self._batch = None if batch is None else framework.copy(batch)
        self._tree = (
            plan_tree(self._points, self._batch) if self._may_move or _worth_a_tree(framework, points) else NO_TREE
        )

    def knn(self, queries: Array, k: int, *, batch: Array = None, max_distance: float = math.inf) -> Neighbors:
        """Find the k nearest points of each query.

        Args:
            queries: (Q, 3) float, converted to the type that distances are computed in.
            k: At least 1. It may exceed the number of points.
            batch: (Q,) labels, if and only if the index has them.
            max_distance: Points beyond it are left out; one at exactly this distance is kept.
        """
        caller = "PointIndex.knn"
        queries = self._checked(caller, queries, batch)
        k = as_integer(caller, "k", k, 1, MAX_ROWS)
        max_distance = as_length(caller, "max_distance", max_distance)
        arrays = queries, self._points, batch, self._batch, *self._tree
        distances, indices = find_nearest(*arrays, k=k, max_distance=max_distance, root=True, may_move=self._may_move)
        return Neighbors(indices, self._finished(distances, indices, None, queries))

    def radius(
        self, queries: Array, radius: float, *, batch: Array = None, max_neighbors: int | None = None
    ) -> NeighborLists:
        """Find the points within a radius of each query.

        Args:
            queries: (Q, 3) float, converted to the type that distances are computed in.
            radius: A point at exactly this distance is kept.
            batch: (Q,) labels, if and only if the index has them.
            max_neighbors: Keep only so many of the nearest.

        >>> import numpy as np, voxloom as vl
        >>> points = np.array([[2.0, 0, 0], [1, 0, 0], [-1, 0, 0], [0.5, 0, 0]])
        >>> found = vl.PointIndex(points).radius(np.zeros((1, 3)), 1)
        >>> found.indices.tolist(), found.splits.tolist()
        ([3, 1, 2], [0, 3])
        """
        caller = "PointIndex.radius"
        queries = self._checked(caller, queries, batch)
        cap = MAX_ROWS if max_neighbors is None else as_integer(caller, "max_neighbors", max_neighbors, 1, 2**63)
        radius = as_length(caller, "radius", radius)
        arrays = queries, self._points, batch, self._batch, *self._tree
        distances, indices, splits = find_within(
            *arrays, radius=radius, max_neighbors=min(cap, MAX_ROWS), may_move=self._may_move
        )
        return NeighborLists(indices, self._finished(distances, indices, splits, queries), splits)

    def _checked(self, caller: str, queries: Array, batch: Array) -> Array:
        framework = common_framework(caller, points=self._points, queries=queries, batch=batch)
        check_matrix(caller, framework, "queries", queries, 3, batch=batch)
        check_both_batched(caller, self._batch, "queries", batch)
        return framework.astype(queries, compute_dtype(self._dtype))

    def _finished(self, distances: Array, indices: Array, splits: Array, queries: Array) -> Array:
        framework = framework_of(distances)
        if framework.tracks(self._points, queries):
            distances = differentiable(distances, indices, splits, self._points, queries)
        return framework.astype(distances, self._dtype)

    def __repr__(self) -> str:
        return f"PointIndex({self._points.shape[0]} {self._dtype} points{', batched' * (self._batch is not None)})"

    def __getstate__(self) -> dict[str, Any]:
        # The tree's layout belongs to one version and one device, so it is built afresh on loading.
        framework = framework_of(self._points)
        return {"points": framework.astype(framework.stop_gradient(self._points), self._dtype), "batch": self._batch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PointIndex.__init__(self, **state)
