import numpy as np
import pytest

import voxloom as vl
from tests.neighbors import reference
from tests.neighbors.reference import cloud, get, on_x, put


@pytest.mark.parametrize("batched", [False, True])
def test_normals_are_the_least_eigenvectors(device, interpreted, monkeypatch, batched):
    monkeypatch.setattr("voxloom.neighbors.cuda.normals._CHUNK_PAIRS", 120 if batched else 2**25)
    rng, (count, k, reach) = np.random.default_rng(0), (18, 8, 9.0) if interpreted else (900, 20, 0.6)
    points = cloud("holes", count, rng, np.float64)
    batch = rng.integers(0, 2, count) if batched else None
    p, labels = put(device, points, batch)
    normals = get(vl.estimate_normals(p, k=k, max_distance=reach, batch=labels))
    finite = np.isfinite(points).all(1)
    assert np.isnan(normals[~finite]).all()
    np.testing.assert_allclose(np.linalg.norm(normals[finite], axis=1), 1)
    for normal, rows in zip(normals, reference.knn(points, points, k, batch, batch, reach)[0]):
        if (rows >= 0).sum() > 2:
            expected = np.linalg.eigh(np.cov(points[rows[rows >= 0]].T))[1][:, 0]
            np.testing.assert_allclose(normal, expected * np.sign(expected[abs(expected).argmax()]), atol=1e-9)


def test_a_far_plane_keeps_its_normal_and_faces_the_viewpoint(device):
    flat, normal = np.random.default_rng(0).random((8, 2)), np.array([-0.3, 0.5, 1]) / 1.34**0.5
    points = np.column_stack([flat, flat @ [0.3, -0.5]]) + np.array([5e5, 4e6, 100])
    sides = np.array([1, -1] * 4)[:, None]
    p, eyes = put(device, points, points + sides * normal)
    np.testing.assert_allclose(get(vl.estimate_normals(p, viewpoint=(5e5, 4e6, 0))), [-normal] * 8, atol=1e-5)
    np.testing.assert_allclose(get(vl.estimate_normals(p, viewpoint=eyes)), sides * normal, atol=1e-5)


@pytest.mark.parametrize("steps", [[], [1], [1, 1, 1], [0, 1], [0, 1, 3]])
def test_neighbours_that_span_no_plane_give_unit_vectors(device, steps):
    direction = np.float32([1, 2, -2])
    normals = get(vl.estimate_normals(*put(device, np.float32(steps)[:, None] * direction)))
    assert normals.shape == (len(steps), 3) and normals.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, rtol=1e-6)
    assert len(set(steps)) < 2 or abs(normals @ direction).max() < 1e-5


@pytest.mark.parametrize("viewpoint", [(0, 0), "up", (0, 0, np.nan), np.zeros((2, 3)), 1])
def test_a_bad_viewpoint_is_explained(viewpoint):
    with pytest.raises(ValueError, match="viewpoint"):
        vl.estimate_normals(on_x([0, 1, 2]), viewpoint=viewpoint)
