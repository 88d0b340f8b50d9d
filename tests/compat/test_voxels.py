"""The voxel drop-ins against their documented rules, written out as loops."""

import pickle

import numpy as np
import pytest
import torch

from tests.voxel import reference
from voxloom.compat.cumm import tensorview
from voxloom.compat.mmcv.ops.voxels import DynamicScatter, Voxelization, dynamic_scatter, voxelization
from voxloom.compat.open3d.ml._voxel_pooling import voxel_pooling_grad
from voxloom.compat.open3d.ml.torch.layers import VoxelPooling
from voxloom.compat.open3d.ml.torch.ops import ragged_to_dense, voxel_pooling, voxelize
from voxloom.compat.spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id
from voxloom.compat.spconv.utils import Point2VoxelCPU3d

SIZE, BOX, SHAPE = [0.5, 0.25, 1], [-1, -0.5, -1, 1, 1, 1], (4, 6, 2)


def scan():
    rows = np.random.default_rng(0).normal(0, 0.5, (150, 4)).astype("float32")
    rows[:3, :3] = BOX[:3], BOX[3:], (0, np.nan, 0)
    return rows


def expected_voxels(max_voxels):
    rows = scan()
    fields = reference.voxelize(rows[:, :3], rows, SIZE, 3, max_voxels, origin=BOX[:3], shape=SHAPE, first_seen=True)
    return fields["features"], fields["coords"][:, ::-1], fields["counts"], fields["inverse"]


def assert_all_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.cpu().numpy(), wanted)


def on_axis(xs, device="cpu"):
    return torch.nn.functional.pad(torch.tensor(xs, device=device)[:, None], (0, 2))


def test_mmcv_hard_voxelisation(device):
    layer, points = Voxelization(SIZE, BOX, 3, (10, 100)), torch.tensor(scan(), device=device, requires_grad=True)
    assert_all_equal(layer(points), expected_voxels(10)[:3])
    assert_all_equal(layer.eval()(points), expected_voxels(100)[:3])
    assert layer.grid_size.tolist() == list(SHAPE) and layer.pcd_shape == [1, 6, 4] and "max_voxels" in repr(layer)


def test_mmcv_dynamic_voxelisation(device):
    expected = np.full((150, 3), -1)
    for cell, rows in reference.members(scan()[:, :3], SIZE, BOX[:3], shape=SHAPE).items():
        expected[rows] = cell[:0:-1]
    coors = voxelization(torch.tensor(scan(), device=device), SIZE, BOX, -1, -1)
    assert coors.dtype == torch.int32 and coors.tolist() == expected.tolist()


@pytest.mark.parametrize("max_points", [-1, 3])
def test_mmcv_voxelisation_compiles(max_points):
    layer, points = Voxelization(SIZE, BOX, max_points), torch.tensor(scan())
    torch.testing.assert_close(torch.compile(layer, backend="eager")(points), layer(points), rtol=0, atol=0)


@pytest.mark.parametrize(("axes", "low"), [(3, 0), (4, -1)])
@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_mmcv_dynamic_scatter(device, reduce, axes, low):
    torch.manual_seed(0)
    coors = torch.randint(low, 2, (80, axes), dtype=torch.int32).to(device)
    feats = (torch.randn(80, 2) - 2).to(device).requires_grad_()
    cells = sorted({tuple(row) for row in coors.tolist() if min(row) >= 0})
    function = {"max": torch.amax, "mean": torch.mean, "sum": torch.sum}[reduce]
    expected = torch.stack([function(feats[(coors == coors.new_tensor(cell)).all(1)], 0) for cell in cells])
    layer = DynamicScatter(SIZE, BOX, reduce == "mean")
    merged, merged_coors = dynamic_scatter(feats, coors, "sum") if reduce == "sum" else layer(feats, coors)
    assert merged_coors.dtype == torch.int32 and merged_coors.tolist() == list(map(list, cells))
    torch.testing.assert_close(merged, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), feats)[0] for y in (merged, expected)))


def test_spconv_voxelisers(device):
    generator = pickle.loads(pickle.dumps(PointToVoxel(SIZE, BOX, 4, 10, 3, device)))
    results = generator.generate_voxel_with_id(torch.tensor(scan(), device=device))
    assert_all_equal(results, expected_voxels(10))
    assert_all_equal(
        Point2VoxelCPU3d(SIZE, BOX, 4, 10, 3).point_to_voxel(tensorview.from_numpy(scan())), expected_voxels(10)[:3]
    )
    labels = gather_features_by_pc_voxel_id(torch.arange(10, device=device) + 5, results[3], 4)
    assert labels.tolist() == (expected_voxels(10)[3] + 5).tolist()


