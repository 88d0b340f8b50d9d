"""A captured module against the module itself. Without a GPU, each replay is a padded run in Triton's interpreter."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import voxloom as vl
import voxloom.compat.MinkowskiEngine as ME
import voxloom.compat.spconv.pytorch as spconv
from tests.compat.backbone import second_backbone
from voxloom.nn._capture.graph import Graph

pytestmark = [pytest.mark.parametrize("device", ["triton"], indirect=True), pytest.mark.filterwarnings("error:capture")]


@pytest.fixture(autouse=True)
def replays(device, interpreted, monkeypatch):
    """For each replay so far, whether its result was used."""
    if interpreted:
        monkeypatch.setattr("voxloom.frameworks.torch.graphs.record", lambda run: run)
        monkeypatch.setattr("voxloom.nn._capture.levels.LEAST_CAPACITY", 10)
    used, finish = [], Graph.finish
    monkeypatch.setattr(Graph, "finish", lambda *args: used.append(found := finish(*args)) or found)
    torch.manual_seed(0)
    with torch.no_grad():
        yield lambda: [found is not None for found in used]


def line(sites, device, features=None, **options):
    features = torch.randn(len(sites), 1) if features is None else torch.tensor(features)[:, None]
    return vl.SparseTensor(
        features.to(device), torch.tensor(sites, dtype=torch.int32, device=device)[:, None], **options
    )


def fields(x):
    return x.features, x.coords, x.batch


class Function(nn.Module):
    def __init__(self, function, device):
        super().__init__()
        self.function, self.conv = function, vl.nn.SubMConv(1, 3, ndim=1).to(device)
        self.eval()

    def forward(self, x, *others):
        return self.function(self.conv(x), *others)


def test_the_map_is_planned_anew_and_the_weights_are_read_anew(device, replays):
    layer = vl.nn.SubMConv(1, 1, bias=False, ndim=1).to(device).eval()
    layer.weight.fill_(1)
    fast, x = vl.nn.capture(layer), line([0, 1, 5], device, [2.0, 20, 200])
    fast(line([0, 1, 2], device))
    first = fast(x)
    layer.load_state_dict({"weight": 2 * layer.weight})
    assert fast(x).features.ravel().tolist() == [44, 44, 400] and replays() == [True, True]
    layer.weight.data = torch.full_like(layer.weight, 3)
    assert [fast(x).features.ravel().tolist() for _ in range(2)] == [[66, 66, 600]] * 2
    assert first.features.ravel().tolist() == [22, 22, 200] and first.sites is x.sites
    with pytest.raises(ValueError, match="more than once"):
        fast(line([0, 1, 1], device))


def test_generated_levels_follow_each_cloud(device, interpreted, replays):
    down = vl.nn.Sequential(vl.nn.SparseConv(1, 2, 3, stride=2, ndim=1), vl.nn.BatchNorm(2), vl.nn.ReLU())
    fast, count = vl.nn.capture(down.to(device).eval()), 20 if interpreted else 20_000
    clouds = [
        range(count),
        range(count - 3),
        range(-count, 0),
        range(0, 4 * count, 4),
        range(10**6, 10**6 + 4 * count, 4),
    ]
    for sites in (*clouds, range(2), range(0), range(10 * count)):
        x = line(list(sites), device)
        assert_close(fields(fast(x)), fields(down(x)), rtol=0, atol=0)
    assert replays() == [True, True, False, True, True]  # the spread cloud overflows once; the smallest share a graph
    up = vl.nn.capture(vl.nn.SparseConvTranspose(1, 1, 2, stride=4, ndim=1).to(device).eval())
    up(line([0], device))
    with pytest.raises(ValueError, match="int32"):
        up(line([2**30], device))


def test_clouds_pools_and_plain_arguments(device, replays):
    def head(y, offsets):
        scores = nn.functional.softmax(y.features[:, : y.features.shape[1] - 1] * 2 + offsets["rows"], dim=1)
        return {"scores": scores, "mean": vl.global_pool(y, reduce="mean"), "grid": y.dense(), "kind": "fixed"}

    module = Function(head, device)
    fast = vl.nn.capture(module)
    for batch in [0, 0, 1], [1, 1, 1], [0, 1], [0, 1, 2], [2, 2]:
        x = line(
            range(len(batch)), device, batch=torch.tensor(batch, device=device), batch_size=max(*batch, 1) + 1, shape=4
        )
        offsets = {"rows": torch.randn(2, device=device)}
        found, expected = fast(x, offsets), module(x, offsets)
        assert found.pop("kind") == expected.pop("kind")
        assert_close(found, expected)
    assert replays() == [True] * 3


def swallowing(y):
    try:
        return y.features / len(y.features)
    except Exception:
        return y.features


LEAKS = {
    "mean on": lambda y: y.features - y.features.mean(0),
    "softmax on": lambda y: y.features.softmax(0),
    "reads a number of rows": lambda y: y.features * (2 if y.features.shape[0] == 2 else 1),
    "a number of rows": lambda y: y.features * len(y.sites),
    "len on": swallowing,
    "getitem on": lambda y: y.features[-1],
    "T on": lambda y: y.features.T @ y.features,
    "flatten on": lambda y: y.features.flatten(),
    "waits for the GPU": lambda y: y.prune(y.features[:, 0] > 0).features,
    "shape|rows": lambda y: vl.segment_reduce(y.features, y.batch * 0, 1),
}


@pytest.mark.parametrize("cause", LEAKS)
def test_a_module_that_padding_could_reach_is_called_instead(device, replays, cause):
    module = Function(LEAKS[cause], device)
    fast = vl.nn.capture(module)
    with pytest.warns(RuntimeWarning, match=f"({cause}).* line .*test_capture.py"):
        fast(line([0, 1, 2], device))
    x = line([0, 1], device)
    assert fast(x).equal(module(x)) and not replays()


def test_side_effects_are_not_lost(device, replays):
    hooked, counting, x, seen = Function(fields, device), Function(None, device), line([0, 1], device), []
    counting.kept = {}
    counting.function = lambda y: counting.kept.setdefault("first", y.features)
    fast = vl.nn.capture(hooked)
    fast(x)
    hooked.conv.register_forward_hook(lambda *_: seen.append(True))
    with pytest.warns(RuntimeWarning, match="layer conv has hooks"):
        fast(x)
    with pytest.warns(RuntimeWarning, match="changes its attributes"):
        assert vl.nn.capture(counting)(x) is counting.kept["first"]
    seen.clear()
    fast(x)
    assert seen == [True] and "hooks" in fast.refusal
    with torch.enable_grad():
        assert copy.deepcopy(fast)(x)[0].requires_grad


def test_spconv_tensors_with_and_without_repeats(device, replays):
    layers = spconv.SubMConv1d(1, 2, 3), nn.BatchNorm1d(2), nn.ReLU(), spconv.SparseConv1d(2, 2, 2, 2), nn.Tanh()
    network = spconv.SparseSequential(*layers).to(device).eval()
    fast = vl.nn.capture(network)
    for sites in [0, 1, 2], [7, 3, 6], [4, 4, 5], [1, 5]:
        indices = torch.tensor([[0, site] for site in sites], dtype=torch.int32, device=device)
        x = spconv.SparseConvTensor(torch.randn(len(sites), 1, device=device), indices, [8], 1)
        assert_close(*[(y.features, y.indices, y.dense()) for y in (fast(x), network(x))])
    assert replays() == [True, False, True]


def test_minkowski_tensors(device, replays):
    down = ME.MinkowskiConvolution(1, 2, 2, 2, bias=True, dimension=1)
    up = ME.MinkowskiConvolutionTranspose(2, 2, 2, 2, dimension=1)
    network = nn.Sequential(down, ME.modules.resnet_block.BasicBlock(2, 2, dimension=1), up).to(device).eval()
    fast = vl.nn.capture(network)
    for sites in [0, 1, 2], [7, -3, 6, 7]:
        x = ME.SparseTensor(torch.randn(len(sites), 1), torch.tensor([[0, site] for site in sites]), device=device)
        assert_close(*[(y.F, y.C) for y in (fast(x), network(x))])
    assert replays() == [True]


def scan(rows, channels=4):
    cells = torch.randperm(2 * 41 * 64 * 64, device="cuda")[:rows]
    return torch.randn(rows, channels, device="cuda"), torch.stack(torch.unravel_index(cells, (2, 41, 64, 64)), 1).int()


@pytest.mark.gpu
@pytest.mark.parametrize("mixed", [False, True])
def test_whole_networks_on_a_stream_of_clouds(device, replays, mixed):
    unet, backbone = vl.nn.SparseUNet(4, 5, channels=(16, 16, 32)).cuda().eval(), second_backbone(spconv).cuda().eval()
    fast_unet, fast_backbone, tolerance = vl.nn.capture(unet), vl.nn.capture(backbone), 1e-2 if mixed else 1e-5
    for rows in 20_000, 16_000, 22_500, 30_000, 21_000:
        features, indices = scan(rows)
        x = vl.SparseTensor(features, indices[:, 1:], batch=indices[:, 0])
        grid = spconv.SparseConvTensor(features, indices, [41, 64, 64], 2)
        unet.head.weight.mul_(1.5)
        with torch.autocast("cuda", enabled=mixed), torch.inference_mode(rows > 22_000), torch.no_grad():
            found, expected = (fast_unet(x).features, fast_backbone(grid)), (unet(x).features, backbone(grid))
        assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert replays() == [True] * 6


@pytest.mark.gpu
def test_threads_streams_and_memory(device, monkeypatch):
    monkeypatch.undo()  # the spy keeps every result
    unet = vl.nn.SparseUNet(4, 5, channels=(16, 16)).cuda().eval()
    fast, clouds = vl.nn.capture(unet), [scan(rows) for rows in (9000, 7000, 8000, 7500)]
    inputs = [vl.SparseTensor(features, indices[:, 1:], batch=indices[:, 0]) for features, indices in clouds]
    expected = [unet(x).features for x in inputs]

    def call(x):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            return fast(x).features.cpu()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(call, inputs * 3)), expected * 3, check_device=False)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for x in inputs * 250:
        fast(x)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_a_recording_that_fails_leaves_the_gpu_usable(device, replays):
    module, x = Function(lambda y: y.features.to("cpu"), device), line([0, 1, 2], device)
    with pytest.warns(RuntimeWarning, match="on padded rows it raised"):
        assert vl.nn.capture(module)(x).equal(module(x))
    fast = vl.nn.capture(module.conv)
    assert fast(x).features.equal(fast(x).features) and replays() == [True] and torch.rand(2, device=device).max() < 1
