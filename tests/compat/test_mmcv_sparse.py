"""The sparse convolution of `mmcv._ext`, against a loop over the pairs that it returns."""

import pytest
import torch

from voxloom.compat.extensions import mmcv as ext


def plan(device, places, subm):
    """A kernel of 3 along a line of 6 cells, at stride 2 unless `subm`."""
    indices = torch.tensor([[0, 0, place] for place in places], dtype=torch.int32, device=device).reshape(-1, 3)
    window = [1, 3], [1, 2], [0, 1], [1, 1], [0, 0]
    return ext.get_indice_pairs_2d_forward(indices, 1, [1, 6 if subm else 3], [1, 6], *window, subm, 0)


def test_pairs_list_each_taps_links_first(device):
    indices, pairs, counts = plan(device, [4, 1, 0], False)
    assert indices[:, 2].tolist() == [0, 1, 2] and counts.tolist() == [1, 2, 1]
    assert pairs.tolist() == [[[1, -1, -1], [1, -1, -1]], [[0, 2, -1], [2, 0, -1]], [[1, -1, -1], [0, -1, -1]]]


@pytest.mark.parametrize(
    ("places", "subm", "inverse", "copied"),
    [([4, 1, 0], 1, 0, False), ([4, 1, 0], 0, 1, True), ([4, 1, 4, 0], 0, 0, False), ([4, 1, 4, 0], 0, 1, False)],
)
def test_convolution_follows_the_pairs(device, places, subm, inverse, copied):
    """The kernel's second row is beyond the pairs' taps, as when a larger layer reuses an indice_key."""
    indices, pairs, counts = plan(device, places, subm)
    inputs, outputs = (len(indices), len(places)) if inverse else (len(places), len(indices))
    x, filters = (torch.randn(shape, device=device, requires_grad=True) for shape in [(inputs, 2), (2, 3, 2, 3)])
    expected, gradient = x.new_zeros(outputs, 3), torch.randn(outputs, 3, device=device)
    for weight, links, count in zip(filters[0], pairs.flip(1) if inverse else pairs, counts):
        expected = expected.index_add(0, links[1, :count], x[links[0, :count]] @ weight)
    plan_arguments = pairs.clone() if copied else pairs, counts
    with torch.no_grad():
        y = ext.indice_conv_forward(x, filters, *plan_arguments, outputs, inverse, subm)
        gradients = ext.indice_conv_backward(x, filters, gradient, *plan_arguments, inverse, subm)
    torch.testing.assert_close([y, *gradients], [expected, *torch.autograd.grad(expected, [x, filters], gradient)])


def test_no_sites():
    indices, pairs, counts = plan("cpu", [], False)
    assert ext.indice_conv_forward(torch.ones(0, 2), torch.ones(1, 3, 2, 4), pairs, counts, 0, 0, 0).shape == (0, 4)
    assert indices.shape == (0, 3) and pairs.shape == (3, 2, 0)


def test_pairs_that_do_not_fit_are_refused():
    (_, pairs, counts), x, filters = plan("cpu", [4, 1, 0], True), torch.ones(3, 2), torch.ones(1, 3, 2, 4)
    for arguments, message in [
        ((x[:2], filters, pairs), "take 3 rows to 3"),
        ((x[:2], filters, pairs.clone()), "beyond 2 inputs"),
        ((x, filters[:, :2], pairs), "2 taps"),
    ]:
        with pytest.raises(ValueError, match=message):
            ext.indice_conv_forward(*arguments, counts, 3, 0, 1)
