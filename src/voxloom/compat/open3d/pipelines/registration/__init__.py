"""Stands in for the ICP of `open3d.pipelines.registration`, the legacy interface.

It takes Open3D's clouds, estimators, losses and criteria, or a `voxloom.PointCloud`, and computes in float64.
"""

from typing import Any

from voxloom.compat.open3d._forward import forwarded
from voxloom.compat.open3d._icp import ICPConvergenceCriteria
from voxloom.compat.open3d.pipelines.registration._calls import (
    RegistrationResult,
    evaluate_registration,
    get_information_matrix_from_point_clouds,
    registration_colored_icp,
    registration_generalized_icp,
    registration_icp,
    registration_symmetric_icp,
)
from voxloom.compat.open3d.pipelines.registration._estimators import (
    TransformationEstimation,
    TransformationEstimationForColoredICP,
    TransformationEstimationForGeneralizedICP,
    TransformationEstimationPointToPlane,
    TransformationEstimationPointToPoint,
    TransformationEstimationSymmetric,
)
from voxloom.compat.open3d.pipelines.registration._losses import (
    CauchyLoss,
    GMLoss,
    HuberLoss,
    L1Loss,
    L2Loss,
    RobustKernel,
    TukeyLoss,
)

__all__ = [
    "CauchyLoss",
    "GMLoss",
    "HuberLoss",
    "ICPConvergenceCriteria",
    "L1Loss",
    "L2Loss",
    "RegistrationResult",
    "RobustKernel",
    "TransformationEstimation",
    "TransformationEstimationForColoredICP",
    "TransformationEstimationForGeneralizedICP",
    "TransformationEstimationPointToPlane",
    "TransformationEstimationPointToPoint",
    "TransformationEstimationSymmetric",
    "TukeyLoss",
    "evaluate_registration",
    "get_information_matrix_from_point_clouds",
    "registration_colored_icp",
    "registration_generalized_icp",
    "registration_icp",
    "registration_symmetric_icp",
]


def __getattr__(name: str) -> Any:
    return forwarded(__name__, name)
