"""Gives the distances that a search found their derivatives."""

from voxloom.frameworks import Array, framework_of
from voxloom.neighbors.search import find_owners
from voxloom.primitives import gather


def differentiable(distances: Array, indices: Array, splits: Array, points: Array, queries: Array) -> Array:
    """The same values, now depending on the points and the queries. The derivative is 0 at distances 0 and inf."""
    framework = framework_of(distances)
    neighbors = gather(points, framework.astype(framework.reshape(indices, (-1,)), "int32"))
    if splits is None:
        offsets = framework.reshape(neighbors, (framework.rows(queries), indices.shape[1], 3)) - queries[:, None]
    else:
        offsets = neighbors - gather(queries, framework.astype(find_owners(splits, indices)[0], "int32"))
    smooth = (indices >= 0) & (distances > 0)
    offsets = framework.where(smooth[..., None], offsets, 1.0)
    lengths = framework.sum(offsets * offsets, -1) ** 0.5
    return distances + (lengths - framework.stop_gradient(lengths))
