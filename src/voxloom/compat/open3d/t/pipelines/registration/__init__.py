"""Stands in for `open3d.t.pipelines.registration`.

It takes Open3D's clouds, tensors, estimators and criteria, and answers with Open3D's tensors.
Given a `voxloom.PointCloud`, it answers with NumPy arrays.
"""

from typing import Any

from voxloom.compat.open3d._forward import forwarded
from voxloom.compat.open3d._icp import ICPConvergenceCriteria
from voxloom.compat.open3d.t.pipelines.registration import robust_kernel
from voxloom.compat.open3d.t.pipelines.registration._calls import (
    RegistrationResult,
    evaluate_registration,
    get_information_matrix,
    icp,
    multi_scale_icp,
    registration_symmetric_icp,
)
from voxloom.compat.open3d.t.pipelines.registration._estimators import (
    TransformationEstimation,
    TransformationEstimationForColoredICP,
    TransformationEstimationPointToPlane,
    TransformationEstimationPointToPoint,
    TransformationEstimationSymmetric,
)
from voxloom.compat.open3d.t.pipelines.registration._features import compute_fpfh_feature, correspondences_from_features

__all__ = [
    "ICPConvergenceCriteria",
    "RegistrationResult",
    "TransformationEstimation",
    "TransformationEstimationForColoredICP",
    "TransformationEstimationPointToPlane",
    "TransformationEstimationPointToPoint",
    "TransformationEstimationSymmetric",
    "compute_fpfh_feature",
    "correspondences_from_features",
    "evaluate_registration",
    "get_information_matrix",
    "icp",
    "multi_scale_icp",
    "registration_symmetric_icp",
    "robust_kernel",
]


def __getattr__(name: str) -> Any:
    return forwarded(__name__, name)
