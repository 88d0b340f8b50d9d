"""mmcv's point operators, against its rules written out as loops."""

import numpy as np
import pytest
import torch

from tests.neighbors import reference
from tests.neighbors.reference import cloud, get, on_x, put, sample_in_rounds
from voxloom.compat.mmcv import ops


def clouds(kind, items, size, seed=0, dtype=np.float32):
    return cloud(kind, items * size, np.random.default_rng(seed), dtype).reshape(items, size, 3)


def sample_like_mmcv(squared, count):
    """Each thread keeps the first best of its points; pairs of threads then merge, the lower one winning ties."""
    size = len(squared)
    threads, reach, chosen = min(2 ** int(np.log2(size)), 1024), np.full(size, 1e10, squared.dtype), [0]
    while len(chosen) < count:
        reach = np.minimum(reach, squared[chosen[-1]])
        best = np.array([t + threads * reach[t::threads].argmax() for t in range(threads)])
        while len(best) > 1:
            low, high = np.split(best, 2)
            best = np.where(reach[high] > reach[low], high, low)
        chosen.append(int(best[0]))
    return chosen


def ball_like_mmcv(low, high, count, points, centres, absent=0):
    rows = []
    for squared in reference.squared_distances(centres, points):
        hits = np.flatnonzero((squared == 0) | ((squared >= low**2) & (squared < high**2))).tolist()
        rows.append((hits + hits[:1] * count)[:count] if hits else [absent] + [0] * (count - 1))
    return rows


@pytest.mark.parametrize("size", [18, 2100])
def test_three_nn_and_knn_search_each_item(device, interpreted, monkeypatch, size):
    if interpreted and size > 18:
        monkeypatch.setattr("voxloom.neighbors.cuda.nearest.SCAN_UP_TO", 0)
        size = 18
    source, target = clouds("lattice", 3, size), clouds("lattice", 3, 5, seed=1)
    indices, distances = (np.stack(part) for part in zip(*(reference.knn(*pair, 3) for pair in zip(target, source))))
    s, t = (tensor.mT.contiguous().mT.requires_grad_() for tensor in put(device, source, target))
    dist, idx = ops.three_nn(t, s)
    assert idx.dtype == torch.int32 and idx.tolist() == indices.tolist() and not dist.requires_grad
    np.testing.assert_allclose(get(dist), distances, rtol=1e-6)
    assert ops.knn(3, s.mT, t.mT, True).tolist() == indices.transpose(0, 2, 1).tolist()


@pytest.mark.parametrize(("dtype", "spare"), [(torch.float16, np.inf), (torch.float64, 1e20)])
def test_spare_slots_hold_index_zero(device, dtype, spare):
    source = put(device, on_x([0, 3])[None])[0].to(dtype)
    dist, idx = ops.three_nn(source[:, 1:], source)
    assert dist.dtype == dtype and dist.tolist() == [[[0, 3, spare]]] and idx.tolist() == [[[1, 0, 0]]]
    assert ops.knn(3, source).tolist() == [[[0, 1], [1, 0], [0, 0]]]


@pytest.mark.parametrize(("kind", "size", "count"), [("lattice", 23, 12), ("copies", 20, 9), ("lattice", 1100, 12)])
def test_sampling_breaks_ties_as_mmcv_does(device, interpreted, kind, size, count):
    points = clouds(kind, 2, size)
    squared = reference.squared_distances(points, points)
    expected = [sample_like_mmcv(matrix, count) for matrix in squared]
    p, d = put(device, points, squared)
    for chosen in (ops.furthest_point_sample(p, count), ops.furthest_point_sample_with_dist(d, count)):
        assert chosen.dtype == torch.int32 and chosen.tolist() == expected


def test_sampling_of_large_items(device, monkeypatch):
    sample_in_rounds(monkeypatch)
    points = clouds("lattice", 2, 21)
    expected = [sample_like_mmcv(matrix, 4) for matrix in reference.squared_distances(points, points)]
    assert ops.furthest_point_sample(*put(device, points), 4).tolist() == expected


def test_sampling_repeats_zero_and_caps_distances(device):
    assert ops.furthest_point_sample(*put(device, on_x([0, 1, 1])[None]), 4).tolist() == [[0, 2, 0, 0]]
    assert ops.furthest_point_sample(*put(device, on_x([0, 9e5, 2e5])[None]), 2).tolist() == [[0, 2]]


