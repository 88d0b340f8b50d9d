"""Operators for 3D perception: sparse convolution, voxel pooling, neighbour search and registration."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from voxloom.boxes import box_iou as box_iou
    from voxloom.boxes import box_nms as box_nms
    from voxloom.boxes import points_in_boxes as points_in_boxes
    from voxloom.cloud import PointCloud as PointCloud
    from voxloom.io import read as read
    from voxloom.io import read_chunks as read_chunks
    from voxloom.io import read_scans as read_scans
    from voxloom.io import write as write
    from voxloom.neighbors import PointIndex as PointIndex
    from voxloom.neighbors import estimate_normals as estimate_normals
    from voxloom.neighbors import farthest_points as farthest_points
    from voxloom.neighbors import interpolate as interpolate
    from voxloom.registration import register as register
    from voxloom.registration import register_many as register_many
    from voxloom.runtime.dispatch import register_backend as register_backend
    from voxloom.runtime.threads import get_num_threads as get_num_threads
    from voxloom.runtime.threads import set_num_threads as set_num_threads
    from voxloom.segments import segment_reduce as segment_reduce
    from voxloom.segments import segment_softmax as segment_softmax
    from voxloom.sparse import Sites as Sites
    from voxloom.sparse import SparseTensor as SparseTensor
    from voxloom.sparse import cat as cat
    from voxloom.sparse import csr_conv as csr_conv
    from voxloom.sparse import devoxelize as devoxelize
    from voxloom.sparse import global_pool as global_pool
    from voxloom.sparse import sparse_conv as sparse_conv
    from voxloom.sparse import sparse_conv_transpose as sparse_conv_transpose
    from voxloom.sparse import sparse_pool as sparse_pool
    from voxloom.sparse import subm_conv as subm_conv
    from voxloom.voxel import voxel_pool as voxel_pool
    from voxloom.voxel import voxelize as voxelize

# Each name is imported on first use, so that `import voxloom` loads neither Numba nor a framework.
_HOMES = {
    "PointCloud": "cloud",
    "PointIndex": "neighbors",
    "Sites": "sparse",
    "SparseTensor": "sparse",
    "box_iou": "boxes",
    "box_nms": "boxes",
    "cat": "sparse",
    "csr_conv": "sparse",
    "devoxelize": "sparse",
    "estimate_normals": "neighbors",
    "farthest_points": "neighbors",
    "get_num_threads": "runtime.threads",
    "global_pool": "sparse",
    "interpolate": "neighbors",
    "points_in_boxes": "boxes",
    "read": "io",
    "read_chunks": "io",
    "read_scans": "io",
    "register": "registration",
    "register_backend": "runtime.dispatch",
    "register_many": "registration",
    "segment_reduce": "segments",
    "segment_softmax": "segments",
    "set_num_threads": "runtime.threads",
    "sparse_conv": "sparse",
    "sparse_conv_transpose": "sparse",
    "sparse_pool": "sparse",
    "subm_conv": "sparse",
    "voxel_pool": "voxel",
    "voxelize": "voxel",
    "write": "io",
}
_SUBPACKAGES = ("compat", "export", "nn", "registration", "segmentation")

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"voxloom.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'voxloom' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"voxloom.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBPACKAGES])
