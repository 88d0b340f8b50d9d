"""Brute-force references, and clouds that are hard on a tree."""

import numpy as np
import torch

KINDS = ["uniform", "clustered", "lattice", "copies", "line", "plane", "holes"]


def on_x(values, dtype=np.float32):
    points = np.zeros((len(values), 3), dtype)
    points[:, 0] = values
    return points


def cloud(kind, count, rng, dtype=np.float32):
    points = rng.uniform(-1, 1, (count, 3))
    if kind == "clustered":
        points = rng.integers(0, 3, (count, 1)) * 50.0 + points * 10.0 ** rng.integers(-4, 1, (count, 1))
    elif kind == "lattice":
        points = np.round(points * 2) / 2
    elif kind == "copies":
        points = np.where(rng.random((count, 1)) < 0.9, 0.25, points)
    elif kind == "line":
        points = points[:, :1] * [1.0, 2.0, -1.0]
    elif kind == "plane":
        points[:, 2] = 0
    elif kind == "holes":
        points = np.where(rng.random((count, 3)) < 0.1, rng.choice([np.nan, np.inf, -np.inf], (count, 3)), points)
    return points.astype(dtype)


def put(device, *arrays):
    return [None if array is None else torch.as_tensor(np.asarray(array), device=device) for array in arrays]


def get(tensor):
    return tensor.detach().cpu().numpy()


def squared_distances(queries, points, query_batch=None, batch=None):
    """(Q, N), with inf for the pairs that may not match."""
    with np.errstate(all="ignore"):
        x, y, z = np.moveaxis((queries[..., :, None, :] - points[..., None, :, :]) ** 2, -1, 0)
        squared = x + y + z
    allowed = np.isfinite(squared) if batch is None else np.isfinite(squared) & (query_batch[:, None] == batch)
    return np.where(allowed, squared, np.inf)


def knn(queries, points, k, query_batch=None, batch=None, max_distance=np.inf):
    squared = squared_distances(queries, points, query_batch, batch)
    squared = np.pad(squared, ((0, 0), (0, k)), constant_values=np.inf)
    indices = np.argsort(squared, 1, kind="stable")[:, :k]
    distances = np.sqrt(np.take_along_axis(squared, indices, 1))
    found = np.isfinite(distances) & (distances <= max_distance)
    return np.where(found, indices, -1), np.where(found, distances, np.inf)


def radius(queries, points, length, query_batch=None, batch=None, max_neighbors=None):
    indices, distances = knn(queries, points, max_neighbors or len(points), query_batch, batch, length)
    found = indices >= 0
    return indices[found], distances[found], np.concatenate([[0], found.sum(1).cumsum()])


def farthest(points, count, start=None, eligible=True):
    reach = np.where(np.isfinite(points).all(1) & eligible, np.inf, -1)
    chosen = []
    for turn in range(count):
        row = start if turn == 0 and start is not None else int(reach.argmax())
        chosen.append(row)
        reach = np.minimum(reach, squared_distances(points[row : row + 1], points)[0])
        reach[row] = -1
    return chosen


def sample_in_rounds(monkeypatch):
    """Have the CUDA kernels treat even a small cloud as a large one."""
    for name, value in {"WARPS": {}, "GROUPS": 2, "TOP": 2, "GROUP_BLOCKS": (4, 4)}.items():
        monkeypatch.setattr(f"voxloom.neighbors.cuda.sampling.{name}", value)