@pytest.mark.parametrize(("low", "high", "count"), [(0, 0.5, 4), (0.5, 1.0, 40)])
def test_ball_query(device, low, high, count):
    points, centres = clouds("lattice", 2, 150), clouds("lattice", 2, 3, seed=1)
    centres[1, 2] = 9
    expected = [ball_like_mmcv(low, high, count, *pair) for pair in zip(points, centres)]
    found = ops.ball_query(low, high, count, *put(device, points, centres))
    assert found.dtype == torch.int32 and found.tolist() == expected


def test_stacked_ball_query_and_grouping(device):
    (points,), (centres,) = clouds("lattice", 1, 60), clouds("lattice", 1, 5, seed=1)
    p, c, counts, centre_counts = put(device, points, centres, np.int32([25, 0, 35]), np.int32([2, 1, 2]))
    found = ops.ball_query(0.7, 1, 3, p, c, counts, centre_counts)
    parts = [(points[:25], centres[:2]), (points[:0], centres[2:3]), (points[25:], centres[3:])]
    assert found.tolist() == [row for part in parts for row in ball_like_mmcv(0, 1, 3, *part, absent=-1)]
    past_the_first_item = ops.grouping_operation(p, found * 0 + 25, counts, centre_counts)
    assert past_the_first_item[..., 0].tolist() == [[0, 0, 0]] * 3 + [points[50].tolist()] * 2
    expected = points[get(found) + np.array([0, 0, 0, 25, 25])[:, None]] * (get(found) >= 0)[..., None]
    expected[2] = 0  # its item is empty
    assert ops.grouping_operation(p, found, counts, centre_counts).tolist() == expected.transpose(0, 2, 1).tolist()


def test_gathers_and_their_gradients_equal_indexing(device):
    rng = np.random.default_rng(0)
    features, indices, weight = put(
        device, rng.random((2, 7, 4)), rng.integers(0, 7, (2, 5, 3), np.int32), rng.random((2, 5, 3))
    )
    features = features.mT.requires_grad_()
    grouped = torch.stack([item[:, rows.long()] for item, rows in zip(features, indices)])
    for result, expected in [
        (ops.grouping_operation(features, indices), grouped),
        (ops.gather_points(features, indices[..., 1]), grouped[..., 1]),
        (ops.three_interpolate(features, indices, weight.requires_grad_()), (grouped * weight[:, None]).sum(3)),
    ]:
        assert result.is_contiguous()
        torch.testing.assert_close(result, expected)
        gradients = [
            torch.autograd.grad(y.square().sum(), [features, weight], retain_graph=True, allow_unused=True)
            for y in (result, expected)
        ]
        torch.testing.assert_close(gradients[0][0], gradients[1][0])
        assert gradients[0][1] is None


def test_narrow_indices_and_no_channels(device):
    features, indices = put(device, np.arange(300.0).reshape(1, 1, 300), np.int8([[127, 50]]))
    assert ops.gather_points(features, indices).tolist() == [[[127, 50]]]
    assert ops.gather_points(features[:, :0], indices).shape == (1, 0, 2)


def test_an_item_without_finite_points_samples_index_zero(device):
    assert ops.furthest_point_sample(*put(device, on_x([np.nan] * 3)[None]), 2).tolist() == [[0, 0]]


def test_operators_import_from_their_own_modules():
    from voxloom.compat.mmcv.ops.knn import knn

    assert knn is ops.knn and callable(knn)


def test_grouping_layers():
    points, features = torch.tensor(on_x([0, 1, 2, 5])[None]), torch.tensor([[[10.0, 11, 12, 15]]])
    layer = ops.QueryAndGroup(2.0, 3, normalize_xyz=True, return_grouped_xyz=True, return_grouped_idx=True)
    grouped, positions, indices = layer(points, points[:, 2:], features)
    assert indices.tolist() == [[[1, 2, 1], [3, 3, 3]]] and positions[0, 0].tolist() == [[1, 2, 1], [5, 5, 5]]
    assert grouped[0, ::3].tolist() == [[[-0.5, 0, -0.5], [0, 0, 0]], [[11, 12, 11], [15, 15, 15]]]
    assert ops.QueryAndGroup(None, 2, use_xyz=False)(points, points[:, 3:], features).tolist() == [[[[15, 12]]]]
    assert ops.GroupAll()(points, None, features)[0, ::3].tolist() == [[[0, 1, 2, 5]], [[10, 11, 12, 15]]]
    assert ops.GroupAll(use_xyz=False)(points, None).shape == (1, 3, 1, 4)


