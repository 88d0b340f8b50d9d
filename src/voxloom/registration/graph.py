"""Pose graphs: the poses that best honour measured motions between them, and the measurements that cannot be true."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise

import numpy as np

from voxloom.registration import rigid

MAX_NODES = 2000  # the normal equations are stored whole, and may take 1.2 GB at this size
_MARGIN = 0.05  # the strength by which other poses must be better
_DRIFT = 10  # tolerances by which a sound loop may fail to close before it is adjusted


@dataclass(frozen=True, eq=False)
class PoseGraph:
    """Measured motions between frames. A pose takes a frame into the common one. Keep each origin near its points.

    Attributes:
        ends: (m, 2): the source and the target of each edge.
        motions: (m, 4, 4): each edge's T_target_source.
        information: (m, 6, 6): the weight of a further small motion about the target's origin, rotation first.
    """

    ends: np.ndarray
    motions: np.ndarray
    information: np.ndarray

    def __getitem__(self, edges: np.ndarray) -> "PoseGraph":
        return PoseGraph(*(getattr(self, field.name)[edges] for field in fields(self)))

    def errors(self, poses: np.ndarray) -> np.ndarray:
        """(m, 6): the twists that take each source from where its edge puts it to where the poses do."""
        sources, targets = poses[self.ends.T]
        left = np.linalg.solve(targets, sources) @ np.linalg.inv(self.motions)
        turns = np.reshape([rigid.to_rotation_vector(rotation) for rotation in left[:, :3, :3]], (-1, 3))
        return np.hstack([turns, left[:, :3, 3]])

    def costs(self, poses: np.ndarray) -> np.ndarray:
        """(m,): the squared errors, weighted by the information."""
        errors = self.errors(poses)
        return np.einsum("mi,mij,mj->m", errors, self.information, errors).clip(0)

    def residuals(self, poses: np.ndarray) -> np.ndarray:
        """(m,): how far the poses draw each edge's surfaces apart along their normals, as a root mean square."""
        return np.sqrt(self.costs(poses) / np.einsum("mii->m", self.information[:, 3:, 3:]))


