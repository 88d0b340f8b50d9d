"""Chooses the scales and offsets by which LAS stores coordinates as int32."""

from typing import Any

import numpy as np

from voxloom.io.clouds import Clouds
from voxloom.io.request import Target

_REACH = 2**31 - 1
_FINE, _COARSEST, _USUAL = 1e-4, 1e-3, 1e-2  # steps, in the cloud's unit
_DEGREE = 1e5  # metres, roughly
_SHRUNK = 1 / 3


def _off_grid(clouds: Clouds, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return for each axis whether rounding to these steps would move a point."""
    found = np.zeros(3, bool)
    for cloud in clouds:
        for axis in np.flatnonzero(~found):
            steps = np.subtract(cloud.points[:, axis], offsets[axis], dtype=np.float64) / scales[axis]
            found[axis] = abs(np.rint(steps) - steps).max() > 0.01
    return found


def _spans(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the extent in plan for x and y, since a turn swaps them, and in height for z."""
    return np.array([*[max((high - low)[:2])] * 2, high[2] - low[2]])


def place(target: Target, header: Any, clouds: Clouds) -> None:
    """Give the header scales and offsets that reach every point and tell them apart. Inherited ones stay if they do."""
    if not clouds.count:
        return
    low, high = clouds.bounds
    if max(-low.min(), high.max()) > 1e15:
        raise ValueError(f"the points reach from {low} to {high}, which LAS cannot store. Drop the stray points.")
    unit = np.array([1 / _DEGREE, 1 / _DEGREE, 1]) if clouds.in_degrees() else np.ones(3)
    spans, middle = _spans(low, high), np.rint((low + high) / 2)
    # A ten-millionth of the extent or finer, which also serves small objects.
    fine = np.minimum(10.0 ** (np.floor(np.log10(np.maximum(spans, max(spans[0], 1e-2)))) - 7), _FINE * unit)
    inherited = "las" in clouds.head.metadata
    scales, offsets = (header.scales, header.offsets) if inherited else (fine, middle)
    # Points that were moved or merged are rounded as their survey was, unless they have changed their unit since.
    shrunk = (spans > 0) & (spans < _SHRUNK * _spans(header.mins, header.maxs))
    rough = abs(scales) > 1.001 * _USUAL * unit
    unsuited = (abs(scales) > fine) & (shrunk | rough | target.exact | ("rescaled" in clouds.head.metadata))
    if unsuited.any():
        unsuited &= _off_grid(clouds, scales, offsets)
        scales, offsets = np.where(unsuited, fine, scales), np.where(unsuited, middle, offsets)

    def unreached() -> np.ndarray:
        return np.maximum(abs(low - offsets), abs(high - offsets)) > _REACH * abs(scales)

    if (moved := unreached()).any():  # by whole steps, which keeps the points on their grid
        offsets = np.where(moved, offsets + np.rint((middle - offsets) / scales) * scales, offsets)
        if inherited:
            target.lose("needs new offsets to reach the points: {}", [str(offsets.tolist())])
    wanted = scales
    while unreached().any():
        scales = scales * np.where(unreached(), 10, 1)
    coarse = (scales != wanted) & (abs(scales) > 1.001 * _FINE * unit)
    if coarse.any() and (coarse := coarse & _off_grid(clouds, scales, offsets)).any():
        if (coarse & (abs(scales) > 1.001 * np.where(unit < 1, 1e-7, _COARSEST))).any():
            raise ValueError(
                f"the points reach from {low} to {high}, which takes the coarse scales {scales.tolist()} in LAS. Drop "
                "any stray points, split the cloud, or write .ply."
            )
        target.lose("needs coarser scales to span the points: {}", [str(scales.tolist())])
    header.scales, header.offsets = scales, offsets
