import numpy as np
import pytest
import torch

import voxloom as vl
from tests.neighbors import reference
from tests.neighbors.reference import cloud, get, on_x, put


@pytest.mark.parametrize(
    ("count", "power", "batched"), [(30, 0, False), (30, 1, True), (3000, 2, False), (9, 2.5, False)]
)
def test_interpolation_is_a_weighted_mean(device, interpreted, count, power, batched):
    rng = np.random.default_rng(0)
    count = min(count, 18) if interpreted else count
    points, queries = cloud("holes", count, rng, np.float64), cloud("holes", 12, rng, np.float64)
    features = rng.random((count, 5))
    batch, query_batch = (rng.integers(0, 2, count), rng.integers(0, 3, 12)) if batched else (None, None)
    indices, distances = reference.knn(queries, points, 3, query_batch, batch)
    weights = np.where(indices >= 0, distances**-power, 0)
    expected = (weights[..., None] * features[indices]).sum(1) / np.maximum(weights.sum(1, keepdims=True), 1e-300)
    *arrays, pb, qb = put(device, points, features, queries, batch, query_batch)
    np.testing.assert_allclose(get(vl.interpolate(*arrays, power=power, batch=pb, query_batch=qb)), expected)


def test_a_query_on_a_point_takes_its_features(device):
    points, features, queries = (t.requires_grad_() for t in put(device, on_x([0, 3]), [[10.0], [40]], on_x([0, 1])))
    result = vl.interpolate(points, features, queries)
    result.sum().backward()
    np.testing.assert_allclose(get(result), [[10], [20]])
    np.testing.assert_allclose(get(features.grad), [[5 / 3], [1 / 3]])
    assert points.grad is None and queries.grad is None


def test_one_value_per_point():
    np.testing.assert_allclose(vl.interpolate(on_x([0, 3]), np.float32([10, 40]), on_x([0, 1])), [10, 20], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "label"), [(np.uint8, 255), (np.int64, 2**62 + 1)])
def test_labels_are_copied_and_never_averaged(device, dtype, label):
    arrays = put(device, on_x([0, 3]), np.array([7, label], dtype), on_x([1, 2]))
    copied = vl.interpolate(*arrays, k=1)
    assert copied.tolist() == [7, label] and copied.dtype == arrays[1].dtype
    with pytest.raises(TypeError, match="k=1"):
        vl.interpolate(*arrays)


def test_a_point_without_weight_passes_on_no_nan(device):
    arrays = put(device, on_x([0, 0, 3]), np.float32([[1], [3], [np.nan]]), on_x([0]))
    assert vl.interpolate(*arrays).tolist() == [[2]]


@pytest.mark.parametrize(("count", "asked"), [(0, 2), (2, 0)])
def test_no_neighbour_gives_zero(device, count, asked):
    arrays = put(device, on_x([0] * count), np.ones((count, 4), np.float16), on_x([0] * asked))
    result = vl.interpolate(*arrays)
    assert result.dtype == torch.float16 and result.tolist() == [[0] * 4] * asked


def test_features_have_first_and_second_derivatives():
    points, features, queries = torch.rand(3, 6, 3, dtype=torch.float64, generator=torch.manual_seed(0))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: vl.interpolate(points, x, queries) ** 2, features.requires_grad_())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": np.ones((2, 1))}, "2 rows"),
        ({"features": np.ones((3, 1, 1))}, r"shape \(3, 1, 1\)"),
        ({"power": -1}, "power is -1"),
        ({"batch": np.zeros(3, int)}, "both, or neither"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        vl.interpolate(**{"points": on_x([0, 1, 2]), "features": np.ones((3, 1)), "queries": on_x([0]), **options})
