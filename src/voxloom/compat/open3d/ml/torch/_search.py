"""Open3D-ML's searches and three-point interpolation for PyTorch, and their layers."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from voxloom.compat.open3d.ml import _search
from voxloom.compat.open3d.ml._search import SearchResult
from voxloom.compat.open3d.ml.torch.classes import RaggedTensor

# Open3D's operators also take the numbers that PyTorch's C++ side gives these types.
_INDEX_TYPES = {torch.int32: "int32", torch.int64: "int64", 3: "int32", 4: "int64"}


def _for_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Accept PyTorch's index types, and row splits and a radius on the CPU beside points on another device."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args), **kwargs)
        if "index_dtype" in given:
            given["index_dtype"] = _INDEX_TYPES.get(given["index_dtype"], given["index_dtype"])
        for name in ("points_row_splits", "queries_row_splits", "radius"):
            if isinstance(given.get(name), Tensor) and isinstance(given.get("points"), Tensor):
                given[name] = given[name].to(given["points"].device)
        return function(*map(given.pop, names[: len(args)]), *args[len(names) :], **given)

    return translated


knn_search = _for_torch(_search.knn_search)
fixed_radius_search = _for_torch(_search.fixed_radius_search)
radius_search = _for_torch(_search.radius_search)
build_spatial_hash_table = _for_torch(_search.build_spatial_hash_table)
three_nn = _search.three_nn


def three_interpolate(points: Tensor, idx: Tensor, weights: Tensor) -> Tensor:
    """Sum the features `points` (B, C, M) at `idx` (B, N, 3), times `weights` (B, N, 3), into (B, C, N)."""
    return _search.three_interpolate(points, idx, weights).contiguous()


def three_interpolate_grad(points: Tensor, idx: Tensor, weights: Tensor, N: int) -> Tensor:
    """Carry `points`, the gradient of the result of `three_interpolate`, back to its (B, C, N) features."""
    return _search.three_interpolate_grad(points, idx, weights, N).contiguous()


class _SearchLayer(nn.Module):
    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.metric, self.ignore_query_point, self.return_distances = metric, ignore_query_point, return_distances
        self.index_dtype = index_dtype

    def _search(
        self, search: Callable[..., SearchResult], clouds: tuple[Any, Any], extent: Any, *splits: Any, **options: Any
    ) -> SearchResult:
        values = [cloud.values if isinstance(cloud, RaggedTensor) else cloud for cloud in clouds]
        splits = tuple(cloud.row_splits if isinstance(cloud, RaggedTensor) else s for cloud, s in zip(clouds, splits))
        options.update(ignore_query_point=self.ignore_query_point, return_distances=self.return_distances)
        return search(*values, extent, *splits, index_dtype=self.index_dtype, metric=self.metric, **options)


class KNNSearch(_SearchLayer):
    """`knn_search` as a layer."""

    def forward(
        self,
        points: Tensor | RaggedTensor,
        queries: Tensor | RaggedTensor,
        k: int,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
    ) -> SearchResult:
        return self._search(knn_search, (points, queries), k, points_row_splits, queries_row_splits)


class FixedRadiusSearch(_SearchLayer):
    """`fixed_radius_search` as a layer. The hash table and its sizes are accepted, and not needed."""

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        max_hash_table_size: int = 2**25,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__(metric, ignore_query_point, return_distances, index_dtype)
        self.max_hash_table_size = max_hash_table_size

    def forward(
        self,
        points: Tensor | RaggedTensor,
        queries: Tensor | RaggedTensor,
        radius: float,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
        hash_table_size_factor: float = 1 / 64,
        hash_table: Any = None,
    ) -> SearchResult:
        return self._search(fixed_radius_search, (points, queries), radius, points_row_splits, queries_row_splits)


class RadiusSearch(_SearchLayer):
    """`radius_search` as a layer."""

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        normalize_distances: bool = False,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__(metric, ignore_query_point, return_distances, index_dtype)
        self.normalize_distances = normalize_distances

    def forward(
        self,
        points: Tensor | RaggedTensor,
        queries: Tensor | RaggedTensor,
        radii: Tensor,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
    ) -> SearchResult:
        splits = points_row_splits, queries_row_splits
        return self._search(
            radius_search, (points, queries), radii, *splits, normalize_distances=self.normalize_distances
        )
