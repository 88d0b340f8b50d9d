"""Open3D-ML's search layers, for PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from voxloom.compat.open3d.ml._search import SearchResult
from voxloom.compat.open3d.ml.torch.classes import RaggedTensor
from voxloom.compat.open3d.ml.torch.ops import fixed_radius_search, knn_search, radius_search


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
