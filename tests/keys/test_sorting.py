"""The radix sort against NumPy's stable sort."""

import numpy as np
import pytest
import torch

from voxloom.keys.cpu import sort_keys


@pytest.mark.parametrize("count", [0, 1, 33, 1001, 5002, 70_003, 300_000])
@pytest.mark.parametrize("bits", [1, 7, 29, 46, 63])
def test_keys_sort_stably(count, bits):
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 2**bits - 1, count, endpoint=True) >> rng.choice([0, bits // 2, bits - 1], count)
    ordered, order = sort_keys(keys.copy(), bits)
    np.testing.assert_array_equal(order, keys.argsort(kind="stable"))
    np.testing.assert_array_equal(ordered, np.sort(keys))
    assert order.dtype == np.int32


def test_keys_that_are_in_order_stay():
    keys = np.arange(2000) // 3
    ordered, order = sort_keys(keys.copy(), 10)
    assert ordered.tolist() == keys.tolist() and order.tolist() == list(range(2000)) and order.dtype == np.int32


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("count", [0, 1, 300, 4500, 2**17])
def test_the_merge_sort(device, interpreted, count):
    from voxloom.keys.cuda.sorting import merge_sort

    if count > 300 and interpreted:
        pytest.skip("a second merge is too slow for the interpreter")
    random = np.random.default_rng(0)
    keys = random.choice([-(2**63), 2**63 - 2, *random.integers(-(2**63), 2**63 - 1, count // 3)], count)
    assert merge_sort(torch.tensor(keys, device=device)).tolist() == sorted(keys)
