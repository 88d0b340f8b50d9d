"""What only a real GPU can show: graphs, streams and moves between devices."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import voxloom as vl
from tests.frameworks.scans import gradients, network, scan

pytestmark = pytest.mark.gpu


def capture(step):
    """Warm up on a side stream, as PyTorch asks, and capture one more call."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        return graph, step()


@pytest.mark.parametrize("training", [False, True])
def test_a_graph_replays_on_other_scans(training):
    model, static = network("cuda").train(training), scan(0, device="cuda").pad(400)
    twin = network("cuda").train(training)
    model.plan(static.sites, capacities=[256])

    def step(model, x):
        with torch.set_grad_enabled(training):
            y = model(x).features
            loss = torch.where(x.batch[:, None] >= 0, y, 0).square().sum()
            return y.detach(), torch.autograd.grad(loss, list(model.parameters())) if training else ()

    graph, (y, grads) = capture(lambda: step(model, static))
    for seed, draws, device in [(1, 400, "cuda"), (2, 30, "cpu"), (3, 200, "cuda")]:
        static.copy_(scan(seed, draws, device))
        graph.replay()
        expected, expected_grads = step(twin, scan(seed, draws, "cuda"))
        assert_close((y[: len(expected)], grads), (expected, expected_grads), rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_map_cannot_be_planned_during_a_capture():
    x, weight = scan(0, device="cuda"), torch.ones(3, 1, 1, 3, 2, device="cuda")
    x.sites.downsample(2)
    with pytest.raises(RuntimeError, match="not planned yet"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        vl.subm_conv(x, weight)
    assert_close(vl.subm_conv(x, weight).features.cpu(), vl.subm_conv(scan(0), weight.cpu()).features)


def test_a_side_stream_needs_no_synchronising():
    model, x = network("cuda"), scan(0, device="cuda")
    expected = gradients(model, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x.features)
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would overtake the copy
        results = [result.cpu() for result in gradients(model, x.with_features(late.copy_(x.features)))]
        torch.cuda._sleep(100_000_000)
        planned_here = model(vl.SparseTensor(x.features, x.coords + 0)).features.cpu()
    assert_close([*results, planned_here], [*expected, expected[0]], rtol=0, atol=0, check_device=False)


def test_plans_move_between_devices_and_planning_goes_on():
    on_cpu, on_gpu = scan(0), scan(0, device="cuda")
    network().plan(on_cpu.sites)
    network().plan(on_gpu.sites)
    deeper = (4, 5, 4)
    expected = gradients(network("cpu", deeper), scan(0))
    for moved in (on_cpu.to("cuda"), on_gpu.to("cpu"), pickle.loads(pickle.dumps(on_gpu))):
        results = gradients(network(moved.features.device, deeper), moved)
        assert_close(results, expected, rtol=1e-3, atol=1e-3, check_device=False)


def test_a_loader_pins_planned_batches():
    x = next(iter(DataLoader([scan(0), scan(1)], 2, collate_fn=vl.nn.collate, pin_memory=True)))
    assert x.features.is_pinned() and x.sites._coords.is_pinned()
    assert_close(x.to("cuda", non_blocking=True).batch.cpu(), x.batch)


def test_devices_do_not_mix():
    with pytest.raises(ValueError, match=r"on cuda:0, but weight is on cpu"):
        vl.subm_conv(scan(0, device="cuda"), torch.ones(3, 3, 3, 3, 2))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_second_gpu():
    results = [gradients(network(device), scan(0, device=device)) for device in ("cuda:0", "cuda:1")]
    assert_close(*results, check_device=False)
