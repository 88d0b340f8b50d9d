"""Stands in for `open3d.pipelines.registration`, the legacy interface.

It takes Open3D's clouds, estimators, losses and criteria, or a `voxloom.PointCloud`, and computes in float64.
"""

from typing import Any

from voxloom.compat.open3d._forward import forwarded
from voxloom.compat.open3d._icp import ICPConvergenceCriteria
from voxloom.compat.open3d.pipelines.registration import _features, _pose_graph
from voxloom.compat.open3d.pipelines.registration._calls import (
    RegistrationResult,
    evaluate_registration,
    get_information_matrix_from_point_clouds,
    registration_colored_icp,
    registration_generalized_icp,
    registration_icp,
    registration_symmetric_icp,
)
from voxloom.compat.open3d.pipelines.registration._checkers import (
    CorrespondenceChecker,
    CorrespondenceCheckerBasedOnDistance,
    CorrespondenceCheckerBasedOnEdgeLength,
    CorrespondenceCheckerBasedOnNormal,
    CorrespondenceCheckerBasedOnSourceRotation,
)
from voxloom.compat.open3d.pipelines.registration._estimators import (
    TransformationEstimation,
    TransformationEstimationForColoredICP,
    TransformationEstimationForGeneralizedICP,
    TransformationEstimationPointToPlane,
    TransformationEstimationPointToPoint,
    TransformationEstimationSymmetric,
)
from voxloom.compat.open3d.pipelines.registration._features import compute_fpfh_feature, correspondences_from_features
from voxloom.compat.open3d.pipelines.registration._fgr import (
    FastGlobalRegistrationOption,
    registration_fgr_based_on_correspondence,
    registration_fgr_based_on_feature_matching,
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
from voxloom.compat.open3d.pipelines.registration._pose_graph import (
    GlobalOptimizationConvergenceCriteria,
    GlobalOptimizationGaussNewton,
    GlobalOptimizationLevenbergMarquardt,
    GlobalOptimizationMethod,
    GlobalOptimizationOption,
    global_optimization,
)
from voxloom.compat.open3d.pipelines.registration._ransac import (
    RANSACConvergenceCriteria,
    registration_ransac_based_on_correspondence,
    registration_ransac_based_on_feature_matching,
)

__all__ = [
    "CauchyLoss",
    "CorrespondenceChecker",
    "CorrespondenceCheckerBasedOnDistance",
    "CorrespondenceCheckerBasedOnEdgeLength",
    "CorrespondenceCheckerBasedOnNormal",
    "CorrespondenceCheckerBasedOnSourceRotation",
    "FastGlobalRegistrationOption",
    "GMLoss",
    "GlobalOptimizationConvergenceCriteria",
    "GlobalOptimizationGaussNewton",
    "GlobalOptimizationLevenbergMarquardt",
    "GlobalOptimizationMethod",
    "GlobalOptimizationOption",
    "HuberLoss",
    "ICPConvergenceCriteria",
    "L1Loss",
    "L2Loss",
    "RANSACConvergenceCriteria",
    "RegistrationResult",
    "RobustKernel",
    "TransformationEstimation",
    "TransformationEstimationForColoredICP",
    "TransformationEstimationForGeneralizedICP",
    "TransformationEstimationPointToPlane",
    "TransformationEstimationPointToPoint",
    "TransformationEstimationSymmetric",
    "TukeyLoss",
    "compute_fpfh_feature",
    "correspondences_from_features",
    "evaluate_registration",
    "get_information_matrix_from_point_clouds",
    "global_optimization",
    "registration_colored_icp",
    "registration_fgr_based_on_correspondence",
    "registration_fgr_based_on_feature_matching",
    "registration_generalized_icp",
    "registration_icp",
    "registration_ransac_based_on_correspondence",
    "registration_ransac_based_on_feature_matching",
    "registration_symmetric_icp",
]

# Open3D's files and viewers take only its own containers, so these serve only where it is not installed.
_CONTAINERS = {
    kind.__name__: kind
    for kind in (_features.Feature, _pose_graph.PoseGraph, _pose_graph.PoseGraphEdge, _pose_graph.PoseGraphNode)
}


def __getattr__(name: str) -> Any:
    try:
        return forwarded(__name__, name)
    except AttributeError:
        if name in _CONTAINERS:
            return _CONTAINERS[name]
        raise
