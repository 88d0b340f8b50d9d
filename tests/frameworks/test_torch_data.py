"""Batches: collating, padding, overwriting, and work in other processes."""

import os
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import voxloom as vl
from tests.frameworks import scans
from tests.frameworks.scans import gradients, network, scan
from voxloom.runtime.dispatch import Kernel


def forbid_planning(monkeypatch):
    call = Kernel.__call__

    def checked(kernel, *buffers, **options):
        assert not kernel.name.startswith(("plan_", "index_"))
        return call(kernel, *buffers, **options)

    monkeypatch.setattr(Kernel, "__call__", checked)


def test_collate_numbers_clouds_and_joins_the_rest():
    pair = vl.SparseTensor(np.float32([[1], [2]]), np.array([[0], [0]]), batch=np.array([1, 0])).pad(3)
    tensors = [pair, vl.SparseTensor(torch.ones(0, 1), torch.ones(0, 1).int()), pair]
    samples = [{"x": x, "rest": (np.arange(len(x.sites))[::-1], 2.5, "name")} for x in tensors]
    batch = vl.nn.collate(samples)
    assert batch["x"].batch.tolist() == [1, 0, -1, 4, 3, -1] and batch["x"].batch_size == 5
    assert batch["x"].features.flatten().tolist() == [1, 2, 0] * 2
    labels, numbers, names = batch["rest"]
    assert (labels.tolist(), numbers.tolist(), names) == ([2, 1, 0] * 2, [2.5] * 3, ["name"] * 3)
    with pytest.raises(ValueError, match="sample 1 has a SparseTensor of 3 channels"):
        vl.nn.collate([pair, scan(0)])
    with pytest.raises(ValueError, match="empty"):
        vl.nn.collate([])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_voxelise_and_plan(method, monkeypatch):
    model, clouds = network().eval(), scans.Clouds()
    expected = [gradients(model, vl.nn.collate([clouds[i], clouds[i + 1]])) for i in (0, 2)]  # starts the thread pool
    collate = partial(vl.nn.collate, plan=model.plan)
    batches = list(
        DataLoader(clouds, 2, num_workers=1, collate_fn=collate, multiprocessing_context=method, timeout=300)
    )
    forbid_planning(monkeypatch)
    assert_close([gradients(model, x) for x in batches], expected, rtol=0, atol=0)


def test_pickled_sites_keep_their_maps_and_can_plan_more(monkeypatch):
    x = scan(0)
    network().plan(x.sites)
    loaded, coarse = pickle.loads(pickle.dumps((x, x.sites.downsample(2))))
    assert loaded.sites.downsample(2) is coarse and loaded.to("cpu").sites is loaded.sites
    assert_close(coarse.downsample(2).coords, (x.coords // 4).unique(dim=0))
    forbid_planning(monkeypatch)
    assert_close(gradients(network(), loaded), gradients(network(), x))


@pytest.mark.parametrize("device", ["numba", pytest.param("triton", marks=pytest.mark.slow)], indirect=True)
def test_copy_refreshes_every_map_in_place(device):
    weight, fixed = torch.randn(3, 1, 1, 3, 3, device=device, requires_grad=True), scan(9, 400, device)

    def run(x):
        y = vl.sparse_conv(vl.sparse_pool(vl.subm_conv(x, weight), 2), weight, onto=fixed)
        y = vl.sparse_conv(y, weight, onto=x).features
        return y, *torch.autograd.grad(y.square().sum(), weight)

    static, source = scan(0, 64, device).pad(64), scan(1, 40, device)
    static.sites.downsample(2, capacity=60)
    run(static)
    table = static.sites.subm_map((3, 1, 1))._taps.table
    y, gradient = run(static.copy_(source))
    assert static.sites.subm_map((3, 1, 1))._taps.table is table
    assert_close((y[: len(source.sites)], gradient), run(source), rtol=1e-4, atol=1e-4)


def test_a_scan_that_does_not_fit_overwrites_nothing():
    static = scan(0, 10).pad(100)
    static.sites.downsample(2, capacity=10)
    before = static.coords.clone(), static.features.clone()
    for draws, message in [(300, "capacity is 100"), (50, "capacity is 10")]:
        with pytest.raises(ValueError, match=message):
            static.copy_(scan(1, draws))
    assert_close((static.coords, static.features), before)
    with pytest.raises(TypeError, match="NumPy arrays"):
        vl.Sites(np.zeros((1, 1), int)).to("cpu")


@pytest.mark.slow
def test_two_ranks_train_like_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.multiprocessing.spawn(scans.train_rank, (tmp_path,), 2)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step, sizes in enumerate(scans.RANK_SIZES):
        optimizer.zero_grad()
        for rank, draws in enumerate(sizes):
            (model(scan(2 * step + rank, draws)).features.square().sum() / 2).backward()
        optimizer.step()
    for rank in range(2):
        for parameters in torch.load(tmp_path / f"{rank}.pt"):
            assert_close(parameters, list(model.parameters()), rtol=1e-4, atol=1e-5)
