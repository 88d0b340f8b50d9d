"""What a point's neighbours say of it."""

import math

import numpy as np

from voxloom.registration import costs
from voxloom.registration.features import ANGLE_BORDERS, BINS
from voxloom.runtime.jit import cpu_inline, cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import Memory, Value, Variable, loop, maximum, minimum, traced, vector, where

_COSTS = costs.compiled(cpu_inline)
dot, cross, plus, tangent_slope = _COSTS["dot"], _COSTS["cross"], _COSTS["plus"], _COSTS["tangent_slope"]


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


def spfh(points: np.ndarray, normals: np.ndarray, neighbors: np.ndarray, splits: np.ndarray) -> tuple[np.ndarray]:
    histograms = np.zeros((len(points), 33), points.dtype)
    parallel(_spfh, len(points), points, normals, neighbors, splits, histograms, grain=64)
    return (histograms,)


@cpu_inline
def _bin(cosine: float) -> int:
    return min(max(int(5.5 * (cosine + 1)), 0), 10)


@cpu_kernel
def _spfh(
    start: int,
    stop: int,
    points: np.ndarray,
    normals: np.ndarray,
    neighbors: np.ndarray,
    splits: np.ndarray,
    histograms: np.ndarray,
) -> None:
    # The Darboux frame (u, v, w) stands on whichever of the two normals is nearer to the line between the points.
    for i in range(start, stop):
        share = 100 / (splits[i + 1] - splits[i] - 1)
        for edge in range(splits[i] + 1, splits[i + 1]):
            j = neighbors[edge]
            d, u, n = plus(_row(points, j), -1.0, _row(points, i)), _row(normals, i), _row(normals, j)
            if abs(dot(u, d)) < abs(dot(n, d)):
                d, u, n = (-d[0], -d[1], -d[2]), n, u
            v = cross(d, u)
            length, theta, alpha, phi = math.sqrt(dot(v, v)), 5, 5, 5
            if length > 0:
                x, y = dot(u, n) * length, dot(cross(u, v), n)
                steps, hypotenuse = 0, math.sqrt(x * x + y * y)
                for border in ANGLE_BORDERS:
                    steps += x < border * hypotenuse
                theta = 5 - steps if y < 0 else 5 + steps
                alpha, phi = _bin(dot(v, n) / length), _bin(dot(u, d) / math.sqrt(dot(d, d)))
            histograms[i, theta] += share
            histograms[i, 11 + alpha] += share
            histograms[i, 22 + phi] += share


def shell_histograms(*arrays: np.ndarray, radius: float) -> tuple[np.ndarray]:
    histograms = np.empty((len(arrays[0]), 48), np.float32)
    parallel(_shell_histograms, len(histograms), tuple(map(np.ascontiguousarray, arrays)), radius, histograms, grain=64)
    return (histograms,)


@traced
def _describe_point(histograms: Memory, arrays: tuple[Memory, ...], radius: Value, i: Value) -> None:
    # A lane is a bin of a shell. Offsets are in radii.
    points, normals, others, other_normals, neighbors, splits = arrays
    real, zero = histograms.kind, histograms.constant(0)
    p, n = [points[3 * i + axis] for axis in range(3)], [normals[3 * i + axis].to(real) for axis in range(3)]

    def offset(j: Value) -> list[Value]:
        return [((others[3 * j + axis] - p[axis]) * (1 / radius)).to(real) for axis in range(3)]

    height = Variable(zero)
    with loop(splits[i], splits[i + 1]) as edge:
        d = offset(neighbors[edge])
        height.value += costs.dot(d, n) * (1 - costs.dot(d, d))
    n = [where(height.value < 0, -part, part) for part in n]

    kinds = [kind for kind, count in enumerate(BINS) for _ in range(count)]
    counts, places = (vector([zero.constant(x) for x in xs]) for xs in zip(*((c, b) for c in BINS for b in range(c))))
    total, shells = Variable(zero.constant(1e-6)), [Variable(zero.spread(16)) for _ in range(3)]
    with loop(splits[i], splits[i + 1]) as edge:
        j = neighbors[edge]
        d, m = offset(j), [other_normals[3 * j + axis].to(real) for axis in range(3)]
        cosine = costs.dot(n, m)
        roots = maximum(vector([costs.dot(d, d), 1 - cosine * cosine]), 1e-12).call("sqrt")
        length, inverse = roots[0], 1 / roots[0]
        angles = vector([(costs.dot(d, n) * inverse + 0.6) * 0.625, (costs.dot(d, m) * inverse).call("fabs"), roots[1]])
        at = minimum(maximum(angles.shuffled(kinds) * counts - 0.5, 0), counts - 1)
        weight = maximum(minimum(4 - 4 * length, 1), 0)
        shares = maximum(1 - (at - places).call("fabs"), 0) * weight
        depth = minimum(maximum((length - 0.25) * (1 / 0.3), 0), 2)
        for number, shell in enumerate(shells):
            shell.value += shares * maximum(1 - (depth - number).call("fabs"), 0)
        total.value += 3 * weight
    for number, shell in enumerate(shells):
        histograms[48 * i + 16 * number] = (shell.value / total.value).call("sqrt")


@cpu_kernel
def _shell_histograms(
    start: int, stop: int, arrays: tuple[np.ndarray, ...], radius: float, histograms: np.ndarray
) -> None:
    for i in range(start, stop):
        _describe_point(histograms, arrays, radius, i)
