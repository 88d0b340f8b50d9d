"""Small networks of every kind that exports, and clouds to run them on."""

import torch
from torch import nn

import voxloom as vl
import voxloom.compat.MinkowskiEngine as ME
import voxloom.compat.spconv.pytorch as spconv

GRID = [12, 14, 16]


class Function(nn.Module):
    """`function(layers, *arguments)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def trained(network):
    """In eval mode, with batch norms that do something."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d):
            for tensor in layer.running_mean, layer.running_var, layer.weight.data, layer.bias.data:
                tensor.uniform_(0.2, 1.2)
    return network.eval()


def cloud(rows, *, clouds=2, low=0, high=GRID, seed=0):
    """Features, coords and batch of distinct sites, in no order."""
    torch.manual_seed(seed)
    sites = torch.stack([torch.randint(0, clouds, (rows,)), *(torch.randint(low, n, (rows,)) for n in high)], 1)
    sites = sites.unique(dim=0).int()
    sites = sites[torch.randperm(len(sites))]
    return torch.randn(len(sites), 4), sites[:, 1:].contiguous(), sites[:, 0].contiguous()


def unbounded_clouds():
    """Of other sizes and extents than `cloud(300)`, and with other numbers of clouds."""
    features, coords, batch = cloud(400, seed=4)
    far = torch.where(batch[:, None] > 0, coords + torch.tensor([2**30, -70_000, 3]).int(), coords)
    yield from (cloud(rows, clouds=1, high=(2, 2, 2), seed=1) for rows in (0, 1, 2))
    yield cloud(3000, clouds=5, low=-9, seed=2)
    yield features, far, batch


def native(features, coords, batch, **limits):
    return vl.SparseTensor(features, coords, batch=batch, **limits)


def for_spconv(features, coords, batch):
    return spconv.SparseConvTensor(features, torch.cat([batch[:, None], coords], 1), GRID, 2)


def for_minkowski(features, coords, batch):
    return ME.SparseTensor(features, torch.cat([batch[:, None], coords], 1))


def unet():
    return trained(vl.nn.SparseUNet(4, 5, channels=(8, 16)))


def windows():
    """Every planner with uneven geometry, groups, and the pools."""

    def forward(layers, x):
        near, down, up, onto = layers
        y = down(near(x))
        pools = [vl.sparse_pool(y, 3, stride=2, padding=1, reduce=reduce) for reduce in ("max", "mean", "sum")]
        return up(y), vl.cat(pools), onto(x, onto=y), vl.global_pool(y), vl.global_pool(x, reduce="mean")

    return Function(
        forward,
        vl.nn.SubMConv(4, 4, (3, 1, 5), dilation=(1, 1, 2), groups=4),
        vl.nn.SparseConv(4, 6, (3, 2, 3), stride=(2, 1, 3), padding=(1, 0, 2), groups=2),
        vl.nn.SparseConvTranspose(6, 3, (3, 2, 1), stride=2, padding=(1, 0, 0), dilation=(1, 2, 1)),
        vl.nn.SparseConv(4, 2, 3, stride=2, bias=False),
    ).eval()


def spconv_detector():
    def forward(layers, x):
        stem, down, norm, up, pool, head = layers
        x = stem(x)
        y = down(x)
        y = y.replace_feature(norm(y.features).relu())
        return up(y) + x, head(pool(y).dense().flatten(1, 2))

    stem = spconv.SubMConv3d(4, 8, 3, indice_key="a"), nn.BatchNorm1d(8), nn.ReLU()
    layers = (
        spconv.SparseSequential(*stem, spconv.SubMConv3d(8, 8, 3, indice_key="a"), spconv.SubMConv3d(8, 8, 1)),
        spconv.SparseConv3d(8, 6, 3, 2, 1, indice_key="down"),
        nn.BatchNorm1d(6),
        spconv.SparseInverseConv3d(6, 8, 3, "down"),
        spconv.SparseSequential(spconv.SparseMaxPool3d(2), spconv.SparseAvgPool3d(3, 1, 1)),
        nn.Conv2d(18, 2, 3, padding=1),
    )
    return trained(Function(forward, *layers))


def minkowski_unet():
    def forward(layers, x):
        stem, down, up, head = layers
        x = stem(x)
        y = down(x)
        return head(ME.cat(up(y), x)), y

    stem = ME.MinkowskiConvolution(4, 8, 3, dimension=3), ME.MinkowskiBatchNorm(8), ME.MinkowskiReLU()
    down = ME.MinkowskiConvolution(8, 8, 2, 2, dimension=3), ME.MinkowskiMaxPooling(3, dimension=3)
    up, head = ME.MinkowskiConvolutionTranspose(8, 4, 2, 2, dimension=3), ME.MinkowskiConvolution(12, 5, 1, dimension=3)
    return trained(Function(forward, nn.Sequential(*stem), nn.Sequential(*down), up, head))


def labeller():
    """From raw points to a score for each."""

    def forward(layers, points, features):
        voxels = vl.voxel_pool(points, features, 0.25, origin=(0.1, 0, -3))
        y = layers[0](vl.SparseTensor(voxels.features, voxels.coords))
        return vl.devoxelize(y, points, 0.25, origin=(0.1, 0, -3)), voxels.inverse

    return Function(forward, vl.nn.SubMConv(4, 3)).eval()


def scan(rows, seed=0):
    torch.manual_seed(seed)
    return torch.randn(rows, 3), torch.randn(rows, 4)


def flat(results):
    """Eager results as an exported network gives them."""
    for result in results if isinstance(results, tuple) else (results,):
        if isinstance(result, vl.SparseTensor):
            yield from (result.features, result.coords, result.batch)
        elif isinstance(result, spconv.SparseConvTensor):
            yield from (result.features, result.indices[:, 1:], result.indices[:, 0])
        elif isinstance(result, ME.SparseTensor):
            yield from (result.F, result.C[:, 1:], result.C[:, 0])
        else:
            yield result


def assert_as_eager(results, network, *arguments):
    with torch.no_grad():
        expected = list(flat(network(*arguments)))
    results = [torch.as_tensor(result) for result in results]
    torch.testing.assert_close(results, expected, atol=1e-5, rtol=1e-4, check_device=False, equal_nan=True)


# Each network, its argument, and clouds that it takes.
KINDS = {
    "unet": (unet, native, unbounded_clouds),
    "windows": (windows, native, unbounded_clouds),
    "spconv": (spconv_detector, for_spconv, lambda: (cloud(rows, seed=1) for rows in (0, 1, 900))),
    "minkowski": (minkowski_unet, for_minkowski, unbounded_clouds),
}
