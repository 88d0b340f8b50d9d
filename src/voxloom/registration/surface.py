"""A cloud at one resolution, with what the costs read from it."""

from functools import cached_property

import numpy as np

from voxloom.frameworks import framework_of
from voxloom.neighbors import PointIndex
from voxloom.neighbors.normals import fit_normals
from voxloom.neighbors.tree import Tree, build_tree
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.voxel import voxel_pool

# match_points(source_leaves, target_leaves, target_boxes, *, rows, pose, limit) -> int32 (rows,)
# The row of the target nearest to each moved source point, or -1 if its squared distance exceeds `limit`.
_match_points = Kernel("match_points", "voxloom.registration.{}.matching")

# fit_shading(points (N, 3), normals, intensities (N,), neighbors (N, k), *, ridge) -> (N, 4)
# The least-squares gradient of intensity in each point's tangent plane, 0 under four neighbours, then the intensity.
_fit_shading = Kernel("fit_shading", "voxloom.registration.{}.shading")

NEIGHBORS = 16


class Surface:
    """Buffers of one floating-point type on one device. Whatever is not given is worked out on first use."""

    def __init__(
        self, points: Buffer, intensities: Buffer = None, normals: Buffer = None, gradients: Buffer = None
    ) -> None:
        self.points, self.intensities = points, intensities
        if normals is not None:
            self.normals = normals
        if gradients is not None:
            self.shading = framework_of(points).concat([gradients, intensities[:, None]], 1)

    def __len__(self) -> int:
        return self.points.shape[0]

    @cached_property
    def tree(self) -> Tree:
        leaves, boxes, clouds = build_tree(self.points, None)
        return leaves, boxes, clouds

    @cached_property
    def normals(self) -> Buffer:
        return fit_normals(self.points, None, *self.tree, k=NEIGHBORS, limit=np.inf)[0]

    @cached_property
    def shading(self) -> Buffer:
        """(N, 4): the gradient of intensity, then the intensity."""
        return self.fit_shading(NEIGHBORS, np.inf, ridge=1e-3)

    def fit_shading(self, k: int, max_distance: float, ridge: float) -> Buffer:
        neighbors = PointIndex(self.points).knn(self.points, k, max_distance=max_distance).indices
        return _fit_shading(self.points, self.normals, self.intensities, neighbors, ridge=ridge)[0]

    def pooled(self, size: float, origin: np.ndarray) -> "Surface":
        """The mean of each voxel."""
        if isinstance(self.points, np.ndarray):
            from voxloom.registration.cpu.thinning import thin

            if means := thin(self.points, self.intensities, size, origin):
                return Surface(means[0], None if self.intensities is None else means[1])
        features = None if self.intensities is None else self.intensities[:, None]
        pooled = voxel_pool(self.points, features, size, origin=origin)
        return Surface(pooled.points, None if features is None else pooled.features[:, 0])

    def match(self, source: "Surface", pose: np.ndarray, limit: float) -> Buffer:
        """Each source point's nearest row here, or -1 past the squared distance `limit`."""
        limit = min(limit, float(namespace(self.points).finfo(self.points.dtype).max))
        moves = tuple(pose[:3].ravel().tolist())
        return _match_points(source.tree[0], *self.tree[:2], rows=len(source), pose=moves, limit=limit)[0]
