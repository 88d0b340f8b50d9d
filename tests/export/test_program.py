"""Programs of `torch.export`, against eager results on other clouds."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import voxloom as vl
import voxloom.compat.MinkowskiEngine as ME
from tests.export import networks
from tests.export.networks import Function, assert_as_eager, cloud, flat, native
from voxloom.export.operators import SCHEMAS
from voxloom.frameworks.op import OPS
from voxloom.frameworks.torch.library import schema


@pytest.mark.parametrize("kind", networks.KINDS)
def test_any_cloud(kind):
    make, wrap, clouds = networks.KINDS[kind]
    network = make()
    program = vl.export.to_program(network, wrap(*cloud(300)))
    assert program.graph_signature.user_inputs == ("features", "coords", "batch")
    run = program.module()
    for arrays in clouds():
        assert_as_eager(run(*arrays), network, wrap(*arrays))


@pytest.mark.parametrize("kind", ["unet", "spconv", "minkowski"])
def test_plain_export(kind):
    make, wrap, _ = networks.KINDS[kind]
    network, rows = (
        Function(lambda layers, *arrays: tuple(flat(layers[0](wrap(*arrays)))), make()),
        torch.export.Dim("n"),
    )
    run = torch.export.export(network, cloud(300), dynamic_shapes=(({0: rows},) * 3,)).module()
    results = run(*cloud(700, seed=3))
    assert_as_eager(results, network, *cloud(700, seed=3))
    with pytest.raises(NotImplementedError, match="no gradients"):
        results[0].sum().backward()


@pytest.mark.slow
def test_one_graph_serves_every_device(device):
    network = vl.nn.Sequential(vl.nn.SubMConv(4, 16), vl.nn.SparseMaxPool(2), vl.nn.SubMConv(16, 3)).eval()
    arrays = cloud(60, high=(4, 4, 4), seed=1)
    run = vl.export.to_program(network, native(*cloud(30))).module().to(device)
    arrays = [array.to(device) for array in arrays]
    assert_as_eager(run(*arrays), network.to(device), native(*arrays))


def test_from_points():
    network = networks.labeller()
    run = vl.export.to_program(network, networks.scan(100)).module()
    for rows in 0, 1, 500:
        assert_as_eager(run(*networks.scan(rows, 1)), network, *networks.scan(rows, 1))


def test_operators_that_onnx_lacks():
    def forward(layers, points, features):
        pillars = vl.voxelize(points, features, (1, 1, 9), max_points=3)
        voxels = vl.voxel_pool(points, features.round(), 0.5, reduce="majority", position="nearest")
        weights = vl.segment_softmax(features, voxels.inverse, voxels.counts.shape[0])
        field = ME.TensorField(features, nn.functional.pad(points, (1, 0)))
        y = layers[0](field.sparse())
        return pillars.features, voxels.points, voxels.features, weights, y.slice(field).F, layers[1](y).F

    network = Function(forward, ME.MinkowskiConvolution(4, 3, 3, dimension=3), ME.MinkowskiGlobalAvgPooling())
    run = vl.export.to_program(network, networks.scan(50)).module()
    assert_as_eager(run(*networks.scan(200, 1)), network, *networks.scan(200, 1))


def test_clouds_are_free_unless_stated():
    network, (features, coords, batch) = Function(lambda _, x: x.dense()), cloud(50)
    example = cloud(50, clouds=1)[:2]
    free, fixed = (
        vl.export.to_program(network, vl.SparseTensor(*example, shape=networks.GRID, batch_size=size)).module()
        for size in (None, 1)
    )
    assert_as_eager(free(features, coords, batch), network, native(features, coords, batch, shape=networks.GRID))
    assert free(features[:0], coords[:0], batch[:0])[0].shape == (1, 4, *networks.GRID)
    with pytest.raises(ValueError, match="batch runs from 0 to 1"):
        fixed(features, coords, batch)
    with pytest.raises(ValueError, match="more than once"):
        free(features, coords * 0, batch)


@pytest.mark.parametrize("size", [None, 1])
def test_a_moved_copied_or_derived_example_states_its_clouds_as_before(size):
    example = vl.SparseTensor(*cloud(50, clouds=1)[:2], batch_size=size)
    pruned = example.prune(example.features[:, 0] > 0)
    for other in example.to("meta"), copy.deepcopy(example), example.pad(60), pruned, vl.sparse_pool(example, 2):
        assert other.sites._states_clouds is (size is not None)


def test_a_saved_program_still_runs():
    """It is `SubMConv(1, 1, 3, ndim=1)` of ones and no bias, then `SparseMaxPool(2)`. Never make it again."""
    script = f"""
import torch, voxloom.export
run = torch.export.load({str(Path(__file__).with_name("v1.pt2"))!r}).module()
coords = torch.tensor([[0], [1], [5]], dtype=torch.int32)
print([x.tolist() for x in run(torch.tensor([[2.0], [20.0], [200.0]]), coords, 0 * coords[:, 0])])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == "[[[22.0], [200.0]], [[0], [2]], [0, 0]]"


def test_stored_operators_keep_their_schemas():
    """Saved programs depend on these: a line may be added, and never changed."""
    schemas = [str(getattr(torch.ops.voxloom_v1, name).default._schema) for name in SCHEMAS]
    assert schemas == Path(__file__).with_name("v1.txt").read_text().splitlines()


@pytest.mark.parametrize("name", SCHEMAS)
def test_stored_operators_fit_the_present_ones(name):
    stored = getattr(torch.ops.voxloom_v1, name).default._schema
    present = torch._C.parse_schema(schema(OPS[name]))
    needed = [argument.name for argument in present.arguments if not argument.has_default_value()]
    assert [argument.name for argument in stored.arguments] == needed and len(stored.returns) == len(present.returns)


def halved(x):
    return vl.sparse_pool(x, 2).features


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda x: x.features * 2 if x.features.shape[0] > 20 else x.features, ValueError, "branches on a row count"),
        (lambda x: x.features * 2 if x.features.shape[0] != 77 else x.features, ValueError, "branches on a row count"),
        (lambda x: x.features * 2 if halved(x).shape[0] > 20 else x.features, ValueError, "reads a row count"),
        (lambda x: x.features / len(x.features), ValueError, "works only for the rows"),
        (lambda x: vl.farthest_points(x.features[:, :3], 2), NotImplementedError, "operator farthest"),
    ],
)
def test_what_would_be_wrong_is_refused(function, error, cause):
    with pytest.raises(error, match=cause):
        vl.export.to_program(Function(lambda _, x: function(x)), native(*(array[:30] for array in cloud(40))))


def test_bad_calls():
    x = native(*cloud(30))
    with pytest.raises(ValueError, match=r"stem.0.norm is in training mode"):
        vl.export.to_program(networks.unet().train(), x)
    with pytest.raises(TypeError, match="holds a ndarray"):
        vl.export.to_program(networks.unet(), native(*(array.numpy() for array in cloud(30))))
    with pytest.raises(NotImplementedError, match="made before the export began"):
        torch.export.export(vl.nn.SubMConv(4, 4), (x,))
