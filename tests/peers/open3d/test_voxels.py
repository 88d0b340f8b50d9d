"""The voxel operators of the Open3D drop-in against Open3D's own."""

import numpy as np
import open3d.ml.torch as theirs
import pytest
import torch

import voxloom.compat.open3d.ml.torch as ours


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def in_order(pooled):
    """Open3D lists voxels in the order of a hash table."""
    order = np.lexsort(pooled.pooled_positions.detach().numpy().round(4).T)
    return pooled.pooled_positions.detach()[order], pooled.pooled_features[order]


@pytest.mark.parametrize("position_fn", ["average", "nearest_neighbor", "center"])
@pytest.mark.parametrize("feature_fn", ["average", "nearest_neighbor", "max"])
@pytest.mark.parametrize(
    ("positions", "dtype"), [("float32", "float32"), ("float64", "float32"), ("float32", "int32"), ("float64", "int64")]
)
def test_voxel_pooling(positions, dtype, position_fn, feature_fn):
    points = torch.randn(500, 3, dtype=getattr(torch, positions)) / 2
    features = torch.randint(-9, 5, (500, 3)).to(getattr(torch, dtype)).requires_grad_(dtype == "float32")
    results = [
        in_order(ops.voxel_pooling(points, features, 0.3, position_fn, feature_fn)) for ops in (ours.ops, theirs.ops)
    ]
    torch.testing.assert_close(*results)
    if features.requires_grad:
        gradient = torch.randn_like(results[0][1]) * (results[0][1] != 0)  # Open3D's is wrong where 0 beats a voxel
        torch.testing.assert_close(*(torch.autograd.grad(merged, features, gradient) for _, merged in results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [0, 2000])
def test_layer_on_cell_borders(dtype, count):
    points, features = torch.randint(-30, 30, (count, 3)).to(dtype) / 10, torch.randn(count, 2)
    torch.testing.assert_close(
        *(in_order(m.VoxelPooling()(points, features, 0.1)) for m in (ours.layers, theirs.layers))
    )


@pytest.mark.parametrize("caps", [(), (2,), (3, 7), (1, 0)])
@pytest.mark.parametrize(("axes", "dtype"), [(1, torch.float64), (3, torch.float32), (8, torch.float32)])
def test_voxelize(axes, dtype, caps):
    points = torch.randint(-12, 12, (600, axes)).to(dtype) / 10
    points[5, 0] = torch.nan
    box = [torch.tensor(values, dtype=dtype)[:axes] for values in ([0.1, 0.7] * 4, [-1] * 8, [1.05] * 8)]
    results = [ops.voxelize(points, torch.tensor([0, 250, 250, 600]), *box, *caps) for ops in (ours.ops, theirs.ops)]
    assert results[0]._fields == results[1]._fields
    torch.testing.assert_close(*map(tuple, results))


@pytest.mark.parametrize("width", [0, 2, 7])
@pytest.mark.parametrize(("item", "dtype"), [((), torch.int64), ((1,), torch.uint8), ((2, 3), torch.float32)])
def test_ragged_to_dense(item, dtype, width):
    arguments = (
        torch.randint(9, (9, *item)).to(dtype),
        torch.tensor([0, 4, 4, 5, 9]),
        width,
        torch.randint(9, item).to(dtype),
    )
    torch.testing.assert_close(ours.ops.ragged_to_dense(*arguments), theirs.ops.ragged_to_dense(*arguments))
