"""What a point's neighbours say of it."""

import numpy as np

from voxloom.registration.costs import compiled
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel

_COSTS = compiled(cpu_inline)
dot, plus, tangent_slope = _COSTS["dot"], _COSTS["plus"], _COSTS["tangent_slope"]


def color_gradients(
    points: np.ndarray, normals: np.ndarray, intensities: np.ndarray, neighbors: np.ndarray, *, ridge: float
) -> tuple[np.ndarray]:
    colors = np.empty((len(points), 4), points.dtype)
    parallel(_color_gradients, len(points), points, normals, intensities, neighbors, ridge, colors, grain=512)
    return (colors,)


@cpu_inline
def _row(array: np.ndarray, i: int) -> tuple[float, float, float]:
    return np.float64(array[i, 0]), np.float64(array[i, 1]), np.float64(array[i, 2])


@cpu_kernel
def _color_gradients(
    start: int,
    stop: int,
    points: np.ndarray,
    normals: np.ndarray,
    intensities: np.ndarray,
    neighbors: np.ndarray,
    ridge: float,
    colors: np.ndarray,
) -> None:
    for i in range(start, stop):
        q, n, count = _row(points, i), _row(normals, i), 0
        x = y = z = b = slope = (0.0, 0.0, 0.0)
        for k in range(neighbors.shape[1]):
            j = np.intp(neighbors[i, k])
            if j >= 0:
                offset = plus(_row(points, j), -1.0, q)
                t = plus(offset, -dot(offset, n), n)
                x, y, z = plus(x, t[0], t), plus(y, t[1], t), plus(z, t[2], t)
                b = plus(b, np.float64(intensities[j]) - intensities[i], t)
                count += 1
        if count >= 4:
            slope = tangent_slope(n, x, y, z, b, ridge)
        colors[i, 0], colors[i, 1], colors[i, 2] = slope
        colors[i, 3] = intensities[i]
