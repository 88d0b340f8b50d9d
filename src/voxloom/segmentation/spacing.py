"""Chooses a voxel size that suits a cloud's density."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np

from voxloom.segmentation.scan import middle_of
from voxloom.voxel import voxel_pool

_SIZES = [float(f"{digits}e{power}") for power in range(-9, 9) for digits in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)]
_SAMPLE = 300_000
_POINTS_PER_VOXEL = 5
_DETAIL = 0.05  # metres: smaller voxels would leave a building's or a street's network with too little context
_ENOUGH_VOXELS = 20_000
_MISMATCH = 50  # half the step from centimetres to metres


def choose_voxel_size(points: np.ndarray, unit: float | None) -> float:
    """Return the smallest round size whose voxels hold a few points each, judging by the middle of the cloud.

    Where that is under 5 cm it grows towards 5 cm, for as long as many voxels are left.
    `unit` is the cloud's, in metres, and is taken to be 1 if it is not known.
    """
    return _suited_size([points], middle_of(points), len(points), unit)


def _suited_size(parts: Iterable[np.ndarray], middle: np.ndarray, count: int, unit: float | None) -> float:
    sample = np.zeros((0, 3))
    for points in parts:
        sample = np.concatenate([sample, points - middle])
        if len(sample) > _SAMPLE:
            sample = sample[np.argpartition(np.maximum(abs(sample[:, 0]), abs(sample[:, 1])), _SAMPLE)[:_SAMPLE]]
    sample = sample[np.isfinite(sample).all(1)]
    sizes = [size for size in _SIZES if size * 2**18 > np.quantile(np.abs(sample), 0.99)] or _SIZES[-1:]
    sample = sample[np.abs(sample).max(1) < sizes[0] * 2**20].astype(np.float32)

    def first(enough: Callable[[int], bool]) -> float:
        found = bisect_left(sizes, True, key=lambda size: enough(len(voxel_pool(sample, None, size).points)))
        return sizes[min(found, len(sizes) - 1)]

    # A grid through the middle always cuts a cloud into 8.
    size = first(lambda voxels: voxels <= max(len(sample) / _POINTS_PER_VOXEL, 8))
    floor = max(step for step in _SIZES if step <= _DETAIL / (unit or 1))
    if size >= floor:
        return size
    return max(size, min(floor, first(lambda voxels: voxels * count <= _ENOUGH_VOXELS * len(sample))))


def check_voxel_size(
    size: float, parts: Iterable[np.ndarray], middle: np.ndarray, count: int, unit: float | None
) -> None:
    """Refuse a cloud of `count` points, given in parts, whose density is that of another unit than the model's."""
    suited = _suited_size(parts, middle, count, unit) if count >= 1000 else size
    if not 1 / _MISMATCH < suited / size < _MISMATCH:
        raise ValueError(
            f"the model's voxels are {size:g} wide, but this cloud's density suits {suited:g}, so its unit of length "
            "seems not to be that of the training scans. Give its unit in theirs as `scale` (--scale): 0.001 for "
            "millimetres under a model in metres, or 1 if they are the same."
        )