def test_spconv_pads_with_the_true_mean(device):
    points = on_axis([0.5, 1.25, 1.75], device)
    voxels = PointToVoxel([1, 1, 1], [0, 0, 0, 2, 1, 1], 3, 5, 3, device)(points, empty_mean=True)[0]
    assert voxels[:, :, 0].tolist() == [[0.5, 0.5, 0.5], [1.25, 1.75, 1.5]]


def test_spconv_pads_half_types_without_overflow(device):
    points = torch.full((40, 3), 3000, dtype=torch.float16, device=device)
    voxels = PointToVoxel([4000] * 3, [0] * 3 + [4000] * 3, 3, 1, 50, device)(points, empty_mean=True)[0]
    assert voxels.dtype == torch.float16 and voxels.tolist() == [[[3000] * 3] * 50]


@pytest.mark.parametrize("xs", [[], [np.nan, np.inf, -np.inf]])
def test_no_voxels(device, xs):
    points = on_axis(xs, device)
    shapes = [result.shape for result in PointToVoxel(SIZE, BOX, 3, 5, 2, device)(points, empty_mean=True)]
    assert shapes == [(0, 2, 3), (0, 3), (0,)]
    coors = voxelization(points, SIZE, BOX, -1)
    assert coors.tolist() == [[-1] * 3] * len(xs)
    assert [result.shape for result in (*dynamic_scatter(points, coors), *VoxelPooling()(points, points, 1))] == [
        (0, 3)
    ] * 4
    lists = voxelize(points, torch.tensor([0, len(xs)]), 1, 0, 2)
    assert [result.tolist() for result in lists] == [[], [], [0], [0, 0]]
    assert ragged_to_dense(*lists[1:3], 2, -1).shape == (0, 2)


def test_a_crowded_voxel_has_an_exact_mean(device, interpreted):
    ones = torch.ones(2100 if interpreted else 70_000, 3, dtype=torch.float16, device=device)
    assert voxel_pooling(ones, ones, 1).pooled_features.tolist() == [[1] * 3]
    assert dynamic_scatter(ones, ones.int(), "mean")[0].tolist() == [[1] * 3]


def test_open3d_multiplies_by_the_reciprocal(device):
    pooled = VoxelPooling()(on_axis([1.3], device), torch.ones(1, 1, device=device), torch.tensor(0.1))
    assert pooled.pooled_positions[0, 0].item() == pytest.approx(1.35)


def test_open3d_maximum_starts_from_zero(device):
    features = torch.tensor([[-3, 2, -torch.inf], [-1, 1, -torch.inf]], device=device, requires_grad=True)
    merged = voxel_pooling(on_axis([0.1, 0.2], device), features, 1.0, "center", "max").pooled_features
    assert merged.tolist() == [[0, 2, 0]]
    assert torch.autograd.grad(merged.sum(), features)[0].tolist() == [[0, 1, 0], [0, 0, 0]]


def test_open3d_integer_means_truncate_towards_zero(device):
    features = torch.tensor([[-3, 3], [0, 0]], dtype=torch.int32, device=device)
    merged = voxel_pooling(on_axis([0.1, 0.2], device), features, 1.0).pooled_features
    assert merged.dtype == torch.int32 and merged.tolist() == [[-1, 1]]


@pytest.mark.parametrize("position_fn", ["average", "center"])
@pytest.mark.parametrize("feature_fn", ["average", "nearest_neighbor", "max"])
def test_open3d_gradient_rows_come_in_any_order(position_fn, feature_fn):
    torch.manual_seed(0)
    points, features = torch.tensor(scan()[:, :3]), torch.randn(150, 2, requires_grad=True)
    positions, merged = voxel_pooling(points, features, 0.5, position_fn, feature_fn)
    gradient, order = torch.randn_like(merged), torch.randperm(len(merged))
    spread = voxel_pooling_grad(points, features, 0.5, positions[order], gradient[order], "average", feature_fn)
    torch.testing.assert_close(spread, torch.autograd.grad(merged, features, gradient)[0])


