"""What is particular to the Paddle adapter."""

import gc
import weakref

import numpy as np
import paddle
import pytest

import voxloom as vl


def convolve(features, weight):
    """On sites 0, 1 and 2."""
    return vl.subm_conv(vl.SparseTensor(features, paddle.arange(3).reshape([3, 1])), weight).features


def operands(dtype="float32"):
    shaped = ([1, 10, 100], (3, 1)), ([1, 2, 3], (3, 1, 1))
    return [paddle.to_tensor(np.reshape(values, shape), dtype, stop_gradient=False) for values, shape in shaped]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_values_and_gradients(dtype):
    x, weight = operands(dtype)
    y = convolve(x, weight)
    y.astype("float32").sum().backward()
    assert y.dtype == x.dtype
    for array, expected in ((y, [32, 321, 210]), (x.grad, [3, 6, 5]), (weight.grad, [11, 111, 110])):
        np.testing.assert_allclose(array.astype("float32").numpy().ravel(), expected, rtol=0.004)


def test_a_gradient_in_one_operand_and_its_own_gradient():
    x, weight = operands()
    (dx,) = paddle.grad(convolve(x, weight).sum(), [x], create_graph=True)
    (second,) = paddle.grad((dx * paddle.to_tensor([[1.0], [5.0], [25.0]])).sum(), [weight])
    assert (dx.flatten().tolist(), second.flatten().tolist()) == ([3, 6, 5], [6, 31, 30])


def test_strided_arrays_and_no_grad():
    x, weight = operands()
    with paddle.no_grad():
        y = convolve(paddle.concat([-x, x], 1)[:, 1:], weight)
    assert y.stop_gradient and y.flatten().tolist() == [32, 321, 210]


def test_a_result_frees_its_operands():
    gc.disable()
    try:
        x, weight = operands()
        held, y = weakref.ref(x), convolve(x, weight)
        y.sum().backward()
        del x, y
        assert held() is None
    finally:
        gc.enable()


def test_the_route_to_the_gpu_kernels(monkeypatch):
    monkeypatch.setattr("voxloom.runtime.dispatch.interpreting", True)
    x, weight = operands()
    y = convolve(x, weight)
    y.sum().backward()
    assert [array.flatten().tolist() for array in (y, x.grad, weight.grad)] == [
        [32, 321, 210],
        [3, 6, 5],
        [11, 111, 110],
    ]


def test_a_sparse_array_is_refused():
    x, weight = operands()
    with pytest.raises(TypeError, match="features is sparse"):
        convolve(x.detach().to_sparse_coo(1), weight)
