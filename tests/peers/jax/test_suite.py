"""The shared suite, for JAX on its default device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.frameworks import suite
from tests.frameworks.cases import CASES


class TestJax(suite.Tangents):
    example = "train_jax.py"
    array, numpy = staticmethod(jnp.asarray), staticmethod(np.asarray)

    def owns(self, value):
        return isinstance(value, jax.Array) and value.device == jax.devices()[0]

    def grad(self, function):
        return lambda *variables: jax.grad(function, range(len(variables)))(*variables)

    def jvp(self, function, primals, tangents):
        return jax.jvp(function, primals, tangents)[1]

    @pytest.mark.parametrize("name", CASES)
    def test_jit(self, name):
        case = CASES[name]
        variables, constants = self.arrays(case.variables), self.arrays(case.constants)
        compiled = jax.jit(lambda *variables: case.call(*variables, *constants))
        if not case.static:
            with pytest.raises(ValueError, match="size depends on the data"):
                compiled(*variables)
        elif variables:
            self.check(case, compiled(*variables))
            suite.check_gradients(case, jax.jit(self.grad(self.energy(case)))(*variables))
        elif name == "box_nms":  # its size follows from the constants, so they cannot be traced
            self.check(case, compiled())
            with pytest.raises(ValueError, match="size depends on the data"):
                jax.jit(case.call)(*constants)
        else:
            self.check(case, jax.jit(case.call)(*constants))
