"""Single steps against finite differences, evaluation against brute force, and the pose-graph matrix."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import voxloom as vl
from tests.registration import reference, scenes
from tests.registration.reference import METHODS, WEIGHTED_METHODS, WEIGHTS, on
from voxloom.frameworks import framework_of
from voxloom.registration import evaluate, information_matrix, step
from voxloom.registration.correspondences import Matcher
from voxloom.registration.surface import Surface, to_host

POSE = scenes.pose((3, -2, 5), (0.1, 0.2, -0.1))


def problem(count=200, dtype=np.float64):
    """Two random clouds that roughly agree under POSE, and correspondences with gaps and repeats."""
    random = np.random.default_rng(0)

    def cloud(points, **attributes):
        normals = random.normal(size=points.shape)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        arrays = {"normals": normals.astype(dtype), "colors": random.random(points.shape).astype(dtype)}
        return vl.PointCloud(points.astype(dtype), **arrays, attributes=attributes)

    target = cloud(random.normal(size=(150, 3)) + 2, color_gradients=random.normal(size=(150, 3)).astype(dtype))
    rows = random.integers(0, 150, count)
    source = cloud(0.98 * target.points[rows] + random.normal(0, 0.1, (count, 3)))
    return source, target, np.where(random.random(count) < 0.2, -1, rows)


def expected(method, source, target, rows, weight=np.ones_like):
    def wide(cloud):
        arrays = {name: getattr(cloud, name).astype(float) for name in ("points", "normals", "colors")}
        return replace(cloud, **arrays)

    return reference.step(
        method, wide(source).select(rows >= 0).transform(POSE), wide(target).select(rows[rows >= 0]), weight
    )


def take(device, source, target, rows, **options):
    return step(on(device, source), on(device, target), on(device, rows), init=POSE, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-4)])
@pytest.mark.parametrize("method", METHODS)
def test_step_matches_finite_differences(device, interpreted, method, dtype, tolerance):
    source, target, rows = problem(200 if interpreted else 40000, dtype)
    update, residual = expected(method, source, target, rows)
    found = take(device, source, target, rows, method=method)
    assert_allclose(reference.euler_matrix(found.pose), update, atol=tolerance)
    assert_allclose(found.T_target_source, update @ POSE, atol=tolerance)
    assert found.residual == pytest.approx(residual, rel=tolerance)
    assert found.inliers == (rows >= 0).sum()


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("method", WEIGHTED_METHODS)
def test_robust_weights(device, interpreted, method, name):
    if interpreted and method != "colored" and name != "cauchy":
        pytest.skip("one row and one column of the table are enough in the interpreter")
    source, target, rows = problem()
    update, residual = expected(method, source, target, rows, lambda r: WEIGHTS[name](r, 0.3))
    found = take(device, source, target, rows, method=method, robust=(name, 0.3))
    assert_allclose(found.T_target_source, update @ POSE, atol=1e-8)
    assert (found.residual, found.inliers) == (pytest.approx(residual), (rows >= 0).sum())


@pytest.mark.parametrize(
    ("shape", "weight"),
    [
        (2, np.ones_like),
        (0, lambda r: 2 / (r**2 + 2 * 0.09)),
        (-3, lambda r: WEIGHTS["generalized"](r, 0.3, -3)),
        (-np.inf, lambda r: np.exp(-(r**2) / 0.18)),
    ],
)
def test_generalized_weight_at_its_limits(device, shape, weight):
    source, target, rows = problem()
    found = take(device, source, target, rows, method="point_to_plane", robust=("generalized", 0.3, shape))
    assert_allclose(
        found.T_target_source, expected("point_to_plane", source, target, rows, weight)[0] @ POSE, atol=1e-8
    )


def test_normals_count_at_unit_length(device):
    source, target, rows = problem()
    lengths = np.geomspace(1e-200, 1e200, 150)[:, None]
    lengths[7] = 0
    found = take(
        device, replace(source, normals=3 * source.normals), replace(target, normals=lengths * target.normals), rows
    )
    update = expected("gicp", source, target, np.where(rows == 7, -1, rows))[0]
    assert_allclose(found.T_target_source, update @ POSE, atol=1e-8)


def test_sums_that_overflow_are_refused():
    with pytest.raises(ValueError, match="step: the sums over the matched pairs are not finite"):
        step(np.eye(3) * 1e200, np.eye(3), np.arange(3), method="point_to_point")


def test_automatic_scale_discounts_wrong_pairs():
    points = np.random.default_rng(0).normal(size=(500, 3))
    rows = np.r_[np.arange(400), np.zeros(100, int)]
    plain, robust = (step(points, points + 0.01, rows, method="point_to_point", robust=r) for r in (None, "auto"))
    assert np.abs(robust.pose - (0, 0, 0, 0.01, 0.01, 0.01)).max() < 1e-4 < np.abs(plain.pose[:3]).max()


@pytest.mark.parametrize("unit", [1e-4, 1e3])
def test_colour_gradients_of_a_ramp(device, unit):
    flat, slope = np.random.default_rng(0).uniform(-1, 1, (40, 3)) * (1, 1, 0), np.array([0.3, -0.2, 0])
    points, normals = scenes.moved(scenes.TILT, flat) * unit, np.tile(scenes.TILT[:3, 2], (40, 1))
    points[0] *= 100  # alone, and so without a gradient
    arrays = [on(device, array) for array in (points, flat @ slope, normals)]
    surface = Surface(*map(framework_of(arrays[0]).to_buffer, arrays))
    shading = to_host(surface.fit_color_gradients(8, 2 * unit, ridge=1e-12))
    assert_allclose(shading[1:, :3] * unit, np.tile(scenes.TILT[:3, :3] @ slope, (39, 1)), atol=1e-8)
    assert_array_equal(shading[0, :3], 0)
    assert_array_equal(shading[:, 3], flat @ slope)


@pytest.mark.parametrize("method", METHODS)
def test_pivot_makes_the_step_independent_of_the_origin(method):
    source, target, rows = problem()
    far = [replace(cloud, points=cloud.points + scenes.UTM) for cloud in (source, target)]
    near = step(source, target, rows, method=method)
    assert_allclose(step(*far, rows, method=method, pivot=scenes.UTM).pose, near.pose, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_pairs_that_are_not_finite_are_skipped(method):
    source, target, rows = problem()
    rows[:2], kept = (5, 6), np.where((rows == 6) | (np.arange(200) < 2), -1, rows)
    clean = step(source, target, kept, method=method)
    source.points[0], target.points[6] = np.nan, np.inf
    assert_allclose(step(source, target, rows, method=method).pose, clean.pose, atol=1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_step_without_pairs_stays_put(device, method):
    source, target, _ = problem(10)
    for ours, theirs in [(source, target), (source.select([]), target), (source, target.select([]))]:
        found = take(device, ours, theirs, np.full(len(ours), -1), method=method)
        assert (found.pose.tolist(), found.residual, found.inliers) == ([0] * 6, 0, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_evaluate_matches_brute_force(device, dtype):
    source, target, _ = problem(30, dtype)
    target = target.select(slice(60))
    source.points[3] = target.points[4] = np.nan
    distances = np.linalg.norm(scenes.moved(POSE, source.points)[:, None] - target.points, axis=2)
    distances = np.nan_to_num(distances, nan=np.inf)
    near = distances.min(1) <= 0.3
    found = evaluate(on(device, source), on(device, target), 0.3, T_target_source=POSE)
    assert_array_equal(found.correspondences.cpu(), np.where(near, distances.argmin(1), -1))
    assert found.fitness == near.sum() / 29
    assert found.rmse == pytest.approx(np.sqrt(np.mean(distances.min(1)[near] ** 2)))


@pytest.mark.parametrize("types", [(np.float32, np.float32), (np.float64, np.float32), (np.float32, np.float64)])
@pytest.mark.parametrize("count", [1, 17, 64, 130, 1100, 9000])
def test_ties_go_to_the_lowest_row_in_trees_of_every_shape(compiled, count, types):
    random = np.random.default_rng(count)
    source, target = (random.integers(0, 12, (rows, 3)).astype(kind) for rows, kind in zip((333, count), types))
    source[::50], target[5::40] = np.inf, np.nan
    squares = np.nan_to_num(np.square(source[:, None] - target).sum(2), nan=np.inf, posinf=np.inf)
    for gate in (1, 3, np.inf):
        near = np.isfinite(squares.min(1)) & (squares.min(1) <= gate**2)
        found = evaluate(on(compiled, source), on(compiled, target), gate).correspondences
        assert_array_equal(found.cpu(), np.where(near, squares.argmin(1), -1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_earlier_searches_never_change_a_match(dtype):
    random = np.random.default_rng(0)
    source, target = random.uniform(-1.3, 1.3, (500, 3)).astype(dtype), random.uniform(-1, 1, (700, 3)).astype(dtype)
    target[600:], source[9] = target[:100], np.nan
    match, pose = Matcher(Surface(source), Surface(target)), np.eye(4)
    for size in 10 ** random.uniform(-5, -0.5, 40):
        pose, gate = scenes.pose(*random.normal(0, size, (2, 3))) @ pose, random.choice([0.1, 0.12, 0.3, np.inf])
        distances = np.linalg.norm(scenes.moved(pose, source).astype(dtype)[:, None] - target, axis=2)
        assert_array_equal(match(pose, gate**2), np.where(distances.min(1) <= gate, distances.argmin(1), -1))


def test_copies_of_one_point_match_the_first(compiled):
    copies = on(compiled, np.ones((200_000, 3), np.float32))
    assert not evaluate(copies, copies, 1).correspondences.any()


def test_evaluate_is_inclusive_and_takes_the_lowest_row(device):
    source, target = on(device, np.zeros((1, 3))), on(device, np.array([[0, 2.0, 0], [1, 0, 0], [-1, 0, 0]]))
    assert evaluate(source, target, 1).correspondences.tolist() == [1]
    for found in (evaluate(source, target, 0.99), evaluate(source, target[:0], 1), evaluate(source[:0], target, 1)):
        assert (found.fitness, found.rmse) == (0, np.inf)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_pair_at_exactly_the_limit_is_matched(device, interpreted, dtype):
    for offset in np.random.default_rng(0).random((4 if interpreted else 40, 1, 3)).astype(dtype):
        clouds, distance = (on(device, 0 * offset), on(device, offset)), np.sqrt(sum(np.square(offset[0])))
        assert evaluate(*clouds, float(distance)).correspondences.tolist() == [0]
        assert evaluate(*clouds, float(np.nextafter(distance, dtype(0)))).correspondences.tolist() == [-1]


def test_information_matrix(device):
    _, target, rows = problem()
    G = [np.hstack([np.cross(np.eye(3), q).T, np.eye(3)]) for q in target.points[rows[rows >= 0]]]
    assert_allclose(information_matrix(on(device, target), on(device, rows)), sum(g.T @ g for g in G), atol=1e-9)


@pytest.mark.parametrize(
    ("rows", "error", "text"),
    [
        (np.array([0, 3, 1]), ValueError, r"correspondences\[1\] is 3, but the target has 3 rows"),
        (np.array([0, -2, 1]), ValueError, "is -2"),
        (np.array([0, 2**32, 1]), ValueError, "is 4294967296"),
        (np.array([0, 1]), ValueError, "has 2 rows, but source has 3"),
        (np.zeros(3), TypeError, "has type float64"),
    ],
)
def test_bad_correspondences_are_refused(device, rows, error, text):
    with pytest.raises(error, match=text):
        step(on(device, np.eye(3)), on(device, np.eye(3)), on(device, rows))
