"""Tests on the simulated device, with the example plug-in. `test_backends.py` runs them in a process of their own."""

import math
import warnings
from types import SimpleNamespace

import pytest
import torch
import voxloom_mlu_example as plugin

import voxloom as vl
from tests.runtime.simulated_mlu import DEVICE
from voxloom.compat.mmcv import ops as mmcv
from voxloom.conformance import check_device
from voxloom.conformance.cases import CASES
from voxloom.runtime import dispatch

pytestmark = pytest.mark.filterwarnings("error:voxloom has no")


@pytest.fixture(autouse=True)
def fresh_registry():
    """As in a new process, where the entry point is yet to be read."""
    torch.manual_seed(0)
    vl.register_backend("mlu", None)
    del dispatch._backends["mlu"]
    dispatch._warned.clear()


def on_axis(*xs):
    return torch.tensor([[x, 0.0, 0.0] for x in xs]).to(DEVICE)


def test_the_entry_point_serves_searches_without_the_host():
    found = vl.PointIndex(on_axis(0, 3)).knn(on_axis(1), 3)
    assert found.indices.device == found.distances.device == DEVICE
    assert found.indices.tolist() == [[0, 1, -1]] and found.distances.tolist() == [[1, 2, math.inf]]


def test_mmcv_three_nn_reaches_the_plug_in():
    targets, sources = torch.rand(2, 9, 3), torch.rand(2, 20, 3)
    distances, indices = mmcv.three_nn(targets.to(DEVICE), sources.to(DEVICE))
    expected = (targets[:, :, None] - sources[:, None]).norm(dim=3).topk(3, largest=False)
    assert distances.device == indices.device == DEVICE and indices.tolist() == expected.indices.tolist()
    torch.testing.assert_close(distances.cpu(), expected.values)


def test_missing_kernels_run_on_the_host_with_one_warning():
    features = torch.tensor([[1.0], [3.0], [7.0]], dtype=torch.float16).to(DEVICE).requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pooled = vl.voxel_pool(on_axis(0.1, 0.3, -0.2), features, 0.5)
        (gradient,) = torch.autograd.grad(pooled.features.sum(), features)
        vl.farthest_points(on_axis(0, 1), 2)
    assert [(w.category, "'mlu'" in str(w.message)) for w in caught] == [(RuntimeWarning, True)]
    assert pooled.features.tolist() == [[7], [2]] and gradient.tolist() == [[0.5], [0.5], [1]]
    assert (pooled.features.dtype, pooled.features.device, gradient.device) == (torch.float16, DEVICE, DEVICE)


def test_a_declined_call_runs_on_the_host():
    with pytest.warns(RuntimeWarning, match="'nearest'"):
        found = vl.PointIndex(on_axis(0, 3)).knn(on_axis(2), plugin.MAX_K + 1)
    assert found.indices.device == DEVICE and found.indices[0, :3].tolist() == [1, 0, -1]


def test_registering_replaces_a_back_end_that_is_in_use():
    index, calls = vl.PointIndex(on_axis(0, 3)), []
    index.knn(on_axis(2), 1)
    vl.register_backend("mlu", SimpleNamespace(nearest=lambda *a, **k: calls.append(k["k"]) or plugin.nearest(*a, **k)))
    assert index.knn(on_axis(2), 2).indices.tolist() == [[1, 0]] and calls == [2]


@pytest.mark.parametrize(
    "call",
    [
        lambda here, there: vl.voxel_pool(here, there, 1),
        lambda here, there: vl.PointIndex(here).knn(there, 1),
        lambda here, there: vl.subm_conv(vl.SparseTensor(here, here.int()), there.expand(1, 1, 1, 3, 3)),
        lambda here, there: vl.register(here, there),
        lambda here, there: mmcv.three_nn(here[None], there[None]),
    ],
)
def test_mixed_devices_are_both_named(call):
    warnings.simplefilter("ignore", RuntimeWarning)
    with pytest.raises(ValueError, match=r"mlu:0.*cpu|cpu.*mlu:0"):
        call(on_axis(1), torch.ones(1, 3))


def test_results_must_stay_on_the_device():
    vl.register_backend("mlu", SimpleNamespace(nearest=lambda *a, **k: tuple(x.cpu() for x in plugin.nearest(*a, **k))))
    with pytest.raises(TypeError, match="'nearest' returned"):
        vl.PointIndex(on_axis(0)).knn(on_axis(1), 1)


def test_the_example_conforms_with_every_other_kernel_on_the_host():
    report = check_device("mlu")
    assert report.failures == {} and report.passed == tuple(CASES)
    assert report.supplied == ("nearest",) and {"conv", "sort_into_voxels", "sum_pairs"} <= set(report.missing)
    assert dispatch.backend_for("mlu") is plugin


def test_half_types_conform():
    assert check_device("mlu", dtype="float16", match="/m").failures == {}


def highest_tie_wins(queries, points, query_batch, batch, *tree, k, limit):
    squared, indices = plugin.nearest(queries, points.flip(0), None, None, k=k, limit=limit)
    return squared, torch.where(indices < 0, -1, len(points) - 1 - indices)


def exclusive_limit(*buffers, k, limit):
    return plugin.nearest(*buffers, k=k, limit=limit * 0.99)


def narrow_indices(*buffers, k, limit):
    squared, indices = plugin.nearest(*buffers, k=k, limit=limit)
    return squared, indices.int()


def unrepeatable(*buffers, k, limit):
    squared, indices = plugin.nearest(*buffers, k=k, limit=limit)
    return squared * (1 + 1e-5 * torch.rand(()).item()), indices


def scribbles(queries, *buffers, k, limit):
    results = plugin.nearest(queries, *buffers, k=k, limit=limit)
    queries.zero_()
    return results


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (highest_tie_wins, "differs from the CPU"),
        (exclusive_limit, "differs from the CPU"),
        (narrow_indices, "int32"),
        (unrepeatable, "between two runs"),
        (scribbles, "was modified"),
        (lambda *buffers, k, limit: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_the_suite_catches_a_faulty_kernel(kernel, text):
    vl.register_backend("mlu", SimpleNamespace(nearest=kernel))
    report = check_device("mlu", match="knn-limited")
    assert text in report.failures["neighbors/knn-limited"] and str(report).endswith("0 passed, 1 failed")


@pytest.mark.parametrize(("kernel", "status"), [(plugin.nearest, 0), (exclusive_limit, 1)])
def test_the_command(kernel, status, monkeypatch, capsys):
    from voxloom.conformance.__main__ import main

    vl.register_backend("mlu", SimpleNamespace(nearest=kernel))
    monkeypatch.setattr("sys.argv", ["", "mlu", "--match", "knn-limited", "--import", "tests.runtime.simulated_mlu"])
    assert main() == status
    assert "Run by the back end: nearest" in capsys.readouterr().out
