"""The shared suite, for Paddle in dynamic mode."""

import paddle

from tests.frameworks import suite


class TestPaddle(suite.SecondOrder):
    example = "train_paddle.py"
    array = staticmethod(paddle.to_tensor)

    def numpy(self, tensor):
        return tensor.numpy()

    def owns(self, value):
        return isinstance(value, paddle.Tensor)

    def grad(self, function):
        def gradients(*variables):
            for variable in variables:
                variable.stop_gradient = False
            return paddle.grad(function(*variables), variables, create_graph=True)

        return gradients
