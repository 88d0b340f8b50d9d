"""Turns matched pairs into the normal equations."""

import math
from dataclasses import dataclass, field

import numpy as np

from voxloom.frameworks import framework_of
from voxloom.registration import costs
from voxloom.registration.options import Robust
from voxloom.registration.surface import Surface
from voxloom.runtime.dispatch import Buffer, Kernel

# sum_pairs(source (N, 3), target (M, 3), matches (N,) int32, source_normals, target_normals, source_colors (N, 4),
#     target_colors (M, 4), *, method, kind, pose, pivot, settings, stride) -> float64 (SLOTS + 2 * ceil(N / stride),)
# Adds up costs.pair_sums over the rows whose match is not -1. The sums are followed by the two errors of every
# stride-th row, -1 if it is unmatched. Arrays that the method does not read are None. `pose` is 12 numbers, by rows.
_sum_pairs = Kernel("sum_pairs", "voxloom.registration.{}.sums")

_SAMPLES = 1024
_ROW, _COLUMN = np.sort(np.indices((6, 6)), 0)[::-1]
_MATRIX = _ROW * (_ROW + 1) // 2 + _COLUMN


@dataclass(frozen=True)
class Cost:
    """What is minimised. `geometric` and `photometric` multiply the coloured cost's squared residuals."""

    method: int
    robust: Robust = field(default_factory=Robust)
    geometric: float = 1.0
    photometric: float = 0.0
    epsilon: float = 1e-3


class System:
    """The sums over a set of pairs, for a twist about `pivot`. It `has_weight` unless the matrix is all 0."""

    def __init__(self, values: np.ndarray, pivot: np.ndarray) -> None:
        self.pivot, self._values, self._sums = pivot, values, values[: costs.SLOTS].tolist()
        self.matrix, self.gradient = values[_MATRIX], values[21 : costs.RESIDUAL]
        self.residual, self.count = self._sums[costs.RESIDUAL], int(self._sums[costs.COUNT])
        self.rmse = math.sqrt(self._sums[costs.SQUARED_DISTANCE] / self.count) if self.count else math.inf
        self.has_weight = any(self._sums[:21])

    @property
    def moments(self) -> np.ndarray:
        return self._values[costs.MOMENTS : costs.SLOTS].reshape(3, 3)

    def check_finite(self, caller: str) -> None:
        if not math.isfinite(sum(self._sums)):
            raise ValueError(
                f"{caller}: the sums over the matched pairs are not finite. Check the clouds for NaN and absurd "
                "values, and that any robust scale is about the size of their noise."
            )

    def median_residual(self) -> float:
        """The median length of the residuals in an even sample of the pairs."""
        errors = self._errors(0)
        if not len(errors):
            return self.rmse
        errors.partition(len(errors) // 2)
        return math.sqrt(errors[len(errors) // 2])

    def rms_color_residual(self) -> float:
        errors = self._errors(1)
        return math.sqrt(errors.sum() / max(len(errors), 1))

    def _errors(self, column: int) -> np.ndarray:
        errors = self._values[costs.SLOTS + column :: 2]
        return errors[errors >= 0]


def linearize(
    cost: Cost,
    source: Surface,
    target: Surface,
    matches: Buffer,
    pose: np.ndarray,
    pivot: np.ndarray,
    robust_scale: float = 1.0,
    color_scale: float = 1.0,
) -> System:
    """Sum a cost over the matches. An automatic robust scale follows the two scales."""
    method, robust = cost.method, cost.robust
    scales = robust.scale_for(robust_scale) ** 2, robust.scale_for(color_scale) ** 2
    (values,) = _sum_pairs(
        source.points,
        target.points,
        matches,
        source.normals if method in (costs.SYMMETRIC, costs.GICP) else None,
        target.normals if method != costs.POINT_TO_POINT else None,
        source.color_gradients if method == costs.COLORED else None,
        target.color_gradients if method == costs.COLORED else None,
        method=method,
        kind=robust.kind,
        pose=tuple(pose[:3].ravel().tolist()),
        pivot=tuple(pivot.tolist()),
        settings=(*scales, robust.shape, cost.geometric, cost.photometric, cost.epsilon),
        stride=len(source) // _SAMPLES | 1,
    )
    return System(framework_of(values).to_numpy(values), pivot)


def pose_graph_information(target: Surface, matches: Buffer) -> np.ndarray:
    """Σ GᵀG over the matched target points, which is the point-to-point JᵀJ of those points against themselves."""
    if not len(target):
        return np.zeros((6, 6))
    matched = Surface(target.points[matches])
    return linearize(Cost(costs.POINT_TO_POINT), matched, target, matches, np.eye(4), np.zeros(3)).matrix
