"""The costs, compiled by Numba, and reading their arguments from arrays."""

import numpy as np

from voxloom.registration.costs import compiled
from voxloom.runtime.jit import cpu_inline

_COSTS = compiled(cpu_inline)
dot, plus, rotated = _COSTS["dot"], _COSTS["plus"], _COSTS["rotated"]
pair_sums, tangent_slope = _COSTS["pair_sums"], _COSTS["tangent_slope"]

Vector = tuple[float, float, float]


@cpu_inline
def row(array: np.ndarray, i: int) -> Vector:
    return np.float64(array[i, 0]), np.float64(array[i, 1]), np.float64(array[i, 2])


@cpu_inline
def unpack_pose(pose: tuple[float, ...]) -> tuple[tuple[Vector, Vector, Vector], Vector]:
    a, b, c, x, d, e, f, y, g, h, i, z = pose
    return ((a, b, c), (d, e, f), (g, h, i)), (x, y, z)