def test_open3d_gradient_survives_a_mean_that_rounds_into_the_next_cell(device):
    points, gradient = on_axis([0.3] * 6 + [0.25], device), torch.tensor([[6.0], [7.0]], device=device)
    given = on_axis([0.29999998, 0.25], device)
    assert voxel_pooling_grad(points, points[:, :1], 0.1, given, gradient).ravel().tolist() == [1] * 6 + [7]
    for xs, cause in (([0.25, 5.0], "no occupied voxel"), ([0.25, 0.26], "shares its voxel")):
        with pytest.raises(ValueError, match=cause):
            voxel_pooling_grad(points, points[:, :1], 0.1, on_axis(xs, device), gradient)


def test_open3d_keeps_points_on_the_upper_border_apart(device):
    points = torch.tensor([[2, 0.5], [0.5, 1.5], [0.5, 2], [2.1, 0], [0.5, 0.5]], device=device)
    result = voxelize(points, torch.tensor([0, 4, 4, 5]), torch.ones(2), torch.zeros(2), torch.full((2,), 2.0))
    assert_all_equal(result, [[[2, 0], [0, 1], [0, 2], [0, 0]], [0, 1, 2, 4], [0, 1, 2, 3, 4], [0, 3, 3, 4]])


def test_open3d_caps_and_padding(device):
    points = on_axis([2.5, 0.5, 1.5, 0.1, 0.2, 1.5], device)
    result = voxelize(points, torch.tensor([0, 5, 6], device=device), [1], [0], [9], 2, 2)
    assert_all_equal(result, [[[0, 0, 0], [1, 0, 0], [1, 0, 0]], [1, 3, 2, 5], [0, 2, 3, 4], [0, 2, 3]])
    assert ragged_to_dense(*result[1:3], torch.tensor(2), torch.tensor(-1)).tolist() == [[1, 3], [2, -1], [5, -1]]


POINTS, SPLITS = torch.ones(4, 3), torch.tensor([0, 4])


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: voxel_pooling(POINTS, POINTS, 0.0), "voxel_size"),
        (lambda: voxel_pooling(POINTS, POINTS, 1e-10), "2\\*\\*31"),
        (lambda: voxel_pooling(POINTS, POINTS, 1.0, "max"), "position_fn"),
        (lambda: voxel_pooling(POINTS, POINTS, 1.0, "center", "center"), "feature_fn"),
        (lambda: voxelize(POINTS, SPLITS + 1, 1, 0, 2), "row_splits"),
        (lambda: voxelize(POINTS, SPLITS[:0], 1, 0, 2), "row_splits"),
        (lambda: voxelize(POINTS, torch.tensor([0, 3, 2, 4]), 1, 0, 2), "row_splits"),
        (lambda: voxelize(torch.ones(4, 9), SPLITS, 1, 0, 2), "1 to 8"),
        (lambda: ragged_to_dense(POINTS, SPLITS * 2, 2, POINTS[0]), "row_splits"),
        (lambda: ragged_to_dense(POINTS, SPLITS, 2, torch.ones(2)), "default_value"),
        (lambda: ragged_to_dense(POINTS, SPLITS, 2**31 - 1, POINTS[0]), "out_col_size"),
        (lambda: voxelization(POINTS[:, :2], SIZE, BOX), "3 columns"),
        (lambda: voxelization(POINTS, SIZE, BOX[:5]), "both corners"),
        (lambda: ragged_to_dense(POINTS, SPLITS, SPLITS, POINTS[0]), "out_col_size"),
        (lambda: Voxelization(SIZE, BOX, 3, (10,)), "pair"),
        (lambda: dynamic_scatter(POINTS, POINTS.long() << 40), "2\\*\\*31"),
        (lambda: PointToVoxel(SIZE, BOX, 4, 10, 3)(POINTS), "num_point_features"),
        (lambda: gather_features_by_pc_voxel_id(POINTS, SPLITS), "4 voxels"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(ValueError, match=text):
        call()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: voxel_pooling(POINTS, POINTS, None), "voxel_size"),
        (lambda: voxel_pooling(POINTS, None, 1), "features"),
        (lambda: voxelize(POINTS, SPLITS, 1, "0", 2), "points_range_min"),
        (lambda: ragged_to_dense(POINTS, SPLITS, torch.tensor(2.5), POINTS[0]), "out_col_size"),
        (lambda: Point2VoxelCPU3d(SIZE, BOX, 3, 10, 3).point_to_voxel(POINTS), "NumPy"),
        (lambda: gather_features_by_pc_voxel_id(POINTS, torch.ones(5, dtype=torch.uint8)), "uint8"),
    ],
)
def test_arguments_of_the_wrong_type(call, text):
    with pytest.raises(TypeError, match=text):
        call()
