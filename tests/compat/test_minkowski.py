"""The MinkowskiEngine drop-in, against dictionaries of coordinates."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from voxloom.compat import MinkowskiEngine as ME
from voxloom.compat.MinkowskiEngine import MinkowskiFunctional as MF
from voxloom.compat.MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck
from voxloom.compat.MinkowskiEngine.modules.senet_block import SEBasicBlock

Mode = ME.SparseTensorQuantizationMode


def tensor(stride=1, step=None, seed=0, device="cpu", channels=3, **options):
    """Two clouds on two axes, around 0, with rows that repeat. Their coordinates are multiples of `step`."""
    torch.manual_seed(seed)
    coordinates = torch.cat([torch.randint(2, (60, 1)) * 2, torch.randint(-4, 4, (60, 2)) * (step or stride)], 1)
    return ME.SparseTensor(torch.randn(60, channels), coordinates.int(), stride, device=device, **options)


def table(x):
    return dict(zip(map(tuple, x.C.tolist()), x.F.cpu()))


def assert_table(y, wanted):
    assert len(y) == len(wanted)
    assert_close(table(y), wanted, atol=1e-4, rtol=1e-4)


def cube(kernel, step):
    """The offsets in the order of a stored kernel: x runs fastest, and only odd sizes are centred."""
    spans = [[(i - size // 2 * (size % 2)) * step for i in range(size)] for size in kernel]
    return [(x, y) for y in spans[1] for x in spans[0]]


def convolved(x, layer, offsets, outputs, sign=1):
    rows, kernel = table(x), layer.kernel.cpu()
    return {
        (b, u, v): layer.bias[0].cpu()
        + sum(rows.get((b, u + sign * i, v + sign * j), torch.zeros(3)) @ w for (i, j), w in zip(offsets, kernel))
        for b, u, v in outputs
    }


def cells(x, stride):
    return {(b, u // stride * stride, v // stride * stride) for b, u, v in table(x)}


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "step"),
    [((3, 3), 1, 1, 2), ((2, 2), 2, 1, 2), ((3, 2), 2, 2, 2), ((1, 1), 2, 1, 2), ((3, 3), 10, 1, 2), ((3, 4), 3, 1, 1)],
)
def test_down_and_up_again(kernel, stride, dilation, step):
    x, offsets = tensor(2, step), cube(kernel, 2 * dilation)
    down = ME.MinkowskiConvolution(3, 3, kernel, stride, dilation, bias=True, dimension=2)
    up = ME.MinkowskiConvolutionTranspose(3, 4, kernel, stride, dilation, bias=True, dimension=2)
    y = down(x)
    assert y.tensor_stride == [2 * stride] * 2
    assert_table(y, convolved(x, down, offsets, cells(x, 2 * stride)))
    z = up(y)
    assert z.coordinate_map_key == x.coordinate_map_key
    assert_table(z, convolved(y, up, offsets, table(x), -1))


def test_gradients_on_each_back_end(device):
    x = tensor(device=device, requires_grad=True)
    layer = ME.MinkowskiConvolution(3, 3, 2, 2, bias=True, dimension=2).to(device)
    y = layer(x)
    wanted = convolved(x, layer, cube((2, 2), 1), table(y))
    variables = [x.F, *layer.parameters()]
    losses = y.F.sin().sum(), torch.stack([*wanted.values()]).sin().sum()
    assert_close(*(torch.autograd.grad(loss, variables) for loss in losses), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [2, 3])
def test_generating_pruning_and_matching_a_target(size):
    x, offsets = tensor(4), cube((size, size), 2)
    layer = ME.MinkowskiGenerativeConvolutionTranspose(3, 3, size, 2, bias=True, dimension=2)
    y = layer(x)
    assert_table(y, convolved(x, layer, offsets, {(b, u + i, v + j) for b, u, v in table(x) for i, j in offsets}, -1))
    manager, target = x.coordinate_manager, tensor(step=3, seed=1)
    key = manager.stride(manager.insert_and_map(target.C, string_id="target")[0], 2)
    (links,) = manager.kernel_map(y.coordinate_map_key, key, kernel_size=1).values()
    kept = ME.MinkowskiPruning()(y, torch.zeros(len(y), dtype=torch.bool).index_fill(0, links[0].long(), True))
    assert_table(kept, {site: row for site, row in table(y).items() if site in cells(target, 2)})


def test_other_kernels_and_outputs():
    x, other = tensor(), torch.tensor([[0, 1, 1], [2, 50, 0]], dtype=torch.int32)
    generator = ME.KernelGenerator([5, 3], region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    cross = ME.MinkowskiConvolution(3, 2, kernel_generator=generator, bias=True, dimension=2)
    arms = [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, -1)]
    assert_table(cross(x), convolved(x, cross, arms, table(x)))
    assert_table(cross(x, other), convolved(x, cross, arms, map(tuple, other.tolist())))
    grown = ME.MinkowskiConvolution(3, 2, 3, 3, bias=True, expand_coordinates=True, dimension=2)
    nearest = {(b, round(u / 3) * 3, round(v / 3) * 3) for b, u, v in table(x)}
    assert_table(grown(x), convolved(x, grown, cube((3, 3), 1), nearest))
    full = ME.MinkowskiConvolution(3, 3, 3, bias=True, dimension=2)
    depthwise = ME.MinkowskiChannelwiseConvolution(3, 3, bias=True, dimension=2)
    full.load_state_dict({"kernel": depthwise.kernel.diag_embed(), "bias": depthwise.bias})
    assert_table(depthwise(x), convolved(x, full, cube((3, 3), 1), table(x)))


def test_stored_names_and_shapes():
    block = Bottleneck(4, 2, downsample=ME.MinkowskiConvolution(4, 8, 1, 2, bias=True, dimension=3), dimension=3)
    shapes = {name: tuple(value.shape) for name, value in block.named_parameters() if ".bn." not in name}
    assert shapes == {
        "conv1.kernel": (4, 2),
        "conv2.kernel": (27, 2, 2),
        "conv3.kernel": (2, 8),
        "downsample.kernel": (1, 4, 8),
        "downsample.bias": (1, 8),
    }
    stored = block.state_dict()
    assert "norm3.bn.running_var" in stored
    synced = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(block)
    assert isinstance(synced.norm1.bn, torch.nn.SyncBatchNorm)
    assert_close(synced.state_dict(), stored)


@pytest.mark.parametrize(("name", "merge"), [("Sum", torch.sum), ("Avg", torch.mean), ("Max", torch.amax)])
def test_pooling(name, merge):
    x = tensor()

    def merged(belongs):
        return merge(torch.stack([row for site, row in table(x).items() if belongs(*site)]), 0)

    y = getattr(ME, f"Minkowski{name}Pooling")(3, 3, dimension=2)(x)
    pooled = {cell: merged(lambda b, u, v, cell=cell: (b, u - u % 3, v - v % 3) == cell) for cell in cells(x, 3)}
    assert_table(y, pooled)
    unpooled = {(b, u, v): pooled[b, u - u % 3, v - v % 3] for b, u, v in table(x)}
    assert_table(ME.MinkowskiPoolingTranspose(3, 3, dimension=2)(y), unpooled)
    clouds = getattr(ME, f"MinkowskiGlobal{name}Pooling")()(x)
    assert clouds.C.tolist() == [[0, 0, 0], [2, 0, 0]]
    assert_close(clouds.F, torch.stack([merge(x.F[x.C[:, 0] == b], 0) for b in (0, 2)]))
    assert_close(ME.MinkowskiBroadcastAddition()(x, clouds).F, x.F + clouds.F[x.C[:, 0] // 2])


def test_instance_norm():
    x = tensor()
    first, missing, last = ME.MinkowskiInstanceNorm(3)(x).decomposed_features
    assert not len(missing)
    for rows, normalised in (x.features_at(0), first), (x.features_at(2), last):
        assert_close(normalised, (rows - rows.mean(0)) / rows.std(0, correction=0))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [BasicBlock, SEBasicBlock])
def test_a_block_equals_its_layers_in_turn(kind, training):
    x = tensor(channels=16, requires_grad=True)
    block = kind(16, 16, **{"dimension" if kind is BasicBlock else "D": 2}).train(training)
    with torch.set_grad_enabled(training):
        y = block.norm2(block.conv2(block.relu(block.norm1(block.conv1(x)))))
        y = block.se(y) if kind is SEBasicBlock else y
        y += x
        results = block(x).F, block.relu(y).F
    assert_close(*results)
    if training:
        assert_close(*(torch.autograd.grad(result.sum(), x.F) for result in results), atol=1e-4, rtol=1e-4)


def test_arithmetic_on_the_union():
    a = tensor()
    b = tensor(seed=1, coordinate_manager=a.coordinate_manager)
    left, right = table(a), table(b)
    assert_table(a - b, {site: left.get(site, 0) - right.get(site, 0) for site in left | right})
    assert_table(
        ME.MinkowskiUnion()(a, b, b), {site: left.get(site, 0) + 2 * right.get(site, 0) for site in left | right}
    )
    assert_close(ME.cat(a, MF.relu(a)).F, torch.cat([a.F, a.F.relu()], 1))
    with pytest.raises(AssertionError, match="different coordinate managers"):
        a + tensor()
    with pytest.raises(AssertionError, match="one tensor lies on"):
        ME.cat(a, b)


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [(Mode.RANDOM_SUBSAMPLE, -3), (Mode.UNWEIGHTED_AVERAGE, -2), (Mode.UNWEIGHTED_SUM, -4), (Mode.MAX_POOL, -1)],
)
def test_fields_and_repeated_coordinates(mode, wanted):
    points, features = torch.tensor([[0, 1.2], [0, -0.5], [0, 1.7], [0, 0.1]]), torch.tensor([[-3.0], [5], [-1], [7]])
    field = ME.TensorField(features, points, quantization_mode=mode)
    x = field.sparse()
    for built in x, ME.SparseTensor(features, points, quantization_mode=mode):
        assert built.C[:, 1].tolist() == [1, -1, 0] and built.F.flatten().tolist() == [wanted, 5, 7]
    assert x.slice(field).F.flatten().tolist() == [wanted, 5, wanted, 7]
    coarse = ME.MinkowskiMaxPooling(2, 2, dimension=1)(x)
    assert coarse.cat_slice(field).F.tolist() == [[7, -3], [5, 5], [7, -1], [7, 7]]


def test_interpolation_and_splatting():
    x, points = tensor(2), torch.tensor([[0, 0.5, -1.0], [2, -3, 2], [0, 99, 0]])
    wanted = [
        sum(
            row * (b == s[0]) * max(1 - abs(u - s[1]) / 2, 0) * max(1 - abs(v - s[2]) / 2, 0)
            for s, row in table(x).items()
        )
        for b, u, v in points.tolist()
    ]
    assert_close(x.features_at_coordinates(points), torch.stack(wanted))
    splatted = ME.TensorField(torch.tensor([[8.0], [4]]), torch.tensor([[0, 0.25], [0, 1.5]])).splat()
    assert splatted.C[:, 1].tolist() == [0, 1, 2] and splatted.F.flatten().tolist() == [6, 4, 2]


def test_dense_and_back():
    x, low = tensor(2), torch.IntTensor([-8, -8])
    dense = x.dense(torch.Size([4, 3, 8, 9]), low)[0]
    assert_table(ME.to_sparse(dense), {(b, u // 2 + 4, v // 2 + 4): row for (b, u, v), row in table(x).items()})
    assert_close(ME.to_sparse_all(dense).dense()[0], dense)
    assert_close(x.sparse(low)[0].to_dense().movedim(3, 1), dense[:3, :, :, :8])
    with pytest.raises(ValueError, match="lies below"):
        x.dense()
    with pytest.raises(ValueError, match="Pass a larger one"):
        x.dense(torch.Size([4, 3, 8, 2]), low)


def test_an_emptied_tensor_goes_through_the_layers():
    x = tensor(2)
    x = ME.MinkowskiPruning()(x, torch.zeros(len(x), dtype=torch.bool))
    layers = (
        ME.MinkowskiConvolution(3, 4, 3, 2, dimension=2),
        ME.MinkowskiGenerativeConvolutionTranspose(4, 5, 2, 2, dimension=2),
    )
    y = torch.nn.Sequential(*layers)(x)
    assert y.shape == (0, 5) and ME.MinkowskiGlobalAvgPooling()(y).F.tolist() == [[0] * 5] * 2


def test_quantizing_and_collating():
    points, labels = np.array([[1.1], [-0.2], [1.4], [-0.1], [0.7]]), np.array([3, 1, 4, 1, 2])
    options = {"quantization_size": 0.5, "return_index": True, "return_inverse": True}
    results = ME.utils.sparse_quantize(points, points, labels, **options)
    wanted = [[2, -1, 1], [1.1, -0.2, 0.7], [-100, 1, 2], [0, 1, 4], [0, 1, 0, 1, 2]]
    assert [result.ravel().tolist() for result in results] == wanted
    coordinates, features, joined = ME.utils.SparseCollation(11)([(points, points, labels)] * 3)
    assert coordinates.tolist() == [[b, math.floor(p)] for b, p in itertools.product((0, 1), points[:, 0])]
    assert features.shape == (10, 1) and joined.tolist() == [*labels] * 2


def test_bad_input():
    ones = torch.ones(1, 3)
    for coordinates, message in ([[-1, 0]], "negative batch"), ([[0, 2**40]], "int32"), ([[0, math.nan]], "int32"):
        with pytest.raises(ValueError, match=message):
            ME.SparseTensor(ones, torch.tensor(coordinates))
    with pytest.raises(ValueError, match="cannot be upsampled"):
        ME.MinkowskiConvolutionTranspose(3, 3, 2, 2, dimension=2)(tensor())
    with pytest.raises(ValueError, match="2 axes, but the layer 3"):
        ME.MinkowskiConvolution(3, 3, 2, dimension=3)(tensor())
    with pytest.raises(NotImplementedError, match="MinkowskiSPMMFunction"):
        ME.MinkowskiSPMMFunction.apply()
