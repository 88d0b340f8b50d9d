"""The CPU's convolution kernels at every shape of tile and layout of weights, against NumPy in float64."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

from voxloom.primitives.cpu.conv import conv
from voxloom.primitives.cpu.conv_weight import conv_weight
from voxloom.runtime.tracing import VECTOR_BYTES


def check(c_in, c_out, *, groups=1, rows=301, dtype=np.float32, store=np.asarray, mirror=False, zeros=False):
    """Compare both kernels with dense products. Returns the weight and its gradient."""
    rng = np.random.default_rng(c_in + c_out)
    table = np.array([np.where(rng.random(rows) < share, rng.permutation(rows), -1) for share in (0.02, 1, 0, 0.5)])
    x, g, weight = (rng.standard_normal(s, dtype) for s in ((rows, c_in), (rows, c_out), (4, c_in // groups, c_out)))
    x, weight, table = np.maximum(x, 0) if zeros else x, store(weight), table.astype(np.int32)
    gathered = np.pad(x.astype(float), ((0, 1), (0, 0)))[table[:: -1 if mirror else 1]].reshape(4, rows, groups, -1)
    (y,) = conv(x, weight, table, None, groups=groups, mirror=mirror)
    (dw,) = conv_weight(x, g, table, None, weight, groups=groups, mirror=mirror)
    for found, expected in (
        (y, np.einsum("tmgi,tigo->mgo", gathered, weight.reshape(4, c_in // groups, groups, -1))),
        (dw, np.einsum("tmgi,mgo->tigo", gathered, g.reshape(rows, groups, -1))),
    ):
        tolerance = 30 * np.finfo(dtype).eps * abs(expected).max()
        np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=0, atol=tolerance)
    return weight, dw


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_every_tile(dtype):
    for c_in, c_out in itertools.product((1, 3, 4, 7, 10, 17, 33), (1, 5, 8, 16, 23, 32, 47, 64, 80, 97)):
        check(c_in, c_out, dtype=dtype)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(("c_in", "c_out", "groups"), [(37, 70, 1), (36, 38, 2), (5, 5, 5)])
def test_a_gradient_is_stored_as_its_weight_is(axes, c_in, c_out, groups):
    def store(weight):
        return weight.transpose(axes).copy().transpose(np.argsort(axes))

    weight, dw = check(c_in, c_out, groups=groups, store=store, mirror=True)
    assert dw.squeeze().strides == weight.squeeze().strides


@pytest.mark.parametrize(
    "store",
    [lambda w: w[::-1, :, ::-1], lambda w: w.repeat(2, 1)[:, ::2], lambda w: np.broadcast_to(w[:, :1], w.shape)],
    ids=["reversed", "with gaps", "broadcast"],
)
def test_weights_that_are_no_dense_block(store):
    check(20, 35, store=store)


def test_partial_sums_of_a_transposed_gradient():
    check(18, 20, rows=9000, store=lambda weight: weight.transpose(2, 0, 1).copy().transpose(1, 2, 0))


@pytest.mark.slow
@pytest.mark.skipif(VECTOR_BYTES != 64, reason="the other tests use these tiles, or the CPU has no AVX2")
def test_the_tiles_of_avx2():
    code = "from tests.primitives.test_conv_cpu import *; assert VECTOR_BYTES == 32; check(79, 192, zeros=True)"
    environment = {**os.environ, "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
