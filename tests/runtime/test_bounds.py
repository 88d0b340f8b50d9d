"""Bounds checks on SIMD loads and stores, which `make test-bounds` relies on."""

import numba
import numpy as np
import pytest

from voxloom.runtime.tracing import traced

LANES = 8


@traced
def _copy_run(source, at, target, to) -> None:
    target[to] = source.run(at, LANES)


def copy_run(source, at, target, to):
    _copy_run(source, at, target, to)


def test_a_vector_may_touch_the_end_of_its_array_but_not_pass_it():
    checked = numba.njit(boundscheck=True)(copy_run)
    source, target = np.arange(LANES + 3, dtype=np.float32), np.zeros(LANES, np.float32)
    checked(source, 3, target, 0)
    np.testing.assert_array_equal(target, source[3:])
    for at, to in (4, 0), (-1, 0), (0, 1), (0, -1):
        with pytest.raises(IndexError):
            checked(source, at, target, to)
