"""Keeping one point of each voxel."""

from typing import Any

import numpy as np
import torch

from voxloom.compat.MinkowskiEngine._coordinate_map import as_int32, unique_rows
from voxloom.frameworks.checks import check_same_rows


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """The occupied voxels in order of appearance, then those that are given or asked for of the following.

    Each voxel's first features; its label, or `ignore_label` if its points disagree; its first point; each point's
    voxel. As in the original, NumPy coordinates and maps come back as tensors, unless there are labels.
    """
    for name, array in ("features", features), ("labels", labels):
        if array is not None:
            check_same_rows("sparse_quantize", name, array, "coordinates", coordinates)
    is_numpy = isinstance(coordinates, np.ndarray)
    if quantization_size is not None:
        convert: Any = np.asarray if is_numpy else torch.as_tensor(coordinates).float().new_tensor
        coordinates = coordinates / (convert(quantization_size) if np.ndim(quantization_size) else quantization_size)
    cells = torch.as_tensor(np.floor(coordinates) if is_numpy else coordinates.floor(), device=device)
    firsts, inverse = unique_rows(cells := as_int32(cells))
    if return_maps_only and labels is None:
        return (firsts, inverse) if return_inverse else firsts
    results: list[Any] = [cells[firsts]]
    if labels is not None:
        given = torch.as_tensor(labels, device=device).flatten().int()
        results.append(given[firsts].index_fill_(0, inverse[given != given[firsts][inverse]], ignore_label))
    results += [firsts] * return_index + [inverse] * return_inverse
    results = [result.cpu().numpy() if is_numpy and labels is not None else result for result in results]
    if features is not None:
        results.insert(1, features[firsts.to(features.device) if torch.is_tensor(features) else firsts.cpu().numpy()])
    return tuple(results) if len(results) > 1 else results[0]


def unique_coordinate_map(coordinates: torch.Tensor, tensor_stride: Any = 1) -> tuple[torch.Tensor, torch.Tensor]:
    return unique_rows(as_int32(coordinates))


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The place of each row in the box around them all."""
    offsets = (arr - arr.min(0)).astype(np.int64)
    return np.ravel_multi_index(tuple(offsets.T), offsets.max(0) + 1).astype(np.uint64)


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The 64-bit FNV-1 hash of each row, a column at a time."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in arr.astype(np.uint64).T:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes
