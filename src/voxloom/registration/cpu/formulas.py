"""The costs, as traced steps call them."""

from operator import methodcaller

from voxloom.registration.costs import compiled
from voxloom.registration.cpu.tracing import FLOAT64, Memory, Value, maximum

_FUNCTIONS = {name: methodcaller("call", name) for name in ("sqrt", "exp", "log")}
pair_sums = compiled(lambda function: function, max=maximum, **_FUNCTIONS)["pair_sums"]


def row(array: Memory, i: Value, width: int = 3) -> list[Value]:
    """The columns of some rows of an array, in float64."""
    return [(array + column)[i * width].to(FLOAT64) for column in range(width)]
