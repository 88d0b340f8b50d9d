"""The cases. Each calls the public API on inputs that it is handed, and returns the results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import voxloom as vl
from voxloom.boxes import box_pool
from voxloom.conformance.inputs import Inputs, torch
from voxloom.primitives.batch_norm import batch_norm

Case = Callable[[Inputs], Sequence[Any]]


def _voxel_pool(
    inputs: Inputs, reduce: str, position: str, count: int = 300, size: Any = (0.5, 1, 0.25)
) -> Sequence[Any]:
    points, batch = inputs.points(count, tracked=reduce == "sum"), inputs.integers([3, 0], count)
    pooled = vl.voxel_pool(
        points, inputs.features(count, 5), size, batch=batch, reduce=reduce, position=position, origin=-0.75
    )
    return list(vars(pooled).values())


def _voxel_labels(inputs: Inputs) -> Sequence[Any]:
    points, labels = inputs.points(300), inputs.integers([-2, 0, 2**40], 300, 2)
    return [vl.voxel_pool(points, labels, 1, reduce=reduce).features for reduce in ("sum", "min", "majority")]


def _voxel_borders(inputs: Inputs) -> Sequence[Any]:
    return [vl.voxel_pool(inputs.positions(np.arange(-150, 150).reshape(-1, 3) / 10), None, 0.1).coords]


def _voxel_overflow(inputs: Inputs) -> Sequence[Any]:
    return [vl.voxel_pool(inputs.positions([[0, 0, 0], [3e9, 0, 0]]), None, 1).coords]


def _voxelize(inputs: Inputs) -> Sequence[Any]:
    caps: dict[str, Any] = {"max_points": 3, "max_voxels": 12, "bounds": [(-1, -1, -1), (1, 0.5, 1)]}
    voxels = vl.voxelize(inputs.points(300), inputs.features(300, 4), 0.5, batch=inputs.integers(2, 300), **caps)
    return list(vars(voxels).values())


def _sparse(inputs: Inputs, count: int, channels: int, axes: int = 3) -> Any:
    cells = np.unravel_index(inputs.random.permutation(2 * 7**axes)[:count], (2, *[7] * axes))
    coords, batch = inputs.tensor(np.stack(cells[1:], 1) - 3, torch.int32), inputs.tensor(cells[0], torch.int32)
    return vl.SparseTensor(inputs.features(count, channels), coords, batch=batch)


def _fields(x: Any) -> Sequence[Any]:
    return x.features, x.coords, x.batch


def _subm_conv(
    inputs: Inputs, count: int = 200, channels: int = 18, groups: int = 1, dilation: int = 1
) -> Sequence[Any]:
    weight, bias = inputs.features(3, 1, 3, channels // groups, 6), inputs.features(6)
    return _fields(vl.subm_conv(_sparse(inputs, count, channels), weight, bias, groups=groups, dilation=dilation))


def _down_and_up(inputs: Inputs) -> Sequence[Any]:
    x = _sparse(inputs, 200, 3)
    down = vl.sparse_conv(x, inputs.features(3, 3, 3, 3, 4), stride=2, padding=1)
    up = vl.sparse_conv_transpose(down, inputs.features(3, 3, 3, 4, 2), stride=2, padding=1, onto=x)
    return *_fields(down), up.features


def _transposed(inputs: Inputs) -> Sequence[Any]:
    x, weight = _sparse(inputs, 40, 2, axes=2), inputs.features(2, 3, 2, 5)
    onto = vl.sparse_conv(x, weight, onto=_sparse(inputs, 30, 1, axes=2))
    return *_fields(vl.sparse_conv_transpose(x, weight, stride=2)), onto.features


def _sparse_pool(inputs: Inputs, reduce: str) -> Sequence[Any]:
    x = _sparse(inputs, 200, 9)
    return *_fields(vl.sparse_pool(x, 3, stride=2, padding=1, reduce=reduce)), vl.global_pool(x, reduce=reduce)


def _devoxelize(inputs: Inputs) -> Sequence[Any]:
    x, batch = _sparse(inputs, 200, 5), inputs.integers([0, 1], 300)
    return vl.devoxelize(x, inputs.points(300), 0.25, batch=batch), x.sites.find(x.coords + 1, batch=x.batch)


def _dense(inputs: Inputs) -> Sequence[Any]:
    x = _sparse(inputs, 200, 5)
    return [vl.SparseTensor(x.features, x.coords + 3, batch=x.batch, shape=(7, 8, 9)).dense()]


def _batch_norm(inputs: Inputs) -> Sequence[Any]:
    x, weight, bias, residual = (inputs.features(*shape) for shape in ((300, 5), (5,), (5,), (300, 5)))
    batch = inputs.integers([-1, 0, 0], 300).int()
    return batch_norm(x, weight, bias, eps=1e-3, batch=batch, residual=residual, relu=True)


def _duplicate_sites(inputs: Inputs) -> Sequence[Any]:
    x = vl.SparseTensor(inputs.features(2, 1), inputs.tensor([[4], [4]], torch.int32))
    return _fields(vl.subm_conv(x, inputs.features(3, 1, 1)))


def _csr_conv(inputs: Inputs) -> Sequence[Any]:
    lists = inputs.integers(20, 60), inputs.integers(4, 60), inputs.tensor([0, 9, 9, 10, 60], torch.int64)
    return [vl.csr_conv(inputs.features(20, 3), inputs.features(4, 3, 5), *lists, normalize=True)]


def _knn(inputs: Inputs, k: int, count: int = 300, queries: int = 70, max_distance: float = np.inf) -> Sequence[Any]:
    found = vl.PointIndex(inputs.points(count)).knn(inputs.points(queries), k, max_distance=max_distance)
    return found.indices, found.distances


def _knn_in_batches(inputs: Inputs) -> Sequence[Any]:
    index = vl.PointIndex(inputs.points(300), batch=inputs.integers([4, 0], 300))
    found = index.knn(inputs.points(70), 3, batch=inputs.integers([0, 2, 4], 70))
    return found.indices, found.distances


def _distance_gradients(inputs: Inputs) -> Sequence[Any]:
    return [vl.PointIndex(inputs.points(100, tracked=True)).knn(inputs.points(40, tracked=True), 4).distances]


def _radius(inputs: Inputs, max_neighbors: int | None) -> Sequence[Any]:
    found = vl.PointIndex(inputs.points(300)).radius(inputs.points(70), 0.5, max_neighbors=max_neighbors)
    return found.indices, found.distances, found.splits


def _interpolate(inputs: Inputs) -> Sequence[Any]:
    return [vl.interpolate(inputs.points(200), inputs.features(200, 7), inputs.points(90))]


def _farthest(inputs: Inputs) -> Sequence[Any]:
    points = inputs.points(300)
    return vl.farthest_points(points, 40), vl.farthest_points(points, 10, batch=inputs.integers(3, 300))


def _hills(inputs: Inputs, count: int) -> np.ndarray:
    x, y = inputs.random.uniform(-2, 2, (2, count))
    return np.stack([x, y, 0.4 * np.sin(2 * x) * np.cos(1.5 * y)], 1)


def _normals(inputs: Inputs) -> Sequence[Any]:
    return [vl.estimate_normals(inputs.positions(_hills(inputs, 400)), k=12, viewpoint=(0, 0, 50))]


def _register(inputs: Inputs, method: str) -> Sequence[Any]:
    hills = _hills(inputs, 1500)
    colors = inputs.positions(0.5 + 0.4 * np.sin(3 * hills))
    source, target = (
        vl.PointCloud(inputs.positions(hills + shift), colors=colors) for shift in ((0.03, -0.02, 0.01), 0)
    )
    result = vl.register(source, target, method=method, voxel_size=None, max_distance=0.3, robust=None)
    return result.T_target_source, np.array([result.fitness, result.status == "converged"])


def _boxes(inputs: Inputs) -> Sequence[Any]:
    centres, sizes = inputs.random.integers(-8, 9, (50, 3)) / 8, inputs.random.integers(1, 9, (50, 3)) / 4
    boxes = inputs.positions(np.column_stack([centres, sizes, inputs.random.uniform(-3, 3, 50)]), tracked=True)
    points, scores = inputs.positions(inputs.random.uniform(-2, 2, (300, 3))), inputs.positions(sizes[:, 0])
    pooled = box_pool(points, inputs.features(300, 4), boxes, 2)
    return vl.box_iou(boxes[:20], boxes[20:]), vl.box_nms(boxes, scores, 0.3), vl.points_in_boxes(points, boxes), pooled


def _segments(inputs: Inputs) -> Sequence[Any]:
    features, index = inputs.features(300, 4), inputs.integers([-1, 0, 2, 5], 300)
    return vl.segment_reduce(features, index, 7, reduce="mean"), vl.segment_softmax(features, index, 7)


CASES: dict[str, Case] = {
    "voxel/mean": partial(_voxel_pool, reduce="mean", position="mean"),
    "voxel/sum": partial(_voxel_pool, reduce="sum", position="mean"),
    "voxel/max": partial(_voxel_pool, reduce="max", position="center"),
    "voxel/min": partial(_voxel_pool, reduce="min", position="nearest"),
    "voxel/nearest": partial(_voxel_pool, reduce="nearest", position="nearest"),
    "voxel/majority": partial(_voxel_pool, reduce="majority", position="center"),
    "voxel/crowded": partial(_voxel_pool, reduce="mean", position="mean", count=20_000, size=8),
    "voxel/empty": partial(_voxel_pool, reduce="max", position="mean", count=0),
    "voxel/integers": _voxel_labels,
    "voxel/borders": _voxel_borders,
    "voxel/refuses-overflow": _voxel_overflow,
    "voxel/capped": _voxelize,
    "sparse/submanifold": _subm_conv,
    "sparse/depthwise-dilated": partial(_subm_conv, channels=6, groups=6, dilation=2),
    "sparse/empty": partial(_subm_conv, count=0),
    "sparse/down-and-up": _down_and_up,
    "sparse/transposed": _transposed,
    "sparse/max": partial(_sparse_pool, reduce="max"),
    "sparse/mean": partial(_sparse_pool, reduce="mean"),
    "sparse/refuses-duplicates": _duplicate_sites,
    "sparse/csr": _csr_conv,
    "sparse/devoxelize": _devoxelize,
    "sparse/dense": _dense,
    "sparse/batch-norm": _batch_norm,
    "segments": _segments,
    "boxes": _boxes,
    "neighbors/knn-1": partial(_knn, k=1),
    "neighbors/knn-3": partial(_knn, k=3),
    "neighbors/knn-40": partial(_knn, k=40),
    "neighbors/knn-limited": partial(_knn, k=8, max_distance=0.25),
    "neighbors/knn-padded": partial(_knn, k=3, count=2),
    "neighbors/knn-no-points": partial(_knn, k=3, count=0),
    "neighbors/knn-no-queries": partial(_knn, k=3, queries=0),
    "neighbors/knn-batches": _knn_in_batches,
    "neighbors/knn-gradients": _distance_gradients,
    "neighbors/radius": partial(_radius, max_neighbors=None),
    "neighbors/radius-capped": partial(_radius, max_neighbors=5),
    "neighbors/interpolate": _interpolate,
    "neighbors/farthest": _farthest,
    "neighbors/normals": _normals,
    "registration/point-to-plane": partial(_register, method="point_to_plane"),
    "registration/gicp": partial(_register, method="gicp"),
    "registration/colored": partial(_register, method="colored"),
}
"""By name. One whose name says that it refuses must raise ValueError."""
