"""Pose graphs and their optimisation."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxloom.registration import graph


@dataclass
class PoseGraphNode:
    """`pose` takes a cloud into the common frame."""

    pose: np.ndarray = field(default_factory=lambda: np.eye(4))


@dataclass
class PoseGraphEdge:
    """A measured motion from the source to the target. Only an `uncertain` edge can lose confidence, and be pruned."""

    source_node_id: int = -1
    target_node_id: int = -1
    transformation: np.ndarray = field(default_factory=lambda: np.eye(4))
    information: np.ndarray = field(default_factory=lambda: np.eye(6))
    uncertain: bool = False
    confidence: float = 1.0


@dataclass
class PoseGraph:
    """Lists of nodes and of edges."""

    nodes: list[PoseGraphNode] = field(default_factory=list)
    edges: list[PoseGraphEdge] = field(default_factory=list)


@dataclass
class GlobalOptimizationOption:
    """How soon an uncertain edge loses confidence, the confidence that it needs to stay, and a node to hold still."""

    max_correspondence_distance: float = 0.03
    edge_prune_threshold: float = 0.25
    preference_loop_closure: float = 1.0
    reference_node: int = -1


@dataclass
class GlobalOptimizationConvergenceCriteria:
    """When to stop. Only `max_iteration` and `min_relative_residual_increment` have an effect."""

    max_iteration: int = 100
    min_relative_increment: float = 1e-6
    min_relative_residual_increment: float = 1e-6
    min_right_term: float = 1e-6
    min_residual: float = 1e-6
    max_iteration_lm: int = 20
    upper_scale_factor: float = 2 / 3
    lower_scale_factor: float = 1 / 3


class GlobalOptimizationMethod:
    """The base of the solvers, which here are one."""

    def OptimizePoseGraph(self, pose_graph: Any, criteria: Any, option: Any) -> None:
        """Move the nodes and set the uncertain edges' confidence, in place. Nothing is pruned."""
        _optimize(pose_graph, criteria, option)


class GlobalOptimizationLevenbergMarquardt(GlobalOptimizationMethod):
    """Damped Gauss-Newton steps."""


class GlobalOptimizationGaussNewton(GlobalOptimizationMethod):
    """Gauss-Newton steps, which are damped if one fails."""


def global_optimization(pose_graph: Any, method: Any, criteria: Any, option: Any) -> None:
    """Optimise a pose graph in place, and prune the uncertain edges that do not fit."""
    nodes, measured = pose_graph.nodes, _measurements(pose_graph)
    before = np.reshape([node.pose for node in nodes], (-1, 4, 4))
    if graph.Forest.spanning(measured, before, range(len(measured.ends))).groups.any():
        warnings.warn("global_optimization: the edges do not connect all nodes, so nothing was done.", stacklevel=2)
        return
    for _ in range(2):
        _optimize(pose_graph, criteria, option)
        for number, edge in reversed(list(enumerate(pose_graph.edges))):
            if edge.uncertain and edge.confidence <= option.edge_prune_threshold:
                del pose_graph.edges[number]
    if 0 <= option.reference_node < len(nodes):
        back = before[option.reference_node] @ np.linalg.inv(nodes[option.reference_node].pose)
        for node in nodes:
            node.pose = back @ node.pose


def _optimize(pose_graph: Any, criteria: Any, option: Any) -> None:
    measured, edges = _measurements(pose_graph), pose_graph.edges
    if not len(edges):
        return
    matches = measured.information[:, 5, 5].mean()
    scale = max(option.preference_loop_closure * option.max_correspondence_distance**2 * matches, 1e-100)
    poses, weights = graph.optimize(
        measured,
        np.array([node.pose for node in pose_graph.nodes], float),
        robust_scales=np.array([scale if edge.uncertain else np.inf for edge in edges]),
        max_iterations=criteria.max_iteration,
        tolerance=criteria.min_relative_residual_increment,
    )
    for node, pose in zip(pose_graph.nodes, poses):
        node.pose = pose
    for edge, weight in zip(edges, weights.tolist()):
        edge.confidence = weight


def _measurements(pose_graph: Any) -> graph.PoseGraph:
    """The edges, reversed, since Open3D weighs an error in the source's frame and voxloom in the target's."""
    count, edges = len(pose_graph.nodes), pose_graph.edges
    ends = np.array([(edge.target_node_id, edge.source_node_id) for edge in edges], int).reshape(-1, 2)
    motions = np.reshape([edge.transformation for edge in edges], (-1, 4, 4))
    information = np.reshape([edge.information for edge in edges], (-1, 6, 6))
    if count > graph.MAX_NODES:
        raise RuntimeError(f"The pose graph has {count} nodes, and the limit is {graph.MAX_NODES}. Split it up.")
    if ends.size and not 0 <= ends.min() <= ends.max() < count:
        raise RuntimeError(f"The edges name nodes {ends.min()} to {ends.max()}, but there are {count}. Add the nodes.")
    if not all(np.isfinite(values).all() for values in (motions, information, [n.pose for n in pose_graph.nodes])):
        raise RuntimeError("The pose graph holds NaN or inf. Leave out the registrations that failed.")
    return graph.PoseGraph(ends, np.linalg.inv(motions), information)
