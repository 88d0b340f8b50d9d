"""Neighbour search, and what is built on it: interpolation, sampling and normals."""

from voxloom.neighbors.index import NeighborLists, Neighbors, PointIndex
from voxloom.neighbors.interpolation import interpolate
from voxloom.neighbors.normals import estimate_normals
from voxloom.neighbors.sampling import farthest_points
from voxloom.neighbors.voxel_queries import voxel_query

__all__ = [
    "NeighborLists",
    "Neighbors",
    "PointIndex",
    "estimate_normals",
    "farthest_points",
    "interpolate",
    "voxel_query",
]
