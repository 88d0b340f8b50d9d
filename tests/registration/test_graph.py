"""The pose graph, against SciPy's least squares and known poses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from tests.registration.scenes import pose
from voxloom.registration.graph import PoseGraph, optimize, solve_robustly


def ring(count, reach=2, noise=0.002, seed=0):
    """Frames round a circle, each measured against the next few, and their true poses."""
    random, angles = np.random.default_rng(seed), np.arange(count) * 2 * np.pi / count
    places = count / 6 * np.c_[np.cos(angles), np.sin(angles), 0 * angles]
    truth = np.array([pose(random.uniform(-180, 180, 3), place) for place in places])
    ends = np.array([((node + step) % count, node) for step in range(1, reach + 1) for node in range(count)])
    jitter = [pose(random.normal(0, 50 * noise, 3), random.normal(0, noise, 3)) for _ in ends]
    rows = random.normal(size=(len(ends), 30, 6))
    motions = jitter @ np.linalg.inv(truth[ends[:, 1]]) @ truth[ends[:, 0]]
    return PoseGraph(ends, motions, rows.swapaxes(1, 2) @ rows), truth


def relative(poses):
    return np.linalg.inv(poses[0]) @ poses


def solved(graph, strengths=None):
    count, ones = graph.ends.max() + 1, np.ones(len(graph.ends))
    return solve_robustly(graph, np.tile(np.eye(4), (count, 1, 1)), ones if strengths is None else strengths, ones / 70)


def test_finds_the_least_squares_poses():
    graph, truth = ring(5, noise=0.02)
    roots = np.linalg.cholesky(graph.information).swapaxes(1, 2)

    def poses_of(values):
        return truth @ np.array([np.eye(4), *(pose(row[:3], row[3:]) for row in values.reshape(-1, 6))])

    def residuals(values):
        poses = poses_of(values)
        left = np.linalg.inv(poses[graph.ends[:, 1]]) @ poses[graph.ends[:, 0]] @ np.linalg.inv(graph.motions)
        return (roots @ np.c_[Rotation.from_matrix(left[:, :3, :3]).as_rotvec(), left[:, :3, 3]][..., None]).ravel()

    expected = poses_of(least_squares(residuals, np.zeros(24), xtol=1e-14, ftol=1e-14).x)
    start = poses_of(np.random.default_rng(1).normal(0, (15, 15, 15, 0.3, 0.3, 0.3), (4, 6)))
    assert_allclose(relative(optimize(graph, start)[0]), relative(expected), atol=1e-5)


def test_locked_axes_stay():
    graph, truth = ring(6, noise=0.02)
    poses = optimize(graph, truth, locks=(0, 1, 5))[0]
    assert_allclose(poses[:, 2], truth[:, 2], atol=1e-12)
    assert graph.costs(poses).sum() < 0.95 * graph.costs(truth).sum()


@pytest.mark.parametrize("wrong", [pose((0, 0, 90)), pose((0, 0, 179.9)), pose(shift=(1, 0, 0))])
@pytest.mark.parametrize("false", [[0], [15], [3, 8, 17]])
def test_false_edges_are_dropped_even_if_they_are_the_strongest(false, wrong):
    graph, truth = ring(12)
    graph.motions[false] = wrong @ graph.motions[false]
    is_false = np.isin(range(24), false)
    forest, used = solved(graph, 1 + 0.4 * is_false)
    assert_array_equal(used, ~is_false)
    assert_allclose(relative(forest.poses), relative(truth), atol=0.03)


def test_a_long_loop_is_closed_despite_its_drift():
    graph, truth = ring(60, reach=1)
    forest, used = solved(graph)
    assert used.all() and graph.residuals(forest.poses).max() < 0.003
    assert_allclose(relative(forest.poses), relative(truth), atol=0.3)


def test_groups_that_nothing_joins_are_solved_apart():
    graph, truth = ring(8, reach=1)
    forest, used = solved(graph[np.array([0, 1, 4, 5, 6])])
    assert used.all() and forest.groups.tolist() == [0, 0, 0, 3, 4, 4, 4, 4]
    assert_allclose(relative(forest.poses[4:]), relative(truth[4:]), atol=0.03)
