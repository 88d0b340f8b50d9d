"""What registration returns."""

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np

from voxloom.frameworks import Array


class Status(str, Enum):
    """How a registration ended. Each member equals its name in lower case.

    Attributes:
        CONVERGED: The pose can be trusted: the surfaces bear it out, and it has stopped moving.
        MAX_ITERATIONS: The surfaces bear the pose out, but it was still moving when the iterations ran out.
        DEGENERATE: The surfaces fit, but leave some motions free. The pose has not moved along them.
        UNRELIABLE: The data do not support the pose that was found, or another fits as well. The pose is the
            starting one.
        NO_OVERLAP: No pair of points was near enough to count. The pose is the starting one.
    """

    CONVERGED = "converged"
    MAX_ITERATIONS = "max_iterations"
    DEGENERATE = "degenerate"
    UNRELIABLE = "unreliable"
    NO_OVERLAP = "no_overlap"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, eq=False)
class Registration:
    """The result of `register`. Arrays are NumPy float64, whatever the device.

    Attributes:
        T_target_source: (4, 4): takes source points into the target's frame.
        fitness: The share of the source that has a match at the finest level.
        rmse: The root mean square distance between those matches, or inf if there are none.
        status: "converged", "max_iterations", "degenerate", "unreliable" or "no_overlap".
        iterations: The number of steps taken, over all levels and trial runs.
        information: (6, 6): the final JᵀWJ, for a small motion about the target frame's origin, rotation first.
        weak_directions: (n, 6): unit rows, in the same order, that span the motions which the scene leaves
            free. Slides, whose rotation is exactly 0, come before turns. Empty unless "degenerate".
        overlap: The share of the smaller cloud's surface that lies on the other's.
        normal_distance: The median distance along the normals where they overlap, or inf if they do not.
        reason: A sentence on why the status is not "converged"; otherwise empty.
    """

    T_target_source: np.ndarray
    fitness: float
    rmse: float
    status: Status
    iterations: int
    information: np.ndarray
    weak_directions: np.ndarray
    overlap: float = 0.0
    normal_distance: float = math.inf
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Progress:
    """What a callback is told after each step.

    Attributes:
        iteration: The number of steps so far, from 1.
        level: The level of this step, from 0, the coarsest. It falls back when a new trial run starts.
        T_target_source: (4, 4): the pose after the step.
        fitness: The share of this level's source that was matched for the step.
        rmse: The root mean square distance between those matches, before the step.
    """

    iteration: int
    level: int
    T_target_source: np.ndarray
    fitness: float
    rmse: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How well a pose aligns two clouds.

    Attributes:
        fitness: The share of the finite source points that have a match.
        rmse: The root mean square distance between matches, or inf if there are none.
        correspondences: (N,) int64: each source point's target row, or -1, in the source's framework.
    """

    fitness: float
    rmse: float
    correspondences: Array


@dataclass(frozen=True, eq=False)
class Step:
    """One update from given correspondences.

    Attributes:
        pose: (6,): the update as (α, β, γ, tx, ty, tz): the rotation Rz(γ) Ry(β) Rx(α) about the pivot, and
            then the translation.
        T_target_source: (4, 4): the starting pose with the update applied.
        residual: The unweighted sum, before the update, of the signed residuals for "point_to_plane", and of
            the squared residuals for every other method.
        inliers: The number of pairs, those of weight 0 included.
    """

    pose: np.ndarray
    T_target_source: np.ndarray
    residual: float
    inliers: int
