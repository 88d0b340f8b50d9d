"""The costs, compiled by Triton, and reading their arguments from memory."""

import triton
import triton.language as tl

from voxloom.registration import costs


@triton.jit
def _max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _sqrt(a: tl.tensor) -> tl.tensor:
    return tl.sqrt(a)


@triton.jit
def _exp(a: tl.tensor) -> tl.tensor:
    return tl.exp(a)


@triton.jit
def _log(a: tl.tensor) -> tl.tensor:
    return tl.log(a)


_CONSTANTS = {name: tl.constexpr(value) for name, value in vars(costs).items() if type(value) is int}
_COSTS = costs.compiled(triton.jit, tl=tl, Any=tl.tensor, max=_max, sqrt=_sqrt, exp=_exp, log=_log, **_CONSTANTS)
dot, cross, plus, rotated = _COSTS["dot"], _COSTS["cross"], _COSTS["plus"], _COSTS["rotated"]
pair_sums, tangent_slope = _COSTS["pair_sums"], _COSTS["tangent_slope"]


@triton.jit
def row(array: tl.tensor, i: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    at = array + i.to(tl.int64) * WIDTH
    x, y, z = tl.load(at, live, 0.0), tl.load(at + 1, live, 0.0), tl.load(at + 2, live, 0.0)
    return x.to(tl.float64), y.to(tl.float64), z.to(tl.float64)
