"""The radix sort against NumPy's stable sort."""

import numpy as np
import pytest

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
