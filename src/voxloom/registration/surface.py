"""A cloud at one resolution, with what the costs and the verdict read from it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from voxloom.frameworks import framework_of
from voxloom.neighbors.arguments import squared_limit
from voxloom.neighbors.normals import fit_normals
from voxloom.neighbors.search import nearest
from voxloom.neighbors.tree import Tree, build_tree
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer, Kernel
from voxloom.runtime.threads import parallel
from voxloom.voxel import voxel_pool
from voxloom.voxel.grid import Grid
from voxloom.voxel.grouping import sort_into_voxels

# color_gradients(points (N, 3), normals, intensities (N,), neighbors (N, k), *, ridge) -> (N, 4)
# The least-squares gradient of intensity in each point's tangent plane, 0 under four neighbours, then the intensity.
_color_gradients = Kernel("color_gradients", "voxloom.registration.{}.features")

NEIGHBORS = 16


class Surface:
    """Buffers of one floating-point type on one device. Whatever is not given is worked out on first use.

    Attributes:
        descriptors: What `features.describe` has made of it, or None.
        plane: (3,): the normal of the plane of a 2-D scan, or None.
    """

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
        self.known_gradients, self.neighbors = None, neighbors
        if gradients is not None:
            self.known_gradients = framework_of(points).concat([gradients, intensities[:, None]], 1)
        self.descriptors: Buffer = None
        self.plane: np.ndarray | None = None
        self._tree: Tree | None = None
        self._table: np.ndarray | None = None

    def __len__(self) -> int:
        return self.points.shape[0]

    def __getitem__(self, rows: Buffer) -> "Surface":
        """Some of the points, with the normals that they have here."""
        return Surface(self.points[rows], normals=self.normals[rows])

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
    def color_gradients(self) -> Buffer:
        """(N, 4): the gradient of intensity, then the intensity."""
        if self.known_gradients is None:
            self.known_gradients = self.fit_color_gradients(self.neighbors, np.inf, ridge=1e-3)
        return self.known_gradients

    @property
    def table(self) -> np.ndarray:
        """(N, 8), on the host: the point, its normal, and how much the surface around it is rough and bent.

        Those are the root mean square height of its five neighbours over its plane, and the sine of the mean angle
        between their normals and its own.
        """
        if self._table is None:
            points, normals, k = self.points, self.normals, min(6, len(self))
            dot, rows = partial(namespace(points).einsum, "ijk,ik->ij"), self.nearest(points, k)[:, int(k > 1) :]
            roughness = (dot(points[rows] - points[:, None], normals) ** 2).mean(1) ** 0.5
            bend = abs(1 - abs(dot(normals[rows], normals)).mean(1) ** 2) ** 0.5
            self._table = to_host(framework_of(points).concat([points, normals, roughness[:, None], bend[:, None]], 1))
        return self._table

    def nearest(self, queries: Buffer, k: int = 1, max_distance: float = math.inf) -> Buffer:
        """(Q, k): the rows of the points that are nearest to each query, or -1."""
        limit = squared_limit(max_distance, self.points.itemsize)
        return nearest(queries, self.points, None, None, *self.tree, k=k, limit=limit)[1]

    def fit_color_gradients(self, k: int, max_distance: float, ridge: float) -> Buffer:
        neighbors = self.nearest(self.points, k, max_distance)
        return _color_gradients(self.points, self.normals, self.intensities, neighbors, ridge=ridge)[0]

    def without_gradients(self) -> "Surface":
        """The same with no gradients, which is enough for the source of a coloured step."""
        return Surface(self.points, self.intensities, gradients=namespace(self.points).zeros_like(self.points))

    def facing(self, direction: np.ndarray, cosine: float) -> "Surface":
        """The points whose normals have at least this cosine with a direction, either way."""
        return self[abs((self.normals * from_host(direction, self.points, same_type=True)).sum(1)) > cosine]

    def pooled(self, size: float, origin: np.ndarray) -> "Surface":
        """The mean of each voxel."""
        if self.intensities is not None:
            pooled = voxel_pool(self.points, self.intensities[:, None], size, origin=origin)
            return Surface(pooled.points, pooled.features[:, 0], neighbors=self.neighbors)
        grid = Grid((size,) * 3, tuple(origin.tolist()))
        means = sort_into_voxels(self.points, None, caller="register", grid=grid, means=True, detail="voxels")[-1]
        return Surface(means, neighbors=self.neighbors)


def side_by_side(job: Callable[[Any], object], clouds: Sequence[Any], like: Buffer) -> None:
    """Do a job on each cloud. A level is too small to keep several threads busy, so the CPU gives each cloud one."""
    grain = 1 if isinstance(like, np.ndarray) else len(clouds)
    parallel(lambda start, stop: [job(cloud) for cloud in clouds[start:stop]], len(clouds), grain=grain)


def finite_rows(vectors: Buffer) -> Buffer:
    finite = namespace(vectors).isfinite(vectors)
    return finite[:, 0] & finite[:, 1] & finite[:, 2]


def unit_rows(vectors: Buffer) -> Buffer:
    """The vectors at unit length. One that has no direction is no longer finite."""
    with np.errstate(all="ignore"):
        vectors = vectors / (abs(vectors[:, 0]) + abs(vectors[:, 1]) + abs(vectors[:, 2]))[:, None]
        return vectors / ((vectors * vectors).sum(1) ** 0.5)[:, None]


def to_host(buffer: Buffer) -> np.ndarray:
    return np.asarray(framework_of(buffer).to_numpy(buffer), np.float64)


def from_host(array: np.ndarray, like: Buffer, same_type: bool = False) -> Buffer:
    """An array as a buffer beside another, and if asked, of its type."""
    dtype = framework_of(like).dtype(like) if same_type else None
    return framework_of(like).from_buffer(np.ascontiguousarray(array, dtype), like)
