"""The planners, on random lattices, against a dictionary of sites."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import voxloom as vl
from tests.sparse.reference import line, links, random_tensor, site_list
from voxloom.sparse import counting
from voxloom.sparse.window import Window


def read(kernel_map):
    book = kernel_map.rulebook()
    assert book.counts.tolist() == np.bincount(book.taps.cpu(), minlength=len(book.counts)).tolist()
    rules = list(zip(book.taps.tolist(), book.inputs.tolist(), book.outputs.tolist()))
    lists = kernel_map.lists()
    owners = np.repeat(np.arange(len(kernel_map.sites)), np.diff(lists.splits.cpu()))
    assert list(zip(lists.taps.tolist(), lists.indices.tolist(), owners)) == sorted(rules, key=lambda r: (r[2], r[0]))
    return rules


def expected_rules(found, outputs):
    rows = {site: row for row, site in enumerate(outputs)}
    return sorted((tap, row, rows[site]) for tap, row, site in found if site in rows)


@pytest.mark.parametrize("seed", range(12))
def test_random_lattices(device, seed):
    rng = np.random.default_rng(seed)
    ndim, transposed = seed % 4 + 1, seed % 3 == 0
    shape, most = tuple(rng.integers(2, (60, 12, 6, 4)[ndim - 1], ndim).tolist()), (6, 5, 4, 3)[ndim - 1]
    x, onto = (random_tensor(rng, shape, 1, device, clouds=n, low=-3, bounded=False) for n in (2, 3))
    kernel, stride, padding, dilation = (rng.integers(low, most, ndim).tolist() for low in (1, 1, 0, 1))
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    plan = x.sites.transpose_map if transposed else x.sites.conv_map
    found = list(links(site_list(x), kernel, stride, padding, dilation, transposed))
    generated = plan(kernel, **options)
    assert site_list(generated.sites) == sorted({site for *_, site in found})
    assert read(generated) == expected_rules(found, site_list(generated.sites))
    assert read(plan(kernel, onto=onto, **options)) == expected_rules(found, site_list(onto))

    odd = [k | 1 for k in kernel]
    for sites in (x.sites, generated.sites) if len(generated.sites) < 200 else (x.sites,):
        found = links(site_list(sites), odd, 1, np.array(odd) // 2 * dilation, dilation, False)
        assert read(sites.subm_map(odd, dilation=dilation)) == expected_rules(found, site_list(sites))


def test_padding_rows_feed_nothing(device):
    coords, batch = torch.tensor([[0], [1], [1], [1], [7]]), torch.tensor([0, -1, 0, -1, 0])
    sites = vl.Sites(coords.to(device), batch=batch.to(device))
    assert read(sites.subm_map(3)) == [(0, 0, 2), (1, 0, 0), (1, 2, 2), (1, 4, 4), (2, 2, 0)]
    coarse = sites.downsample(2, capacity=4)
    assert site_list(coarse) == [(0, 0), (0, 3), (-1, 0), (-1, 0)]
    assert sites.conv_map(2, stride=2).sites is coarse
    assert read(coarse.transpose_map(2, stride=2, onto=sites)) == [(0, 0, 0), (1, 0, 2), (1, 1, 4)]
    with pytest.raises(ValueError, match="capacity is 1"):
        sites.downsample(2, capacity=1)


def test_large_grids_keep_sites_apart(device):
    sites = vl.Sites(torch.full((1, 3), 1999, device=device), shape=2000)
    finer = sites.transpose_map(2, stride=2).sites
    assert finer.coords.tolist() == [[x, y, z] for x in (3998, 3999) for y in (3998, 3999) for z in (3998, 3999)]
    with pytest.raises(ValueError, match="bits"):
        vl.Sites(torch.tensor([[-(2**31)] * 3, [2**31 - 1] * 3], device=device)).downsample(2)
    with pytest.raises(ValueError, match="int32"):
        vl.Sites(torch.tensor([[2**30]], device=device)).transpose_map(2, stride=4)
    ends = vl.Sites(torch.tensor([[2**31 - 1], [-(2**31)]], device=device))
    assert read(ends.subm_map(3)) == [(1, 0, 0), (1, 1, 1)]


@pytest.mark.parametrize(
    ("coords", "options", "error", "match"),
    [
        ([[1, 2], [0, 0], [1, 2]], {}, ValueError, r"\(1, 2\) more than once.*voxel_pool"),
        ([[1, 9]], {"shape": (4, 4)}, ValueError, "outside shape"),
        ([[-1, 0]], {"shape": (4, 4)}, ValueError, "outside shape"),
        ([[2**31]], {}, ValueError, "int32"),
        ([[0.5]], {}, TypeError, "float32"),
        ([[0] * 5], {}, ValueError, "1 to 4"),
        ([[0], [1]], {"batch": [0]}, ValueError, "1 rows"),
        ([[0], [1]], {"batch": [0, -2]}, ValueError, "batch runs from -2"),
        ([[0], [1]], {"batch": [0, 2], "batch_size": 2}, ValueError, "batch_size"),
    ],
)
def test_bad_sites(device, coords, options, error, match):
    options = {name: torch.tensor(v, device=device) if name == "batch" else v for name, v in options.items()}
    with pytest.raises(error, match=match):
        vl.Sites(torch.tensor(coords, device=device), **options).subm_map(1)


FIRST_OPERATORS = {
    "subm_conv": lambda x: vl.subm_conv(x, x.features.new_ones(3, 1, 1)),
    "layer": lambda x: vl.nn.SubMConv(1, 1, ndim=1).to(x.features)(x),
    "network": lambda x: vl.nn.SparseUNet(1, 1, channels=(1,), ndim=1).to(x.features).eval()(x),
    "sparse_conv": lambda x: vl.sparse_conv(x, x.features.new_ones(2, 1, 1)),
    "onto": lambda x: vl.sparse_pool(line([0], [1], x.coords.device), 2, onto=x),
    "global_pool": vl.global_pool,
    "dense": lambda x: x.dense(),
    "coo": lambda x: x.to_sparse_coo(),
    "sum": lambda x: x + x,
    "prune": lambda x: x.prune(x.batch > 0),
    "pad": lambda x: x.pad(3),
    "pickle": pickle.dumps,
    "subm_map": lambda x: x.sites.subm_map(3),
    "downsample": lambda x: x.sites.downsample(),
    "grad": lambda x: torch.func.grad(lambda w: vl.subm_conv(x, w).features.sum())(x.features.new_ones(3, 1, 1)),
}


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("name", FIRST_OPERATORS)
def test_a_gpu_reports_bad_sites_from_every_operator(device, name):
    for sites, match in ([1, 1], "more than once"), ([1, 4], "outside shape"):
        coords = torch.tensor(sites, dtype=torch.int32, device=device)[:, None]
        x = vl.SparseTensor(torch.ones(2, 1, device=device), coords, shape=4)
        coords.copy_(torch.arange(2)[:, None])  # too late
        for _ in range(2):
            with pytest.raises(ValueError, match=match), torch.no_grad():
                FIRST_OPERATORS[name](x)


@pytest.mark.parametrize("device", ["numba", pytest.param("triton", marks=pytest.mark.slow)], indirect=True)
def test_oversized_maps_are_refused(device):
    sites = vl.Sites(torch.arange(70_000, device=device)[:, None])
    with pytest.raises(ValueError, match="limit"):  # it is small, but its reversal is not
        sites.conv_map(32_001, onto=vl.Sites(sites.coords[:1]))
    with pytest.raises(ValueError, match="limit"):
        sites.subm_map(32_001)
    with pytest.raises(ValueError, match="kernel_size"):
        sites.subm_map(2**15 + 1)


def test_oversized_maps_are_refused_before_planning(device, monkeypatch):
    sites, one = (vl.Sites(40 * torch.arange(n, device=device)[:, None].repeat(1, 3)) for n in (1500, 1))
    monkeypatch.setattr("voxloom.sparse.planners._plan_generated", lambda *_, **__: pytest.fail("planned"))
    for plan in (
        lambda: sites.transpose_map(31),
        lambda: sites.conv_map(31, stride=2),
        lambda: one.downsample(2, capacity=2**30),
    ):
        with pytest.raises(ValueError, match="the limit is 2,147,483,647"):
            plan()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_the_census_refuses_exactly_what_is_too_large(monkeypatch, convert, transposed):
    x = random_tensor(np.random.default_rng(0), (9, 8), 1, "cpu", clouds=2, low=-3, bounded=False)
    window = Window((3, 4), (2, 3), (1, 0), (2, 1))
    reached = {site for *_, site in links(site_list(x), *window, transposed) if min(site) >= 0 and max(site) < 7}
    arrays = [convert(array.numpy()) for array in (x.pad(200).coords, x.pad(200).batch)]
    monkeypatch.setattr(counting, "_LINKS", 24)
    monkeypatch.setattr(counting, "MAX_TABLE", 0)
    monkeypatch.setattr(counting, "check_table", lambda taps, rows: counts.append(rows))
    counts = []
    counting.check_generated(*arrays, window, transposed, (7, 7))
    assert len(counts) > 3 and max(counts[1:]) == counts[-1] == len(reached)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_edit_of_coords_or_batch_reaches_the_sites(device, mode):
    with mode():
        x = line([0, 1, 2], [1, 10, 100], device)
        for tensor in x, x.sites, x.sites.downsample(1):
            tensor.coords[2], tensor.batch.data[1] = 7, 3
        y = vl.sparse_conv(x, x.features.new_ones(3, 1, 1), padding=1, onto=x.sites.downsample(1))
    assert (site_list(y), y.features[:, 0].tolist()) == ([(0, 0), (0, 1), (0, 2)], [11, 111, 110])
    for array in ("coords", "batch"):
        with pytest.raises(ValueError, match="read-only"):
            getattr(vl.Sites(np.array([[0]])), array)[0] = 7


@pytest.mark.parametrize("ndim", [1, 3])
def test_find(device, ndim):
    rng = np.random.default_rng(ndim)
    x = random_tensor(rng, (5,) * ndim, 1, device, clouds=2, low=-3, bounded=False).pad(400)
    queries, batch = rng.integers(-5, 5, (300, ndim)), rng.integers(-1, 3, 300)
    queries[:20, 0] += 2**32
    rows = {site: row for row, site in enumerate(site_list(x)) if site[0] >= 0}
    found = x.sites.find(torch.tensor(queries, device=device), batch=torch.tensor(batch, device=device))
    assert found.dtype == torch.int64 and found.tolist() == [rows.get((b, *q), -1) for b, q in zip(batch, queries)]
    with pytest.raises(ValueError, match="of 2 clouds"):
        x.sites.find(x.coords)


def test_sites_do_not_alias_their_input(device):
    coords = torch.tensor([[0], [1]], dtype=torch.int32, device=device)
    sites = vl.Sites(coords)
    coords *= 5
    assert sites.coords.tolist() == [[0], [1]] and len(read(sites.subm_map(3))) == 4


def test_maps_die_with_their_sites():
    fixed = vl.Sites(np.array([[0], [1]]))
    gc.disable()
    try:
        sites = vl.Sites(np.array([[0], [1], [5]]))
        coarse = sites.downsample(2)
        maps = [sites.subm_map(3), coarse.transpose_map(2, stride=2, onto=sites), sites.conv_map(2, onto=sites)]
        maps += [sites.conv_map(3, onto=fixed), fixed.conv_map(3, onto=sites)]
        tables = [weakref.ref(kernel_map._taps.table) for kernel_map in maps]
        del sites, coarse, maps
        assert [table() for table in tables] == [None] * 5
    finally:
        gc.enable()


def test_planned_sites_survive_pickling():
    sites = vl.Sites(torch.tensor([[0], [1], [5]]))
    sites.downsample(2, capacity=3)
    sites.conv_map(2, onto=sites)
    assert pickle.loads(pickle.dumps(sites)).downsample(2).batch.tolist() == [0, 0, -1]
