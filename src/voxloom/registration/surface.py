"""A cloud at one resolution, with what the costs read from it."""

import numpy as np

from voxloom.frameworks import framework_of
from voxloom.neighbors import PointIndex
from voxloom.neighbors.normals import fit_normals
from voxloom.neighbors.tree import Tree, build_tree
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.voxel import voxel_pool
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import sort_into_voxels

# fit_shading(points (N, 3), normals, intensities (N,), neighbors (N, k), *, ridge) -> (N, 4)
# The least-squares gradient of intensity in each point's tangent plane, 0 under four neighbours, then the intensity.
_fit_shading = Kernel("fit_shading", "voxloom.registration.{}.shading")

NEIGHBORS = 16


class Surface:
    """Buffers of one floating-point type on one device. Whatever is not given is worked out on first use."""

    # Not `cached_property`: on Python 3.11, its lock would keep two clouds from being prepared at once.
    def __init__(
        self,
        points: Buffer,
        intensities: Buffer = None,
        normals: Buffer = None,
        gradients: Buffer = None,
        *,
        neighbors: int = NEIGHBORS,
    ) -> None:
        self.points, self.intensities, self.known_normals = points, intensities, normals
        self.known_shading, self.neighbors = None, neighbors
        if gradients is not None:
            self.known_shading = framework_of(points).concat([gradients, intensities[:, None]], 1)
        self._tree: Tree | None = None

    def __len__(self) -> int:
        return self.points.shape[0]

    @property
    def tree(self) -> Tree:
        if self._tree is None:
            leaves, boxes, clouds = build_tree(self.points, None)
            self._tree = leaves, boxes, clouds
        return self._tree

    @property
    def normals(self) -> Buffer:
        if self.known_normals is None:
            self.known_normals = fit_normals(self.points, None, *self.tree, k=self.neighbors, limit=np.inf)[0]
        return self.known_normals

    @property
    def shading(self) -> Buffer:
        """(N, 4): the gradient of intensity, then the intensity."""
        if self.known_shading is None:
            self.known_shading = self.fit_shading(self.neighbors, np.inf, ridge=1e-3)
        return self.known_shading

    def fit_shading(self, k: int, max_distance: float, ridge: float) -> Buffer:
        neighbors = PointIndex(self.points).knn(self.points, k, max_distance=max_distance).indices
        return _fit_shading(self.points, self.normals, self.intensities, neighbors, ridge=ridge)[0]

    def unshaded(self) -> "Surface":
        """The same with no gradients, which is enough for the source of a coloured step."""
        return Surface(self.points, self.intensities, gradients=namespace(self.points).zeros_like(self.points))

    def pooled(self, size: float, origin: np.ndarray) -> "Surface":
        """The mean of each voxel. On the CPU, hashing is quicker wherever it applies."""
        if self.intensities is not None:
            pooled = voxel_pool(self.points, self.intensities[:, None], size, origin=origin)
            return Surface(pooled.points, pooled.features[:, 0], neighbors=self.neighbors)
        means = None
        if isinstance(self.points, np.ndarray):
            from voxloom.registration.cpu.thinning import thin

            means = thin(self.points, size, origin)
        if means is None:
            grid = Grid((size,) * 3, tuple(origin.tolist()))
            means = sort_into_voxels(self.points, None, caller="register", grid=grid, means=True)[-1]
        return Surface(means, neighbors=self.neighbors)
