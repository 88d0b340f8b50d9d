"""The searches of the Open3D drop-in, against Open3D's own."""

import inspect

import numpy as np
import open3d.ml.torch as theirs
import pytest
import torch

import voxloom.compat.open3d.ml.torch as ours
from tests.neighbors.reference import cloud

SPLITS = {
    "points_row_splits": torch.tensor([0, 150, 150, 155, 400]),
    "queries_row_splits": torch.tensor([0, 30, 35, 40, 60]),
}


def clouds(kind, dtype=np.float32):
    rng = np.random.default_rng(0)
    points = cloud(kind, 400, rng, dtype)
    return torch.tensor(points), torch.tensor(np.concatenate([points[:20], cloud(kind, 40, rng, dtype)]))


def assert_same(found, expected, ordered=False):
    assert found._fields == expected._fields
    assert torch.equal(found.neighbors_row_splits, expected.neighbors_row_splits)
    owners = torch.repeat_interleave(expected.neighbors_row_splits.diff())
    orders = [slice(None) if ordered else np.lexsort((result.neighbors_index, owners)) for result in (found, expected)]
    for name in ("neighbors_index", "neighbors_distance"):
        a, b = getattr(found, name), getattr(expected, name)
        torch.testing.assert_close(*((a[orders[0]], b[orders[1]]) if len(b) else (a, b)))


@pytest.mark.parametrize("metric", ["L1", "L2"])
@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize(("k", "dtype", "index_dtype"), [(8, np.float32, torch.int32), (200, np.float64, torch.int64)])
def test_knn_search(metric, ignore, k, dtype, index_dtype):
    layers = [side.layers.KNNSearch(metric, ignore, True, index_dtype) for side in (ours, theirs)]
    assert_same(*(layer(*clouds("uniform", dtype), k, **SPLITS) for layer in layers), ordered=True)


@pytest.mark.parametrize("metric", ["L1", "L2", "Linf"])
@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize(("kind", "splits"), [("uniform", SPLITS), ("lattice", {})])
def test_fixed_radius_search(metric, ignore, kind, splits):
    layers = [side.layers.FixedRadiusSearch(metric, ignore, return_distances=ignore) for side in (ours, theirs)]
    assert_same(*(layer(*clouds(kind), 0.5, **splits) for layer in layers))


@pytest.mark.parametrize("metric", ["L1", "L2"])
@pytest.mark.parametrize("flags", [(False, True, False), (True, True, True)])
@pytest.mark.parametrize("kind", ["uniform", "lattice"])
def test_radius_search(metric, flags, kind):
    radii = torch.tensor([0.5, 1, 0, 0.3] * 15)
    assert_same(*(side.layers.RadiusSearch(metric, *flags)(*clouds(kind), radii, **SPLITS) for side in (ours, theirs)))


def test_operators_take_a_hash_table_and_ragged_tensors():
    (points, queries), results = clouds("uniform"), []
    for side in (ours, theirs):
        table = side.ops.build_spatial_hash_table(points, 0.4, SPLITS["points_row_splits"], 1 / 32)
        results.append(side.ops.fixed_radius_search(points, queries, 0.4, **SPLITS, **table._asdict(), index_dtype=4))
    assert_same(*results)
    ragged = map(ours.classes.RaggedTensor.from_row_splits, (points, queries), SPLITS.values())
    assert_same(ours.layers.FixedRadiusSearch(index_dtype=torch.int64)(*ragged, torch.tensor(0.4)), results[1])


@pytest.mark.parametrize(("count", "asked"), [(0, 3), (3, 0)])
def test_empty_clouds(count, asked):
    points, queries = torch.zeros(count, 3), torch.zeros(asked, 3)
    for name, extent in [("KNNSearch", 2), ("FixedRadiusSearch", 1.0), ("RadiusSearch", torch.ones(asked))]:
        assert_same(*(getattr(side.layers, name)()(points, queries, extent) for side in (ours, theirs)))


@pytest.mark.parametrize("size", [2, 100])
def test_three_nn_and_interpolation(size):
    points, queries = (array.reshape(4, -1, 3) for array in clouds("lattice"))
    points, generator = points[:, :size].contiguous(), torch.manual_seed(0)
    features, weights, gradient = (
        torch.rand(shape, generator=generator) for shape in [(4, 5, size), (4, 15, 3), (4, 5, 15)]
    )
    results = []
    for ops in (ours.ops, theirs.ops):
        found = ops.three_nn(query_pts=queries, data_pts=points)
        mixed = ops.three_interpolate(features, found.idx, weights)
        results.append([found.dist, found.idx, mixed, ops.three_interpolate_grad(gradient, found.idx, weights, size)])
    torch.testing.assert_close(*results)


def test_parameters_have_open3ds_names():
    names = "knn_search fixed_radius_search radius_search build_spatial_hash_table three_nn three_interpolate_grad"
    pairs = [[getattr(side.ops, name) for side in (ours, theirs)] for name in names.split()]
    for name in ("KNNSearch", "FixedRadiusSearch", "RadiusSearch"):
        classes = [getattr(side.layers, name) for side in (ours, theirs)]
        pairs += [classes, [layer.forward for layer in classes]]
    for mine, original in pairs:
        assert list(inspect.signature(mine).parameters) == list(inspect.signature(original).parameters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points_row_splits": torch.tensor([0, 500])}, "rise from 0"),
        ({"points_row_splits": torch.tensor([0, 401, 400])}, "rise from 0"),
        ({"points_row_splits": torch.tensor([0, 400])}, "Split them alike"),
        ({"radii": torch.full((60,), torch.nan)}, "radius is nan"),
        ({"radii": torch.ones(59)}, "59 rows"),
        ({"metric": "L3"}, "Choose one of"),
        ({"index_dtype": torch.int16}, "Choose one of"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        ours.ops.radius_search(*clouds("uniform"), **{"radii": torch.ones(60), **SPLITS, **options})
