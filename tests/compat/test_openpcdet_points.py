"""OpenPCDet's PointNet++ modules, called as its Python calls them, against loops."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.boxes.reference import put
from voxloom.compat.extensions.openpcdet import pointnet2_batch_cuda as batched
from voxloom.compat.extensions.openpcdet import pointnet2_stack_cuda as stacked

RNG = np.random.default_rng(0)
# On a lattice, distances are exact, and many are equal or lie on a border.
POINTS, QUERIES = np.float32(RNG.integers(-4, 5, (40, 3)) / 4), np.float32(RNG.integers(-4, 5, (6, 3)) / 4)
QUERIES[4] = 9
FEATURES = np.float32(RNG.normal(size=(40, 4)))
COUNTS, QUERY_COUNTS = np.int32([24, 14, 2]), np.int32([3, 2, 1])
OWN_ROWS = [range(24)] * 3 + [range(24, 38)] * 2 + [range(38, 40)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Not Triton's interpreter: the native operators' tests run the kernels there."""
    return request.param


def zeros(device, *shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=device)


def squared(query, rows):
    return ((POINTS[list(rows)] - query) ** 2).sum(1)


def padded(hits, count, absent):
    return (hits + hits[:1] * count)[:count] if hits else [absent] + [0] * (count - 1)


def farthest(points, count, threads):
    """Each thread scans every so many rows, and then the upper half of the threads hands over to the lower."""
    chosen, reach = [0], np.full(len(points), 1e10)
    while len(chosen) < count:
        reach = np.minimum(reach, ((points - points[chosen[-1]]) ** 2).sum(1))
        best = [max(range(t, len(points), threads), key=reach.__getitem__, default=0) for t in range(threads)]
        values = [reach[row] if t < len(points) else -1 for t, row in enumerate(best)]
        pairs = list(zip(values, best))
        while half := len(pairs) // 2:
            pairs = [upper if upper[0] > lower[0] else lower for lower, upper in zip(pairs[:half], pairs[half:])]
        chosen.append(pairs[0][1])
    return chosen


def test_farthest_points(device):
    items, idx = POINTS.reshape(2, 20, 3), zeros(device, 2, 6, dtype=torch.int32)
    for module in (batched, stacked):
        module.farthest_point_sampling_wrapper(2, 20, 6, *put(device, items), None, idx.zero_())
        assert idx.tolist() == [farthest(item, 6, 16) for item in items]
    xyz, counts, wanted = put(device, POINTS, COUNTS, np.int32([6, 2, 4]))
    stacked.stack_farthest_point_sampling_wrapper(xyz, None, counts, idx.view(-1), wanted)
    spans = (0, 24, 6), (24, 38, 2), (38, 40, 4)
    assert idx.view(-1).tolist() == [a + row for a, b, count in spans for row in farthest(POINTS[a:b], count, 1024)]


