"""Surveying, pooling and sampling a cloud."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.registration.reference import on
from voxloom.cloud import PointCloud
from voxloom.frameworks import framework_of
from voxloom.registration.correspondences import Level, Sample
from voxloom.registration.prepared import read_cloud
from voxloom.registration.pyramid import Pyramid
from voxloom.registration.surface import Surface, to_host


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("count", "size"),
    [(1, 0.1), (1003, 0.3), (40_000, 0.1), (140_000, 0.001), (100, 1e-6)],
    ids=["one", "few", "many", "too many to hash", "too far apart to hash"],
)
def test_pooled_points_are_the_means_of_sorted_cells(count, size, dtype):
    points, origin = np.random.default_rng(0).normal(size=(count, 4)).astype(dtype)[:, :3], np.array([0.3, -0.2, 0.1])
    cells = np.floor((points - origin.astype(dtype)) / dtype(size))
    inverse = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    means = np.stack([np.bincount(inverse, column) for column in points.T], 1) / np.bincount(inverse)[:, None]
    assert_allclose(Surface(points).pooled(size, origin).points, means.astype(dtype), rtol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("stray", [np.nan, -np.inf, -1e9, 1e30])
def test_a_stray_row_is_found_wherever_it_lies(device, stray, dtype):
    points = np.random.default_rng(0).normal(size=(2500, 3)).astype(dtype)
    points[-2, 2] = stray
    pyramid = Pyramid(read_cloud("test", "points", on(device, points))[0])
    assert_array_equal(to_host(pyramid.points), np.delete(points, -2, 0))
    assert np.abs(pyramid.center).max() < 0.15 and pyramid.radius == pytest.approx(3**0.5, rel=0.05)


def test_points_that_face_a_direction_keep_their_normals(device):
    points, normals = np.arange(12.0).reshape(4, 3), np.array([[0, 1.0, 0], [1, 0, 0], [0, -0.8, 0.6], [0, 0.6, 0.8]])
    surface = Surface(*read_cloud("test", "cloud", on(device, PointCloud(points, normals=normals))))
    facing = surface.facing(np.array([0, 1.0, 0]), 0.7)
    assert_array_equal([to_host(facing.points), to_host(facing.normals)], [points[::2], normals[::2]])


@pytest.mark.parametrize("colored", [False, True])
def test_a_sample_holds_every_so_many_pairs(device, colored):
    random = np.random.default_rng(0)
    ours, theirs, matches = random.normal(size=(1801, 10)), random.normal(size=(50, 10)), random.integers(-1, 50, 1801)

    def buffer(array):
        tensor = on(device, array.copy())
        return framework_of(tensor).to_buffer(tensor)

    surfaces = (Surface(*map(buffer, (a[:, :3], a[:, 3], a[:, 4:7], a[:, 7:]))) for a in (ours, theirs))
    sample = Sample(Level(*surfaces, 1, 1, 1), buffer(matches.astype(np.int32)), 1801, np.eye(4), colored, size=600)
    rows = np.flatnonzero((np.arange(1801) % 3 == 0) & (matches >= 0))
    ours, theirs = ours[rows].T, theirs[matches[rows]].T
    assert_array_equal([sample.points, sample.partners, sample.normals[1]], [ours[:3], theirs[:3], theirs[4:7]])
    assert_allclose(sample.cosines, np.abs((ours[4:7] * theirs[4:7]).sum(0)))
    if colored:
        assert_array_equal(sample.gradients, [ours[7:], theirs[7:]])
        assert_array_equal(sample.contrasts, theirs[3] - ours[3])
