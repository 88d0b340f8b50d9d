"""Preparing data and weights."""

from voxloom.compat._unsupported import unsupported
from voxloom.compat.MinkowskiEngine.utils.collation import (
    SparseCollation,
    batch_sparse_collate,
    batched_coordinates,
    sparse_collate,
)
from voxloom.compat.MinkowskiEngine.utils.init import kaiming_normal_
from voxloom.compat.MinkowskiEngine.utils.quantization import (
    fnv_hash_vec,
    ravel_hash_vec,
    sparse_quantize,
    unique_coordinate_map,
)

summary = unsupported("MinkowskiEngine.utils.summary", "Print the model instead.")

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "ravel_hash_vec",
    "sparse_collate",
    "sparse_quantize",
    "summary",
    "unique_coordinate_map",
]