def optimize(
    graph: PoseGraph,
    poses: np.ndarray,
    *,
    locks: Sequence[int] = (),
    robust_scales: np.ndarray | float = np.inf,
    max_iterations: int = 30,
    tolerance: float = 1e-9,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise the edges' costs by Levenberg-Marquardt. Nothing is anchored, so the whole graph may drift.

    Args:
        graph: The measurements.
        poses: (n, 4, 4): where to start.
        locks: Positions in a twist, along the common frame's axes, that no pose may move in.
        robust_scales: The cost at which an edge counts for a quarter (Geman-McClure); one, or one per edge.
        max_iterations: The most steps to try.
        tolerance: A step that changes the total by less than this share of it is the last.

    Returns:
        The poses, and the weight from 0 to 1 that each edge is left with.
    """

    def measure(poses: np.ndarray) -> tuple[float, np.ndarray]:
        costs = graph.costs(poses)
        roots = 1 / (1 + costs / robust_scales)
        return costs @ roots, roots * roots

    total, weights = measure(poses)
    free, damping = np.tile(~np.isin(range(6), locks), len(poses)), 1e-9
    levels = [(6 * np.array(nodes)[:, None] + range(6)).ravel() for nodes in _levels(graph.ends)]
    for _ in range(max_iterations):
        matrix, gradient = _normal_equations(graph, poses, weights)
        moving = free & (matrix.diagonal() > 0)
        matrix[np.diag_indices_from(matrix)] *= 1 + damping
        twists = _solve_by_levels(matrix, -gradient, [rows[moving[rows]] for rows in levels])
        trial = poses.copy()
        for pose, twist in zip(trial, twists.reshape(-1, 6)):
            pose[:3, :3] = rigid.from_rotation_vector(twist[:3]) @ pose[:3, :3]
            pose[:3, 3] += twist[3:]
        trial_total, trial_weights = measure(trial)
        settled = abs(total - trial_total) <= tolerance * total or np.abs(trial - poses).max(initial=0) < 1e-12
        if trial_total <= total:
            poses, total, weights, damping = trial, trial_total, trial_weights, max(damping / 10, 1e-9)
        else:
            damping *= 100
        if settled:
            break
    return poses, weights


def _normal_equations(graph: PoseGraph, poses: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """JᵀWJ and JᵀWe, for twists that turn each frame about its own origin, along the common frame's axes."""
    errors, (sources, targets) = graph.errors(poses), poses[graph.ends.T]
    to_target = targets[:, :3, :3].swapaxes(-1, -2)
    turning = (np.eye(3) - _skews(errors[:, :3] / 2)) @ to_target
    swinging = -_skews(errors[:, 3:]) @ to_target
    lever = to_target @ _skews(sources[:, :3, 3] - targets[:, :3, 3])
    by_source, by_target = (np.block([[turning, 0 * lever], [swinging + arm, to_target]]) for arm in (lever, 0))
    jacobians = np.stack([by_source, -by_target], 1)
    weighted = jacobians.swapaxes(2, 3) @ (graph.information * weights[:, None, None])[:, None]
    matrix, gradient = np.zeros((len(poses), 6, len(poses), 6)), np.zeros((len(poses), 6))
    blocks = graph.ends[:, :, None], graph.ends[:, None]
    np.add.at(matrix.swapaxes(1, 2), blocks, weighted[:, :, None] @ jacobians[:, None])
    np.add.at(gradient, graph.ends, (weighted @ errors[:, None, :, None])[..., 0])
    return matrix.reshape(gradient.size, -1), gradient.ravel()


def _skews(vectors: np.ndarray) -> np.ndarray:
    return np.cross(np.eye(3), vectors[:, None])


def _levels(ends: np.ndarray) -> Iterator[list[int]]:
    """The frames that have edges, breadth first, so that no edge skips a level."""
    unvisited = defaultdict(set)
    for a, b in np.vstack([ends, ends[:, ::-1]]).tolist():
        unvisited[a].add(b)
    level: list[int] = []
    while unvisited:
        level = level or [min(unvisited)]
        yield level
        level = sorted(node for node in set().union(*map(unvisited.pop, level)) if node in unvisited)


def _solve_by_levels(matrix: np.ndarray, values: np.ndarray, levels: list[np.ndarray]) -> np.ndarray:
    """Solve a symmetric system that is block tridiagonal in these sets of rows. Other rows get 0.

    That is quick for the chains, rings and grids that scans make. The matrix and the values are used up.
    """
    eliminated, solution = [], np.zeros(len(values))
    for rows, following in pairwise([*levels, np.zeros(0, int)]):
        coupling = matrix[np.ix_(rows, following)]
        solved = np.linalg.solve(matrix[np.ix_(rows, rows)], np.column_stack([values[rows], coupling]))
        matrix[np.ix_(following, following)] -= coupling.T @ solved[:, 1:]
        values[following] -= coupling.T @ solved[:, 0]
        eliminated.append((rows, following, solved))
    for rows, following, solved in reversed(eliminated):
        solution[rows] = solved[:, 0] - solved[:, 1:] @ solution[following]
    return solution


class Forest:
    """Frames that edges have joined so far, with poses chained along those edges.

    Attributes:
        poses: (n, 4, 4): those of one group share a frame.
        groups: (n,): the lowest frame of each frame's group.
        edges: The edges that joined two groups.
    """

    def __init__(self, poses: np.ndarray) -> None:
        self.poses, self.groups = poses.copy(), np.arange(len(poses))
        self.edges: list[int] = []

    def join(self, source: int, target: int, motion: np.ndarray) -> bool:
        """Bring two groups into one frame by a T_target_source, unless they are one already."""
        if self.groups[source] == self.groups[target]:
            return False
        if self.groups[source] < self.groups[target]:
            source, target, motion = target, source, np.linalg.inv(motion)
        moving = self.groups == self.groups[source]
        self.poses[moving] = self.poses[target] @ motion @ np.linalg.inv(self.poses[source]) @ self.poses[moving]
        self.groups[moving] = self.groups[target]
        return True

    @classmethod
    def spanning(cls, graph: PoseGraph, poses: np.ndarray, order: Iterable[int]) -> "Forest":
        """Join the frames by the edges, taken in this order."""
        forest, ends = cls(poses), graph.ends.tolist()
        forest.edges = [edge for edge in order if forest.join(ends[edge][0], ends[edge][1], graph.motions[edge])]
        return forest


def solve_robustly(
    graph: PoseGraph,
    poses: np.ndarray,
    strengths: np.ndarray,
    tolerances: np.ndarray,
    locks: Sequence[int] = (),
    clash: Callable[[Forest], float] = lambda forest: 0.0,
) -> tuple[Forest, np.ndarray]:
    """Solve a graph from any start, without the edges that the others contradict.

    Args:
        graph: The measurements.
        poses: (n, 4, 4): they settle only where each group lies as a whole.
        strengths: (m,): how much each edge's vote counts.
        tolerances: (m,): the residual that a true edge may be left with.
        locks: As for `optimize`.
        clash: What else speaks against some poses, in the unit of the strengths. A lone loop that does not close
            cannot show which of its edges is false, so this decides.

    Returns:
        The groups with their poses, and which edges were used.
    """
    forest = _likeliest_forest(graph, poses, strengths, tolerances, clash)
    used = graph.residuals(forest.poses) <= tolerances
    used[forest.edges] = True

    def adjusted(edges: np.ndarray) -> tuple[np.ndarray, float]:
        poses = optimize(graph[edges], forest.poses, locks=locks, tolerance=1e-4)[0]
        return poses, np.square(graph[edges].residuals(poses) / tolerances[edges]).sum()

    # A loop may be open through drift alone. Then the edges around it can share out the gap at little cost.
    forest.poses, strain = adjusted(used)
    for edge in sorted(np.flatnonzero(~used), key=lambda edge: -strengths[edge]):
        used[edge] = True
        closed, more_strain = adjusted(used)
        if more_strain <= strain + 1:
            forest.poses, strain = closed, more_strain
        else:
            used[edge] = False
    return forest, used


def _likeliest_forest(
    graph: PoseGraph, poses: np.ndarray, strengths: np.ndarray, tolerances: np.ndarray, clash: Callable[[Forest], float]
) -> Forest:
    """Span the graph with its strongest edges, then pass over any of them without which there is less dissent."""

    def span(order: list[int]) -> tuple[Forest, np.ndarray]:
        forest = Forest.spanning(graph, poses, order)
        return forest, np.minimum(graph.residuals(forest.poses) / (_DRIFT * tolerances), 1)

    order = np.argsort(-strengths, kind="stable").tolist()
    forest, dissent = span(order)
    while (refuted := dissent == 1).any():
        least, best = dissent @ strengths + clash(forest) - _MARGIN, None
        for edge in forest.edges:
            trial = [other for other in order if other != edge] + [edge]
            rival, rival_dissent = span(trial)
            if rival_dissent[edge] < 1 or (rival_dissent == 1).sum() > refuted.sum():
                continue
            if (cost := rival_dissent @ strengths + clash(rival)) < least:
                least, best = cost, trial
        if best is None:
            break
        order, (forest, dissent) = best, span(best)
    return forest
