"""ONNX files in ONNX Runtime, against eager results on other clouds."""

import onnx
import onnxruntime
import pytest
import torch

import voxloom as vl
from tests.export import networks
from tests.export.networks import Function, assert_as_eager, cloud, native


def exported(network, example, folder):
    """The file as a function, once it has proved to be standard and alone."""
    vl.export.to_onnx(network, example, path := folder / "network.onnx")
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert list(folder.iterdir()) == [path] and not model.functions
    assert [opset.domain for opset in model.opset_import] == [""]
    session = onnxruntime.InferenceSession(path)
    names = [value.name for value in session.get_inputs()]
    return lambda *arrays: session.run(None, {name: array.numpy() for name, array in zip(names, arrays, strict=True)})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["windows", "spconv", "minkowski"])  # the example has a SparseUNet
def test_any_cloud(kind, tmp_path):
    make, wrap, clouds = networks.KINDS[kind]
    network = make()
    run = exported(network, wrap(*cloud(300)), tmp_path)
    for arrays in clouds():
        assert_as_eager(run(*arrays), network, wrap(*arrays))


def test_the_map_is_not_frozen(tmp_path):
    network = vl.nn.SubMConv(1, 1, 3, ndim=1, bias=False)
    torch.nn.init.ones_(network.weight)
    run = exported(network, vl.SparseTensor(torch.ones(3, 1), torch.arange(3)[:, None]), tmp_path)
    features, coords = torch.tensor([[2.0], [20.0], [200.0]]), torch.tensor([[0], [1], [5]]).int()
    assert run(features, coords, torch.zeros(3).int())[0].tolist() == [[22], [22], [200]]
    assert run(features, coords, torch.tensor([0, -1, 7]).int())[0].tolist() == [[2], [0], [200]]
    graph = onnx.load(tmp_path / "network.onnx").graph
    names = [value.name for value in (*graph.input, *graph.output)]
    assert names == ["features", "coords", "batch", "out_features", "out_coords", "out_batch"]


def test_from_points_to_labels(tmp_path):
    network = networks.labeller()
    run = exported(network, networks.scan(100), tmp_path)
    for rows in 0, 1, 2000:
        points, features = networks.scan(rows, 1)
        points[5:7, 1] = torch.tensor([torch.nan, torch.inf])[: len(points[5:7])]
        assert_as_eager(run(points, features), network, points, features)


@pytest.mark.slow
def test_from_points_to_a_map(tmp_path):
    def forward(layers, points, features, batch):
        inside = (points.abs() < 2).all(1)
        points, features, batch = points[inside], features[inside], batch[inside]
        top, low = (vl.voxel_pool(points, features, 0.5, batch=batch, origin=-2, reduce=how) for how in ("max", "min"))
        x = vl.SparseTensor(top.features, top.coords, batch=top.batch, shape=8)
        x = x + vl.SparseTensor(low.features, low.coords, batch=low.batch, shape=8).prune(low.counts > 1)
        totals = vl.segment_reduce(features, top.inverse, top.counts.shape[0])
        return layers[1](layers[0](x).dense().flatten(1, 2)), top.points, totals

    def arrays(rows, clouds):
        return *networks.scan(rows, rows), torch.randint(0, clouds, (rows,))

    network = Function(forward, vl.nn.SparseConv(4, 3, 3, stride=2), torch.nn.Conv2d(9, 2, 2))
    run, other = exported(network, arrays(200, 2), tmp_path), arrays(900, 3)
    assert_as_eager(run(*other), network, *other)


def test_plain_inputs_beside_a_cloud(tmp_path):
    """A pose keeps its shape, and an index its meaning, while the clouds change."""

    def forward(_, x, pose, rows):
        return x.features[rows, :3] @ pose[:3, :3], x.dense((2, 4, *networks.GRID))[0]

    def arguments(rows):
        arrays = cloud(rows)
        others = torch.randn(4, 4), torch.arange(len(arrays[0])).repeat(2)
        return (*arrays, *others), (networks.for_minkowski(*arrays), *others)

    network, (arrays, other) = Function(forward), arguments(90)
    assert_as_eager(exported(network, arguments(40)[1], tmp_path)(*arrays), network, *other)


def test_bad_input_fails_with_its_cause(tmp_path):
    features, coords, batch = cloud(50)
    run = exported(vl.nn.SubMConv(4, 2), native(features, coords, batch, shape=networks.GRID, batch_size=2), tmp_path)
    for cause, arrays in {
        "more than once": (features, coords * 0, batch),
        "outside shape": (features, coords + 9, batch),
        "batch is not from 0 to 1": (features, coords, batch + 1),
        "differ in their number of rows": (features.repeat(2, 1), coords, batch),
    }.items():
        with pytest.raises(Exception, match=cause):
            run(*arrays)


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda x: vl.voxelize(x, None, 1, max_points=2).features, NotImplementedError, "hard_voxelize"),
        (torch.special.bessel_j0, NotImplementedError, "bessel_j0"),
        (lambda x: x + torch.rand_like(x), RuntimeError, "output differs from the module's"),
    ],
)
def test_a_refusal_leaves_the_old_file(function, error, cause, tmp_path):
    (path := tmp_path / "network.onnx").write_text("old")
    with pytest.raises(error, match=cause):
        vl.export.to_onnx(Function(lambda _, x: function(x)), torch.randn(30, 3), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
