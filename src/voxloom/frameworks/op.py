"""An operator, defined once for every framework."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from voxloom.frameworks.base import Array, Framework, Spec
from voxloom.frameworks.lookup import framework_of
from voxloom.runtime.dispatch import Buffer

OPS: dict[str, "Op"] = {}


class Call(NamedTuple):
    """What a derivative rule knows of a finished call. Outputs that the operator does not keep are None."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    options: dict[str, Any]


class Op:
    """A kernel with its shape rule and derivative rules, called as `op(*arrays, **options)`.

    The signature of the shape rule is that of the operator, which PyTorch's compiler and exported programs see. It
    names each array, as `Spec` or `Spec | None` (the first is never None), and then each option by keyword. An option
    is an int, float, bool or str, or a tuple of ints or floats, and may allow None. So that calls can be traced,
    options never depend on the data or on a row count: a size travels as an array of that length.

    Args:
        name: Unique among operators.
        forward: Takes buffers and options, and returns a tuple of new buffers. Checks that read
            the data belong here, since a traced array has none.
        shapes: Returns a tuple with a `Spec` per output.
        wrt: Positions of the inputs that have a gradient. Only the first output has one.
        vjp: `vjp(call, gradient, needed)` returns a gradient per entry of `wrt`, and may give None
            where `needed` is false. It is built from operators, and so has derivatives of its own.
        jvp: `jvp(call, tangents)`, with a tangent or None per entry of `wrt`, returns the first
            output's tangent. Leave it out if that output is linear in each of those inputs.
        keeps: Positions of the outputs that the rules read.
        arity: How many inputs `forward` takes, if not all. The rest are there for the derivative rules, and
            default to None in the shape rule.
        strided: Positions of the inputs that `forward` can read through any strides.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., tuple[Buffer, ...]],
        shapes: Callable[..., tuple[Spec, ...]],
        *,
        wrt: tuple[int, ...] = (),
        vjp: Callable[[Call, Array, Sequence[bool]], Sequence[Array]] | None = None,
        jvp: Callable[[Call, Sequence[Array]], Array] | None = None,
        keeps: tuple[int, ...] = (),
        arity: int | None = None,
        strided: tuple[int, ...] = (),
    ) -> None:
        self.name, self.forward, self.shapes = name, forward, shapes
        self.wrt, self.vjp, self.jvp = wrt, vjp, jvp or self._linear_jvp
        self.linear = jvp is None
        self.keeps, self.arity, self.strided = keeps, arity, strided
        OPS[name] = self

    def __call__(self, *arrays: Array, **options: Any) -> tuple[Array, ...]:
        return framework_of(arrays[0]).apply(self, arrays, options)

    def specs(self, framework: Framework, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Spec, ...]:
        """Describe the outputs of a call without making it."""
        return self.shapes(*map(framework.spec, arrays[: self.arity]), **options)

    def narrow(
        self, framework: Framework, results: Sequence[Array], arrays: Sequence[Array], options: dict[str, Any]
    ) -> tuple[Array, ...]:
        """Cast back the results of a call whose half-precision inputs the CPU widened."""
        specs = self.specs(framework, arrays, options)
        return tuple(framework.astype(result, spec.dtype) for result, spec in zip(results, specs))

    def _linear_jvp(self, call: Call, tangents: Sequence[Array]) -> Array:
        terms = [
            self(*call.inputs[:position], tangent, *call.inputs[position + 1 :], **call.options)[0]
            for position, tangent in zip(self.wrt, tangents)
            if tangent is not None
        ]
        return sum(terms[1:], terms[0])
