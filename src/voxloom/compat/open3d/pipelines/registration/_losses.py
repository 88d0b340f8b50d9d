"""The robust losses."""

from dataclasses import dataclass
from typing import Any

from voxloom.compat.open3d._icp import robust_weight
from voxloom.registration import costs
from voxloom.registration.options import Robust


def robust_of(kernel: Any) -> Robust:
    """Translate a loss, ours or Open3D's own."""
    return Robust() if kernel is None else robust_weight(type(kernel).__name__, getattr(kernel, "k", 1.0))


class RobustKernel:
    """The base of the losses."""

    def weight(self, residual: float) -> float:
        """Return the weight that a residual gets."""
        robust = robust_of(self)
        squared_scale = robust.scale_for(1.0) ** 2
        weight = costs.weight(robust.kind, residual * residual, squared_scale, robust.shape)
        return weight / squared_scale if isinstance(self, GMLoss) else weight


@dataclass
class L2Loss(RobustKernel):
    """Weight 1."""


@dataclass
class L1Loss(RobustKernel):
    """Weight 1 / |r|."""


@dataclass
class HuberLoss(RobustKernel):
    """Weight k / max(|r|, k)."""

    k: float


@dataclass
class CauchyLoss(RobustKernel):
    """Weight 1 / (1 + (r / k)²)."""

    k: float


@dataclass
class GMLoss(RobustKernel):
    """Weight k / (k + r²)²."""

    k: float


@dataclass
class TukeyLoss(RobustKernel):
    """Weight (1 - (r / k)²)² up to k, and 0 beyond."""

    k: float
