"""Scenes that leave motions free, and scenes that only seem to."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import voxloom as vl
from tests.registration import scenes
from tests.registration.reference import METHODS, on

AXES = np.eye(6)


def assert_free(result, directions, tolerance=0.03):
    assert result.status == "degenerate"
    assert_allclose(np.linalg.norm(result.weak_directions, axis=1), 1)
    assert result.weak_directions.shape == np.shape(directions)
    assert_allclose(*(np.linalg.pinv(rows) @ rows for rows in (result.weak_directions, directions)), atol=tolerance)


@pytest.mark.parametrize("method", ["point_to_plane", "symmetric", "gicp"])
@pytest.mark.parametrize("voxel_size", ["auto", None])
def test_exact_plane(compiled, method, voxel_size):
    plane = np.random.default_rng(0).uniform(-1, 1, (2000, 3)) * (1, 1, 0)
    source = plane + np.array([0.04, 0.03, 0.01])
    result = vl.register(on(compiled, source), on(compiled, plane), method=method, voxel_size=voxel_size)
    assert_allclose(result.T_target_source, scenes.pose(shift=(0, 0, -0.01)), atol=2e-5 if method == "gicp" else 1e-7)
    assert result.status == "degenerate"
    assert_allclose(result.weak_directions, AXES[[3, 4, 2]], atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_bare_wall(method):
    wall = scenes.wall(3000)
    clouds = (replace(cloud, colors=np.full((3000, 3), 0.5)) for cloud in wall[:2])
    result, (across, up, normal) = vl.register(*clouds, method=method), scenes.TILT[:3, :3].T
    assert_free(result, np.array([[0, 0, 0, *across], [0, 0, 0, *up], [*normal, 0, 0, 0]]))
    assert_allclose(result.T_target_source[:3, 3], normal * (normal @ wall.truth[:3, 3]), atol=1e-3)


@pytest.mark.parametrize("method", ["point_to_point", "point_to_plane", "gicp"])
@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1000, 0), (1, scenes.UTM)])
def test_corridor_in_any_unit_and_place(method, factor, offset):
    source, target = (cloud.points * factor + offset for cloud in scenes.corridor()[:2])
    result = vl.register(source, target, method=method)
    assert_free(result, AXES[[3]])
    shift = (scenes.moved(result.T_target_source, source) - source).mean(0) / factor
    assert_allclose(shift, (0, 0.02, -0.01), atol=0.01 if method == "point_to_point" else 2e-3)


@pytest.mark.parametrize("scanner", [(32, 1024, 0.01), (16, 1800, 0.01), (64, 512, 0.02)])
def test_rings_of_a_scanner_do_not_hide_a_corridor(compiled, scanner):
    assert_free(vl.register(*(on(compiled, cloud) for cloud in scenes.scanned_corridor(*scanner)[:2])), AXES[[3]], 0.15)


@pytest.mark.parametrize("scanner", [(16, 1800, 0.01), (32, 900, 0.02), (64, 700, 0.01)])
def test_rings_do_not_drag_a_true_start_back_along_a_corridor(scanner):
    pair = scenes.scanned_corridor(*scanner, scenes.pose(shift=(0.1, 0.02, 0)))
    result = vl.register(*pair[:2], init=pair.truth)
    assert result.status == "degenerate" and result.T_target_source[0, 3] == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize(("noise", "pillars"), [(0.02, 0.1), (0.02, 0.15), (0.04, 0.15)])
def test_pillars_that_noise_all_but_hides_fix_the_pose_or_leave_it_free(noise, pillars):
    pair = scenes.scanned_corridor(32, 900, noise, scenes.pose(shift=(0.1, 0.02, 0)), pillars)
    result = vl.register(*pair[:2])
    if result.status == "converged":
        assert pair.gap(result.T_target_source) < 0.02
    else:
        assert_free(result, AXES[[3]], 0.15)


def test_pipe_may_slide_and_turn():
    random = np.random.default_rng(0)
    angles, heights = random.uniform(0, 2 * np.pi, (2, 4000)), random.uniform(-2, 2, (2, 4000))
    source, target = np.stack([np.cos(angles) + 3, np.sin(angles), heights], -1)
    result = vl.register(source - np.array([0.03, 0, 0]), target)
    assert_free(result, np.array([AXES[5], [0, 0, 1, 0, -3, 0]]))
    assert_allclose(result.T_target_source, scenes.pose(shift=(0.03, 0, 0)), atol=3e-3)


def test_locked_axis_is_not_weak():
    assert vl.register(*scenes.corridor()[:2], lock="x").status == "converged"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("voxel_size", ["auto", None])
@pytest.mark.parametrize(
    "positions", [[0], [0, 1], np.linspace(0, 1, 100), [1] * 50], ids=["one", "two", "line", "same"]
)
def test_points_that_span_no_surface(compiled, method, voxel_size, positions):
    points = np.outer(positions, (1.0, 2, 3))
    clouds = (on(compiled, vl.PointCloud(p, colors=0 * p)) for p in (points + 0.01, points))
    result = vl.register(*clouds, method=method, voxel_size=voxel_size)
    assert result.status == "degenerate" and np.isfinite(result.weak_directions).all()
    assert np.isfinite(result.T_target_source).all() and np.linalg.det(result.T_target_source) == pytest.approx(1)


@pytest.mark.parametrize("method", ["point_to_point", "gicp"])
@pytest.mark.parametrize("count", [1, 2, 50])
def test_a_room_against_points_on_a_line(compiled, method, count):
    line = on(compiled, np.outer(np.linspace(1, 0, count), (2.0, 1, 0)))
    room = on(compiled, scenes.room(1500).source.points)
    assert (
        vl.register(room, line, method=method).status == vl.register(line, room, method=method).status == "degenerate"
    )


def test_a_few_posts_on_a_field_fix_the_pose():
    random, clouds = np.random.default_rng(0), []
    for _ in range(2):
        angles, places = random.uniform(0, 2 * np.pi, 120), np.tile([(6, 5), (-7, 2), (1, -8)], (40, 1))
        posts = np.c_[places + 0.2 * np.c_[np.cos(angles), np.sin(angles)], random.uniform(0.5, 2, 120)]
        clouds.append(np.r_[random.uniform(-10, 10, (12000, 3)) * (1, 1, 0.001), posts])
    pair = scenes.paired(*clouds, scenes.pose(shift=(0.7, 0.5, 0)))
    result = vl.register(*pair[:2])
    assert result.status != "degenerate" and pair.error(result.T_target_source)[0] < 0.05


def test_point_to_point_needs_no_surfaces():
    truth, random = scenes.pose((0, 0, 5), (0.1, 0.05, 0)), np.random.default_rng(0)
    outline = random.uniform(-1, 1, (2, 1000, 3)) * (1, 1, 0)
    outline *= (3, 2, 0) / np.abs(outline).max(2, keepdims=True)
    for source, target in (outline, [random.uniform(-1, 1, (8, 3))] * 2):
        pair = scenes.paired(source, target, truth)
        result = vl.register(*pair[:2], method="point_to_point", max_iterations=100)
        assert result.status == "converged" and pair.error(result.T_target_source)[0] < 0.01


def test_a_volume_of_points_is_not_degenerate():
    points = np.random.default_rng(0).random((3000, 3))
    pair = scenes.paired(points, points, scenes.pose((2, 3, 4), (0.03, 0.02, 0.01)))
    result = vl.register(*pair[:2])
    assert result.status == "converged" and pair.error(result.T_target_source)[0] < 1e-5


def test_the_ends_of_a_corridor_fix_nothing():
    source, target = (cloud.points for cloud in scenes.corridor()[:2])
    assert_free(vl.register(source - np.array([2, 0, 0]), target), AXES[[3]])
