"""Descriptors and the graph of matches, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from tests.registration import scenes
from tests.registration.reference import on
from voxloom.frameworks import framework_of
from voxloom.registration import features, fpfh, rigid, search
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.surface import to_host


def buffer(device, array):
    tensor = on(device, np.ascontiguousarray(array))
    return framework_of(tensor).to_buffer(tensor)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def reference_fpfh(points, normals, radius, most):
    distances, simple = cdist(points, points), np.zeros((len(points), 33))
    lists = [[j for j in np.argsort(row, kind="stable")[1:most] if row[j] <= radius] for row in distances]
    for i, others in enumerate(lists):
        for j in others:
            d, u, n = unit(points[j] - points[i]), normals[i], normals[j]
            if abs(u @ d) < abs(n @ d):
                d, u, n = -d, n, u
            v = unit(np.cross(d, u))
            angles = np.array([np.arctan2(np.cross(u, v) @ n, u @ n) / np.pi, v @ n, u @ d])
            simple[i, (5.5 * (angles + 1)).astype(int) + np.array([0, 11, 22])] += 100 / len(others)
    around = np.array([distances[i, others] ** -2 @ simple[others] for i, others in enumerate(lists)])
    return simple + 300 * around / np.maximum(around.sum(1, keepdims=True), 1e-30)


@pytest.mark.parametrize(("dtype", "radius", "most"), [(np.float64, 3.0, None), (np.float32, np.inf, 7)])
def test_fpfh_follows_the_paper(device, dtype, radius, most):
    points, normals = np.random.default_rng(0).normal(size=(2, 40, 3))
    points[0] += 50
    points, normals = points.astype(dtype), unit(normals).astype(dtype)
    found = fpfh(on(device, points), on(device, normals), radius, max_neighbors=most)
    assert to_host(found).shape == (40, 33) and found.dtype == on(device, points).dtype
    assert_allclose(to_host(found), reference_fpfh(points, normals, radius, most), atol=1e-3)


def test_fpfh_skips_what_is_not_finite_and_takes_empty_clouds():
    points, normals = np.random.default_rng(0).normal(size=(2, 30, 3))
    points[0, 1], normals[1, 2] = np.inf, np.nan
    found = fpfh(points, unit(normals), 2)
    assert_array_equal(found[:2], 0)
    assert_allclose(found[2:], reference_fpfh(points[2:], unit(normals[2:]), 2, 100), atol=1e-9)
    assert fpfh(points[:0], normals[:0], 1).shape == (0, 33)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"radius": 0}, "radius is 0"),
        ({"radius": np.inf, "max_neighbors": None}, "radius is inf"),
        ({"max_neighbors": 0}, "max_neighbors is 0"),
        ({"normals": np.ones((2, 3))}, "normals has 2 rows"),
    ],
)
def test_fpfh_refuses_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        fpfh(**{"points": np.eye(3), "normals": np.eye(3), "radius": 1, **options})


def reference_descriptor(point, normal, others, their_normals, radius):
    offsets = (others - point) / radius
    lengths = np.linalg.norm(offsets, axis=1)
    offsets, their_normals, lengths = offsets[lengths < 1], their_normals[lengths < 1], lengths[lengths < 1]
    normal = normal * np.sign(offsets @ normal @ (1 - lengths**2))
    slants, sines = (
        np.abs((unit(offsets) * their_normals).sum(1)),
        np.linalg.norm(np.cross(their_normals, normal), axis=1),
    )
    angles = (unit(offsets) @ normal + 0.6) / 1.6, slants, sines
    bins = [np.interp(x, (np.arange(n) + 0.5) / n, hot) for x, n in zip(angles, features.BINS) for hot in np.eye(n)]
    shells = [np.interp(lengths, (0.25, 0.55, 0.85), hot) * np.minimum(4 - 4 * lengths, 1) for hot in np.eye(3)]
    histogram = np.ravel(shells @ np.transpose(bins))
    return np.sqrt(histogram / histogram.sum())


@pytest.mark.parametrize("place", [np.zeros(3, np.float32), scenes.UTM])
def test_shell_histograms(device, place):
    random = np.random.default_rng(0)
    points, others = (random.normal(size=(count, 3)).astype(place.dtype) + place for count in (5, 70))
    normals, theirs = (unit(random.normal(size=(count, 3))).astype(place.dtype) for count in (5, 70))
    near = cdist(points, others) < 2.5
    arrays = points, normals, others, theirs, np.nonzero(near)[1], np.r_[0, near.sum(1).cumsum()]
    (found,) = features._shell_histograms(*(buffer(device, array) for array in arrays), radius=2.5)
    expected = [reference_descriptor(p, n, others, theirs, 2.5) for p, n in zip(points, normals)]
    assert_allclose(to_host(found) ** 2, np.square(expected), atol=1e-6)


def test_descriptors_do_not_depend_on_the_frame(compiled):
    points = scenes.figurine(6000).target.points
    turned = scenes.pose((100, 40, -70), (1, 2, 3))
    here, there = (Pyramid(buffer(compiled, p)) for p in (points, scenes.moved(turned, points)))
    rows = to_host(features.nearest_features(*(features.describe(cloud, 0.004) for cloud in (here, there))))
    ours, theirs = scenes.moved(turned, to_host(here.at(0.004).points)), to_host(there.at(0.004).points)
    assert (np.linalg.norm(ours - theirs[rows.astype(int)], axis=1) < 0.008).mean() > 0.5


@pytest.mark.parametrize(("dtype", "channels", "rows"), [(np.float32, 5, 70), (np.float64, 3, 1)])
def test_nearest_features_takes_the_lowest_of_equal_rows(device, dtype, channels, rows):
    random = np.random.default_rng(0)
    queries, table = (random.normal(size=(count, channels)).astype(dtype) for count in (37, rows))
    found = features.nearest_features(buffer(device, queries), buffer(device, np.r_[table, table]))
    assert_array_equal(to_host(found), cdist(queries, table).argmin(1))


def test_consistent_matches_rank_partners_by_common_neighbours(device):
    random, count = np.random.default_rng(0), 70
    p, q = random.uniform(-6, 6, (2, count, 3))
    n, m = unit(random.normal(size=(2, count, 3)))
    q[::4], m[::4] = p[::4, ::-1], -n[::4, ::-1]
    d, e = p[:, None] - p, q[:, None] - q
    length = np.sqrt((d * d + e * e).sum(2) / 2) + 1e-30
    graph = (abs((d * d - e * e).sum(2)) < 2 * length) & (length > 2) & (abs(abs(n @ n.T) - abs(m @ m.T)) < 0.3)
    graph &= abs(abs((d * n).sum(2)) - abs((e * m).sum(2))) < 0.3 * length
    graph = (graph & graph.T).astype(int)
    expected = -np.sort(-graph * ((graph @ graph + 1) * count - 1 - np.arange(count)))[:, :6]
    table = buffer(device, np.c_[p, n, q, m].T.astype(np.float32))
    assert_array_equal(to_host(search._consistent_matches(table, slack=0.3, partners=6)[0]), expected)


def test_flat_matches_give_a_rotation_and_no_mirror():
    flat = np.random.default_rng(0).normal(size=(5, 20, 3)) * (1, 1, 0) + scenes.UTM
    truth = scenes.pose((170, 20, 60), (1, 2, 3))
    poses = rigid.fit(flat, scenes.moved(truth, flat))
    assert_allclose(poses[:, :3, :3], np.broadcast_to(truth[:3, :3], (5, 3, 3)), atol=1e-8)
    assert_allclose(scenes.moved(poses[0], flat[0]), scenes.moved(truth, flat[0]), atol=1e-6, rtol=0)
