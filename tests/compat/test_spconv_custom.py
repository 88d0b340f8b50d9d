"""What custom layers use of the spconv drop-in: pairs of rows, the hash table and the flags."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import voxloom.compat.spconv.pytorch as spconv
from voxloom.compat.spconv import constants
from voxloom.compat.spconv.pytorch import functional, ops
from voxloom.compat.spconv.pytorch.core import IndiceData, scatter_nd
from voxloom.compat.spconv.pytorch.hash import HashTable
from voxloom.compat.spconv.pytorch.spatial import RemoveDuplicate


def line(*sites, device="cpu"):
    indices = torch.tensor([[0, site] for site in sites], dtype=torch.int32, device=device)
    return spconv.SparseConvTensor(torch.randn(len(sites), 2, device=device, requires_grad=True), indices, [8], 1)


def test_stored_maps_show_their_pairs(device):
    x = line(5, 0, 1, device=device)
    down = spconv.SparseConv1d(2, 1, 2, stride=2, indice_key="key").to(device)(x).indice_dict["key"]
    assert isinstance(down, IndiceData) and down.out_indices[:, 1].tolist() == [0, 2]
    assert down.indice_pairs.tolist() == [[[1, -1, -1], [0, 2, -1]], [[0, -1, -1], [1, 0, -1]]]
    assert down.indice_pair_num.tolist() == [1, 2] and down.pair_fwd.tolist() == [[1, -1], [2, 0]]
    near = spconv.SubMConv1d(2, 1, 3, indice_key="key").to(device)(x).indice_dict["key"]
    assert near.pair_bwd.tolist() == [[-1, 2, -1], [0, 1, 2], [-1, -1, 1]]


@pytest.mark.parametrize("transpose", [False, True])
def test_convolving_along_pairs(transpose):
    x, filters, geometry = line(5, 0, 1, 6), torch.randn(4, 3, 2), ([3], [2], [1], [1])
    indices, pairs, counts = ops.get_indice_pairs(x.indices, 1, [8], None, *geometry, [0], transpose=transpose)
    y = functional.indice_conv(x.features, filters, pairs, counts, len(indices), spconv.ConvAlgo.Native)
    if transpose:
        dense = F.conv_transpose1d(x.dense(), filters.permute(2, 0, 1), stride=2, padding=1)
        assert ops.get_deconv_output_size([8], *geometry, [0]) == [dense.size(2)]
    else:
        dense = F.conv1d(x.dense(), filters.mT, stride=2, padding=1)
        assert ops.get_conv_output_size([8], *geometry) == [dense.size(2)]
    assert_close(scatter_nd(indices, y, [1, dense.size(2), 4]).mT, dense)
    back = functional.indice_inverse_conv(y, filters.permute(2, 1, 0), pairs, counts, 4, spconv.ConvAlgo.Native)
    assert_close(back, torch.autograd.grad(dense.square().sum() / 2, x.features)[0], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="beyond 4 inputs and 1 outputs"):
        ops.indice_conv(x.features, filters, pairs, counts, 1)


def test_hash_table():
    table, tensor = HashTable(torch.device("cpu"), torch.int64, torch.int32), torch.tensor
    assert table.query(tensor([0]))[1].tolist() == [True]
    table.insert(tensor([5, 2**40, -3, 5]), tensor([1, 2, 3, 4]))
    assert table.insert_exist_keys(tensor([7, -3]), tensor([8, 9])).tolist() == [1, 0]
    values, missing = table.query(tensor([2**40, 7, 5, -3, 2**41]))
    assert values[~missing].tolist() == [2, 4, 9] and missing.tolist() == [False, True, False, False, True]
    assert table.assign_arange_().item() == 3
    assert [part.tolist() for part in table.items()] == [[-3, 5, 2**40], [0, 1, 2], [3]]


def test_removing_duplicates():
    x = line(3, 1, 3, 0)
    y = RemoveDuplicate()(x)
    assert y.indices[:, 1].tolist() == [3, 1, 0] and torch.equal(y.features, x.features[[0, 1, 3]])


def test_another_weight_layout_is_refused(monkeypatch):
    monkeypatch.setattr(constants, "FILTER_HWIO", True)
    with pytest.raises(NotImplementedError, match="always KRSC"):
        spconv.SubMConv3d(1, 1, 1)
