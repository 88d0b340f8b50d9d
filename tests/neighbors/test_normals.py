import numpy as np
import pytest

import voxloom as vl
from tests.neighbors import reference
from tests.neighbors.reference import KINDS, cloud, get, on_x, put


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


@pytest.mark.parametrize("kind", KINDS)
def test_each_fit_takes_exactly_the_nearest_points(device, interpreted, monkeypatch, kind):
    if interpreted and kind != "lattice":
        pytest.skip("too slow in the interpreter")
    monkeypatch.setattr("voxloom.neighbors.cuda.nearest.LONGEST_LIST", 280)
    monkeypatch.setattr("voxloom.neighbors.cpu.normals._BLOCK_PAIRS", 9000)
    rng = np.random.default_rng(KINDS.index(kind))
    cases = [(1, 1, np.inf), (5, 90, np.inf), (16, 1, 0.5), (20, 3, np.inf), (255, 1, np.inf), (10**9, 1, 0.5)]
    for k, clouds, reach in cases[-1:] * interpreted + cases * (not interpreted) + [(300, 2, np.inf), (300, 1, 1.1)]:
        points = cloud(kind, 700, rng, np.float64 if kind == "holes" else np.float32)
        batch = rng.integers(0, clouds, 700) * -(2**40)
        p, labels = put(device, points, batch if clouds > 1 else None)
        normals = get(vl.estimate_normals(p, k=k, max_distance=reach, batch=labels)).astype(np.float64)
        rows = reference.knn(points, points, min(k, 700), batch, batch, reach)[0]
        finite = np.isfinite(points).all(1)
        taken, normals = rows[finite, :, None] >= 0, normals[finite]
        near = np.where(taken, points[rows[finite]], 0).astype(np.float64)
        near = np.where(taken, near - near.sum(1, keepdims=True) / taken.sum(1, keepdims=True), 0)
        spreads = np.linalg.eigvalsh(near.swapaxes(1, 2) @ near)
        np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, rtol=1e-6)
        excess = np.square(near @ normals[..., None]).sum((1, 2)) - spreads[:, 0]
        assert (excess <= 1e-5 * spreads[:, 1] + 1e-9 * spreads[:, 2] + 1e-20).all(), (k, clouds, reach)


def test_a_heap_of_copies_beside_a_plane(device, interpreted):
    copies = 20 if interpreted else 200_000
    points = np.concatenate([cloud("plane", 12, np.random.default_rng(0)), np.zeros((copies, 3), np.float32)])
    normals = get(vl.estimate_normals(*put(device, points), k=8))
    assert (np.linalg.norm(normals, axis=1) > 0.999).all() and abs((normals * points).sum(1)).max() < 1e-5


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


@pytest.mark.parametrize("viewpoint", [(0, 0), "up", (0, 0, np.nan), (0, 0, 1e300), np.zeros((2, 3)), 1])
def test_a_bad_viewpoint_is_explained(viewpoint):
    with pytest.raises(ValueError, match="viewpoint"):
        vl.estimate_normals(on_x([0, 1, 2]), viewpoint=viewpoint)
