"""The radix sort against NumPy's stable sort."""

import numpy as np
import pytest

from voxloom.keys.cpu import sort_keys


@pytest.mark.parametrize("count", [0, 1, 2, 33, 1000, 5000, 70_000])
@pytest.mark.parametrize("bits", [1, 7, 29, 46, 50, 63])
def test_keys_sort_stably(count, bits):
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 2**bits - 1, count, endpoint=True) >> rng.choice([0, bits // 2, bits - 1], count)
    ordered, order = sort_keys(keys.copy(), bits)
    np.testing.assert_array_equal(order, keys.argsort(stable=True))
    np.testing.assert_array_equal(ordered, np.sort(keys))
    assert order.dtype == np.int32
