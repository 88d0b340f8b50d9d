"""Conversions, sums and pruning."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import voxloom as vl
from tests.sparse.reference import assert_same_with_gradients, line, random_tensor, scatter, site_list
from voxloom.sparse import flattening


@pytest.mark.parametrize("shape", [(7,), (4, 3, 5), (2, 3, 2, 3)])
def test_dense_and_back(device, shape):
    x = random_tensor(np.random.default_rng(0), shape, 3, device)
    assert x.dense().is_contiguous()
    assert_same_with_gradients(x.dense(), scatter(x), (x.features,))
    back = vl.SparseTensor.from_dense(scatter(x))
    assert site_list(back) == sorted(site_list(x))
    assert_same_with_gradients(scatter(back), scatter(x), (x.features,))


def test_coo_and_back(device):
    x = random_tensor(np.random.default_rng(0), (4, 3), 2, device)
    torch.testing.assert_close(x.to_sparse_coo().to_dense(), scatter(x).movedim(1, -1))
    assert_same_with_gradients(scatter(vl.SparseTensor.from_sparse_coo(x.to_sparse_coo())), scatter(x), (x.features,))


def test_padding_is_left_out_of_conversions(device):
    x = line([1, 1, 0], [2, 9, 3], device, batch=torch.tensor([0, -1, 1], device=device), shape=2)
    assert x.dense().tolist() == [[[0, 2]], [[3, 0]]]
    assert x.to_sparse_coo().to_dense().ravel().tolist() == [0, 2, 3, 0]


def test_sum_on_different_sites(device):
    rng = np.random.default_rng(0)
    a, b = (random_tensor(rng, (5, 4), 2, device) for _ in range(2))
    total = a + b
    assert site_list(total) == sorted({*site_list(a), *site_list(b)})
    assert_same_with_gradients(scatter(total), scatter(a) + scatter(b), (a.features, b.features))
    assert (a + a).sites is a.sites


def test_prune(device):
    x = random_tensor(np.random.default_rng(0), (5, 4), 2, device)
    keep = x.features[:, 0] > 0
    pruned = x.prune(keep)
    assert torch.equal(pruned.coords, x.coords[keep]) and torch.equal(pruned.batch, x.batch[keep])
    assert_same_with_gradients(pruned.features, x.features[keep], (x.features,))


def test_the_same_in_numpy():
    grid = np.array([[[0, 2, 0, 5]], [[0, 0, 0, 0]]], np.float16)
    x = vl.SparseTensor.from_dense(grid)
    total = (x + x.prune(np.array([False, True]))).dense()
    assert total.dtype == np.float16 and total.tolist() == [[[0, 2, 0, 10]], [[0, 0, 0, 0]]]


def test_refusals():
    x = line([0, 1], [1, 2], "cpu")
    with pytest.raises(ValueError, match="no shape"):
        x.dense()
    with pytest.raises(ValueError, match="3 rows"):
        x.with_features(torch.ones(3, 1))
    with pytest.raises(ValueError, match="channels"):
        x + x.with_features(torch.ones(2, 2))
    with pytest.raises(ValueError, match="limit"):
        vl.SparseTensor(np.ones((1, 1)), np.zeros((1, 3), int), shape=2000).dense()
    with pytest.raises(ValueError, match="2,000,000,001 clouds"):
        vl.global_pool(line([0], [1], "cpu", batch=torch.tensor([2 * 10**9])))
    with pytest.raises(ValueError, match="output's shape is 4294967294"):
        vl.Sites(x.coords, shape=2**30).transpose_map(2, stride=4)
    with pytest.raises(TypeError, match="stride is None"):
        vl.sparse_conv(x, torch.ones(2, 1, 1), stride=None)


@pytest.mark.parametrize(
    "change", [lambda a: a * 2, lambda a: a - 1, lambda a: a[:2], lambda a: a[..., :1], lambda a: a.double()]
)
def test_maps_that_a_framework_rebuilds_are_checked(device, change):
    """This is what `jax.tree.map` and `tf.nest.map_structure` do to every array."""
    x, weight = line([0, 1, 2], [1, 2, 3], device), torch.ones(3, 1, 1, device=device)
    expected = vl.subm_conv(x, weight).features
    (*others, table), layout = flattening.flatten(x.sites)

    def convolve(table):
        sites = flattening.rebuild(layout, (*others, table))
        return vl.subm_conv(vl.SparseTensor(x.features, sites), weight).features

    assert convolve(table).equal(expected)
    with pytest.raises(ValueError, match="does not fit its sites"):
        convolve(change(table))


def test_tampered_tensors_are_refused():
    x = line([0, 1, 2], [1, 2, 3], "cpu", shape=3)
    with pytest.raises(ValueError, match="1 rows"):
        vl.subm_conv(tree_map(lambda features: features[:1], x), torch.ones(3, 1, 1))
    (coords, batch, last), layout = flattening.flatten(x.sites)
    for read in (vl.global_pool, vl.SparseTensor.dense):
        with pytest.raises(ValueError, match="the batch does not fit"):
            read(vl.SparseTensor(x.features, flattening.rebuild(layout, (coords, batch + 10**9, last))))
    with pytest.raises(TypeError, match="uint64"):
        vl.Sites(np.array([[2**64 - 1]], np.uint64))


EMPTYING = {
    "prune": lambda x: x.prune(x.batch == 0),
    "layer": lambda x: vl.sparse_pool(x, 2),  # site 4 of 5 lies in no whole window
    "sum": lambda x: line([0], [0], x.features.device, shape=5) + x.prune(x.batch == 0),
    "pad and pickle": lambda x: pickle.loads(pickle.dumps(x.prune(x.batch == 0).pad(4))),
    "collate": lambda x: vl.nn.collate([x.prune(x.batch == 0)]),
}


@pytest.mark.parametrize("name", EMPTYING)
def test_a_last_cloud_that_was_emptied_keeps_its_row(device, name):
    y = EMPTYING[name](line([0, 4], [3, 4], device, batch=torch.tensor([0, 1], device=device), shape=5))
    assert vl.global_pool(y, reduce="sum").tolist() == [[3], [0]]
    assert len(y.dense()) == len(y.to_sparse_coo()) == 2


def test_arithmetic(device):
    rng = np.random.default_rng(0)
    a, b = (random_tensor(rng, (5, 4), 2, device) for _ in range(2))
    per_channel, per_row, leaves = a.features[0].detach(), a.features[:, :1].detach(), (a.features, b.features)
    assert_same_with_gradients(scatter(2 * a - b / 4), 2 * scatter(a) - scatter(b) / 4, leaves)
    assert_same_with_gradients(scatter(-a * b * a), -scatter(a) * scatter(b) * scatter(a), leaves)
    torch.testing.assert_close((per_channel * a / per_row).features, per_channel * a.features / per_row)
    assert a.features.requires_grad and not a.detach().features.requires_grad and a.detach().sites is a.sites
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        a * a.features.new_ones(3)
    half = vl.SparseTensor(np.ones((1, 1), np.float16), np.array([[0]]))
    assert (np.float64(3) * half).features.dtype == np.float16 and (np.ones(1) * half).features.tolist() == [[1]]


def test_cat_matches_rows_by_site(device):
    x, shuffled = line([0, 4, 7], [1, 2, 3], device), line([7, 0, 4], [30, 10, 20], device)
    assert vl.cat([x, shuffled.pad(5), x]).features.tolist() == [[1, 10, 1], [2, 20, 2], [3, 30, 3]]
    for other in line([0, 4], [1, 2], device), line([0, 4, 7, 9], [1] * 4, device), line([0, 4, 8], [1] * 3, device):
        with pytest.raises(ValueError, match="of which they share"):
            vl.cat([x, other])


def test_overwriting_a_pruned_tensor_leaves_its_parent_all_its_clouds():
    x = vl.SparseTensor(torch.ones(3, 1), torch.tensor([[0], [1], [2]]), batch=torch.tensor([0, 1, 2]))
    pruned = x.prune(torch.tensor([True, True, False]))
    pruned.copy_(vl.SparseTensor(torch.ones(1, 1), torch.tensor([[4]]), batch=torch.tensor([0])))
    assert (len(vl.global_pool(x)), len(vl.global_pool(pruned))) == (3, 1)