def test_ball_queries_leave_out_the_border(device):
    idx = zeros(device, 6, 4, dtype=torch.int32)
    stacked.ball_query_wrapper(3, 6, 0.75, 4, *put(device, QUERIES, QUERY_COUNTS, POINTS, COUNTS), idx)
    hits = [np.flatnonzero(squared(query, rows) < 0.75**2).tolist() for query, rows in zip(QUERIES, OWN_ROWS)]
    assert idx.tolist() == [padded(found, 4, -1) for found in hits]
    clouds = put(device, QUERIES.reshape(2, 3, 3), POINTS.reshape(2, 20, 3))
    batched.ball_query_wrapper(2, 20, 3, 0.75, 4, *clouds, idx.view(2, 3, 4))
    hits = [np.flatnonzero(squared(QUERIES[q], np.arange(20) + q // 3 * 20) < 0.75**2).tolist() for q in range(6)]
    assert idx.tolist() == [padded(found, 4, 0) for found in hits]


def test_voxel_queries_scan_z_then_y_then_x(device):
    table, idx = np.full((1, 9, 9, 9), -1, np.int32), zeros(device, 6, 3, dtype=torch.int32)
    table[0][tuple(np.int32(POINTS[:, ::-1] * 4 + 4).T)] = range(40)
    cells = np.pad(np.int32(QUERIES[:, ::-1] * 4 + 4), [(0, 0), (1, 0)])
    stacked.voxel_query_wrapper(6, 9, 9, 9, 3, 0.75, 1, 2, 3, *put(device, QUERIES, POINTS, cells, table), idx)
    for query, (_, z, y, x), found in zip(QUERIES, cells, idx.tolist()):
        rows = table[0, max(z - 1, 0) : z + 2, max(y - 2, 0) : y + 3, max(x - 3, 0) : x + 4].ravel()
        assert found == padded([row for row in rows if row >= 0 and squared(query, [row]) <= 0.75**2], 3, -1)


def test_three_nearest(device):
    dist2, idx = zeros(device, 6, 3), zeros(device, 6, 3, dtype=torch.int32)
    stacked.three_nn_wrapper(*put(device, QUERIES, QUERY_COUNTS, POINTS, COUNTS), dist2, idx)
    for q, rows in enumerate(OWN_ROWS):
        pairs = [*sorted(zip(squared(QUERIES[q], rows), rows)), (np.inf, rows[0])][:3]
        assert_allclose([dist2[q].tolist(), idx[q].tolist()], np.transpose(pairs), rtol=1e-6)
    batched.three_nn_wrapper(1, 6, 40, *put(device, QUERIES[None], POINTS[None]), dist2[None], idx[None])
    for q, query in enumerate(QUERIES):
        assert list(zip(dist2[q].tolist(), idx[q].tolist())) == sorted(zip(squared(query, range(40)), range(40)))[:3]


def weighted_rows(rows, weights, seed):
    """Σ weights · FEATURES[rows] over the last axis, and the features' gradient."""
    values, gradient = np.zeros_like(seed), np.zeros_like(FEATURES)
    for i, j in np.ndindex(rows.shape):
        values[i] += weights[i, j] * FEATURES[rows[i, j]]
        gradient[rows[i, j]] += weights[i, j] * seed[i]
    return values, gradient


def test_interpolation_and_its_gradient(device):
    rng = np.random.default_rng(1)
    rows, weights, seed = rng.integers(0, 9, (6, 3), np.int32), rng.random((6, 3), np.float32), FEATURES[:6]
    values, gradient = weighted_rows(rows, weights, seed)
    x, idx, w, g, out, grad = put(device, FEATURES, rows, weights, seed, 0 * seed, 0 * FEATURES)
    stacked.three_interpolate_wrapper(x, idx, w, out)
    stacked.three_interpolate_grad_wrapper(g, idx, w, grad)
    assert_allclose(torch.cat([out, grad]).cpu(), np.vstack([values, gradient]), atol=1e-6)
    x, g, out, grad = (tensor.T[None].contiguous() for tensor in (x, g, 0 * out, 0 * grad))
    batched.three_interpolate_wrapper(1, 4, 40, 6, x, idx[None], w[None], out)
    batched.three_interpolate_grad_wrapper(1, 4, 6, 40, g, idx[None], w[None], grad)
    assert_allclose(torch.cat([out, grad], 2)[0].T.cpu(), np.vstack([values, gradient]), atol=1e-6)


def test_grouping_and_its_gradient(device):
    local, seed = np.random.default_rng(2).integers(0, 2, (6, 3), np.int32), FEATURES[:18]
    rows = local + np.int32([own[:1] for own in OWN_ROWS])
    expected = np.vstack(weighted_rows(rows.reshape(-1, 1), np.ones((18, 1)), seed))
    x, counts, idx, idx_counts, flat, g = put(device, FEATURES, COUNTS, local, QUERY_COUNTS, rows[None], seed)
    out, grad = zeros(device, 6, 4, 3), zeros(device, 40, 4)
    stacked.group_points_wrapper(3, 6, 4, 3, x, counts, idx, idx_counts, out)
    stacked.group_points_grad_wrapper(3, 6, 4, 40, 3, g.view(6, 3, 4).mT.contiguous(), idx, idx_counts, counts, grad)
    assert_allclose(torch.cat([out.mT.flatten(0, 1), grad]).cpu(), expected, atol=1e-6)
    x, g, out, grad = x.T[None].contiguous(), g.T[None].contiguous(), zeros(device, 1, 4, 18), zeros(device, 1, 4, 40)
    batched.group_points_wrapper(1, 4, 40, 6, 3, x, flat, out.view(1, 4, 6, 3))
    batched.group_points_grad_wrapper(1, 4, 40, 6, 3, g.view(1, 4, 6, 3), flat, grad)
    assert_allclose(torch.cat([out, grad], 2)[0].T.cpu(), expected, atol=1e-6)
    batched.gather_points_wrapper(1, 4, 40, 18, x, flat.view(1, 18), out.zero_())
    batched.gather_points_grad_wrapper(1, 4, 40, 18, g, flat.view(1, 18), grad.zero_())
    assert_allclose(torch.cat([out, grad], 2)[0].T.cpu(), expected, atol=1e-6)


def around(q, ball):
    return [row for row in OWN_ROWS[q] if np.linalg.norm(POINTS[row] - QUERIES[q], 2 if ball else np.inf) <= 1]


@pytest.mark.parametrize(("ball", "nsample"), [(0, -1), (1, 2)])
def test_three_nearest_among_each_querys_neighbours(device, ball, nsample):
    lists = [around(q, ball)[: nsample if nsample > 0 else None] for q in range(6)]
    centers = QUERIES[:, None] + np.float32([[0.25, 0, 0], [0, -0.5, 0]])
    clouds, start_len = put(device, POINTS, COUNTS, QUERIES, QUERY_COUNTS), zeros(device, 6, 2, dtype=torch.int32)
    total = zeros(device, 1, dtype=torch.int32)
    for room in (0, sum(map(len, lists))):
        rows = zeros(device, room, dtype=torch.int32)
        stacked.query_stacked_local_neighbor_idxs_wrapper_stack(*clouds, rows, start_len, total, 0, 1, nsample, ball)
        assert total.item() == sum(map(len, lists))
    assert [rows[start : start + length].tolist() for start, length in start_len.tolist()] == lists
    idx, dist2 = zeros(device, 6, 2, 3, dtype=torch.int32), zeros(device, 6, 2, 3)
    arguments = clouds[0], clouds[2], *put(device, centers), idx, dist2, rows, start_len, 6, 2
    stacked.query_three_nn_by_stacked_local_idxs_wrapper_stack(*arguments)
    for q, cell in np.ndindex(6, 2):
        pairs = sorted(zip(squared(centers[q, cell], lists[q]), lists[q])) or [(np.inf, -1)]
        assert_allclose([dist2[q, cell].tolist(), idx[q, cell].tolist()], np.transpose(padded(pairs, 3, 0)), rtol=1e-6)


@pytest.mark.parametrize(("ball", "first_only", "nsample", "width"), [(0, 0, -1, 2), (1, 0, 3, 4), (0, 1, 3, 4)])
def test_vector_pooling_and_its_gradient(device, monkeypatch, ball, first_only, nsample, width):
    monkeypatch.setattr("voxloom.compat.extensions.openpcdet._vector_pool._FIRST_WIDTH", 2)
    sums, offsets, counts = np.zeros((6, 8, width)), np.zeros((6, 8, 3)), np.zeros((6, 8), np.int32)
    seed, used, gradient = np.random.default_rng(3).random(sums.shape, np.float32), [], np.zeros((40, 4))
    for q in range(6):
        for row in around(q, ball):
            cell = min(int(np.floor(POINTS[row] - QUERIES[q] + 1) @ (4, 2, 1)), 7)
            if counts[q].sum() != nsample and not (first_only and counts[q, cell]):
                sums[q, cell] += FEATURES[row].reshape(-1, width).sum(0)
                offsets[q, cell] += POINTS[row] - QUERIES[q]
                counts[q, cell] += 1
                used.append([row, q, cell])
    for row, q, cell in used:
        gradient[row] += np.resize(seed[q, cell], 4) / counts[q, cell]
    inputs = put(device, POINTS, COUNTS, FEATURES, QUERIES, QUERY_COUNTS)
    outputs = zeros(device, 6, 8 * width), zeros(device, 6, 24), zeros(device, 6, 8, dtype=torch.int32)
    for room in (1, len(used)):
        triples, options = zeros(device, room, 3, dtype=torch.int32), (1.0, True, room, nsample, ball, first_only)
        assert stacked.vector_pool_wrapper(*inputs, *outputs, triples, 2, 2, 2, *options) == len(used)
    grad = zeros(device, 40, 4)
    stacked.vector_pool_grad_wrapper(*put(device, seed.reshape(6, -1)), outputs[2], triples, grad)
    for found, expected in zip((*outputs, triples, grad), (sums, offsets, counts, used, gradient)):
        assert_allclose(found.cpu().ravel(), np.ravel(expected), atol=1e-6)
