"""The shared suite, for NumPy and PyTorch."""

import numpy as np
import pytest
import torch

from tests.frameworks import suite
from tests.frameworks.cases import CASES


class TestNumPy(suite.Values):
    array = numpy = staticmethod(np.array)

    def owns(self, value):
        return type(value) is np.ndarray

    @pytest.mark.parametrize("name", CASES)
    def test_views_are_read_like_copies_and_left_alone(self, name):
        case = CASES[name]
        originals = case.variables + case.constants
        views = [np.asfortranarray(np.repeat(array[::-1], 2, -1))[::-1][..., ::2] for array in originals]
        for view in views:
            view.flags.writeable = False
        for result, expected in zip(case.call(*views), case.call(*originals)):
            np.testing.assert_array_equal(result, expected)
        for view, original in zip(views, originals):
            np.testing.assert_array_equal(view, original)


class TestTorch(suite.Tangents):
    example = "train_torch.py"
    device = "cpu"

    def array(self, value):
        return torch.tensor(value, device=self.device)

    def numpy(self, tensor):
        return tensor.numpy(force=True)

    def owns(self, value):
        return type(value) is torch.Tensor and value.device.type == self.device

    def grad(self, function):
        def gradients(*variables):
            variables = [variable.requires_grad_() for variable in variables]
            return torch.autograd.grad(function(*variables), variables, create_graph=True)

        return gradients

    def jvp(self, function, primals, tangents):
        return torch.func.jvp(function, tuple(primals), tuple(tangents))[1]

    @pytest.mark.parametrize("name", suite.DIFFERENTIABLE)
    def test_func_grad(self, name):
        case = CASES[name]
        places = tuple(range(len(case.variables)))
        gradients = torch.func.grad(self.energy(case), places)(*self.arrays(case.variables))
        suite.check_gradients(case, [self.numpy(gradient) for gradient in gradients])

    @pytest.mark.parametrize("name", suite.DIFFERENTIABLE)
    def test_transposed_inputs_and_the_gradient_of_a_sum(self, name):
        case = CASES[name]
        dense, constants = [x.requires_grad_() for x in self.arrays(case.variables)], self.arrays(case.constants)
        views = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in dense + constants]
        y = case.call(*dense, *constants)[0]
        expected = torch.autograd.grad(y, dense, torch.ones_like(y))
        torch.testing.assert_close(torch.autograd.grad(case.call(*views)[0].sum(), dense), expected, rtol=0, atol=1e-5)


@pytest.mark.gpu
class TestTorchOnGpu(TestTorch):
    device = "cuda"
