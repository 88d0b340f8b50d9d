"""A drop-in for the point cloud functions of torch_cluster 1.6."""

from voxloom.compat._unsupported import unsupported
from voxloom.compat.torch_cluster.fps import fps
from voxloom.compat.torch_cluster.grid import grid_cluster
from voxloom.compat.torch_cluster.knn import knn, knn_graph, nearest
from voxloom.compat.torch_cluster.radius import radius, radius_graph

graclus_cluster = unsupported("torch_cluster.graclus_cluster")
neighbor_sampler = unsupported("torch_cluster.neighbor_sampler")
random_walk = unsupported("torch_cluster.random_walk")

__version__ = "1.6.3"
__all__ = [
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
]
