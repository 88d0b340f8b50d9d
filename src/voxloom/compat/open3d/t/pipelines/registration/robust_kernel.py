"""Stands in for `open3d.t.pipelines.registration.robust_kernel`."""

from dataclasses import dataclass
from enum import IntEnum


class RobustKernelMethod(IntEnum):
    """The losses, which are also attributes of this module."""

    L2Loss = 0
    L1Loss = 1
    HuberLoss = 2
    CauchyLoss = 3
    GMLoss = 4
    TukeyLoss = 5
    GeneralizedLoss = 6


L2Loss, L1Loss, HuberLoss, CauchyLoss, GMLoss, TukeyLoss, GeneralizedLoss = RobustKernelMethod


@dataclass
class RobustKernel:
    """A loss with its scale, which is a length, or for `GMLoss` a squared one. `GeneralizedLoss` also has a shape."""

    type: RobustKernelMethod = RobustKernelMethod.L2Loss
    scaling_parameter: float = 1.0
    shape_parameter: float = 1.0