def test_uniform_sampling_pads_with_every_member():
    torch.manual_seed(0)
    points = torch.tensor(on_x([5, 0, 1, 2])[None])
    layer = ops.QueryAndGroup(1.5, 60, uniform_sample=True, return_unique_cnt=True, return_grouped_idx=True)
    _, sizes, indices = layer(points, points[:, 2:3])
    assert sizes.tolist() == [[3]] and indices[0, 0, :3].tolist() == [1, 2, 3]
    assert set(indices[0, 0, 3:].tolist()) == {1, 2, 3}


def test_points_sampler_joins_its_ranges():
    points, features = clouds("uniform", 1, 20), clouds("uniform", 1, 20, seed=1) * 9
    joined = np.concatenate([points, features], 2)[0]
    by_features, by_position = (((x[:, None] - x) ** 2).sum(2) for x in (joined, joined[:, :3]))
    expected = sample_like_mmcv(by_features[:8, :8], 3)
    expected += [8 + row for matrix in (by_features, by_position) for row in sample_like_mmcv(matrix[8:, 8:], 4)]
    sampler = ops.PointsSampler([3, 4], ["F-FPS", "FS"], [8, -1])
    assert sampler(torch.tensor(points), torch.tensor(features).mT).tolist() == [expected]


@pytest.mark.parametrize(("items", "asked"), [(0, 2), (2, 0)])
def test_empty_batches_and_queries(device, items, asked):
    points, centres = put(device, clouds("uniform", items, 4), clouds("uniform", items, asked))
    assert ops.QueryAndGroup(1.0, 5)(points, centres).shape == (items, 3, asked, 5)
    assert ops.three_nn(centres, points)[1].shape == (items, asked, 3)
    assert ops.furthest_point_sample(points, asked).shape == (items, asked)


@pytest.mark.gpu
def test_many_small_clouds_take_one_search():
    (points,) = put("cuda", clouds("uniform", 32, 1024))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.three_nn(points, points), ops.furthest_point_sample(points, 9), ops.ball_query(0, 1, 9, points, points)
        torch.cuda.synchronize()
    ours = {event.key: event.count for event in profile.key_averages() if event.key.startswith("_")}
    assert ours == {"_search": 1, "_sample": 1, "_scan": 1}


XYZ, COUNTS = torch.zeros(2, 4, 3), torch.tensor([3, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.three_nn(XYZ[:1], XYZ), r"shape \(2, N, 3\)"),
        (lambda: ops.knn(0, XYZ), "k is 0"),
        (lambda: ops.ball_query(1, 1, 4, XYZ, XYZ), "smaller"),
        (lambda: ops.ball_query(0, 1, 2**30, XYZ, XYZ), "limit is"),
        (lambda: ops.ball_query(0, 1, 4, XYZ[0], XYZ[0], COUNTS), "or neither"),
        (lambda: ops.ball_query(0, 1, 4, XYZ[0], XYZ[0], COUNTS, COUNTS), "add up"),
        (lambda: ops.gather_points(XYZ, torch.tensor([[0], [3]])), "from 0 to 2"),
        (lambda: ops.gather_points(XYZ, torch.tensor([[0], [-1]])), "from 0 to 2"),
        (lambda: ops.three_interpolate(XYZ, XYZ.int(), XYZ[:, :2]), "weights has shape"),
        (lambda: ops.three_interpolate(XYZ, XYZ[..., :0].int(), XYZ[..., :0]), "at least one"),
        (lambda: ops.furthest_point_sample(XYZ[:, :0], 1), "empty"),
        (lambda: ops.furthest_point_sample_with_dist(XYZ, 1), r"\(B, 4, 4\)"),
        (lambda: ops.PointsSampler([1], ["FPS"]), "Choose one of"),
        (lambda: ops.PointsSampler([1], ["FS"])(XYZ, None), "features is None"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
