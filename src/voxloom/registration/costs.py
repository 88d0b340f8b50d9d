"""What one matched pair adds to the normal equations, for every cost and robust weight.

Both back ends compile these functions, on SIMD vectors or on Triton's blocks of pairs, so they hold
only arithmetic, tuples, calls of each other, `max`, `sqrt`, `exp` and `log`. A vector is a 3-tuple.

With d = p - q, every cost is s|d|² + α(u·d)² + β(v·d + c)² for some numbers s, α, β, c and vectors u, v:

| Cost           | s   | u       | v                    |
|----------------|-----|---------|----------------------|
| point_to_point | 1   |         |                      |
| point_to_plane |     | n       |                      |
| symmetric      |     | n + m   |                      |
| colored        |     | n       | the colour gradient  |
| gicp           | 1/2 | n + m   | n - m                |

n is the target's normal and m the moved source's. For GICP, u and v are eigenvectors of
C_q + R C_p Rᵀ = 2I - (1 - ε)(nnᵀ + mmᵀ), which gives its inverse without any elimination.
"""

from math import exp, log, sqrt
from types import FunctionType
from typing import Any

METHODS = ("point_to_point", "point_to_plane", "symmetric", "colored", "gicp")
POINT_TO_POINT, POINT_TO_PLANE, SYMMETRIC, COLORED, GICP = range(5)
L2, L1, HUBER, CAUCHY, GEMAN_MCCLURE, TUKEY, GENERALIZED, WELSCH = range(8)

# The sums: the lower triangle of JᵀWJ by rows, JᵀWr, and then these.
RESIDUAL, COUNT, SQUARED_DISTANCE, MOMENTS, SLOTS = 27, 28, 29, 30, 39


def dot(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross(a: Any, b: Any) -> Any:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def plus(a: Any, factor: Any, b: Any) -> Any:
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


def rotated(rotation: Any, a: Any) -> Any:
    return dot(rotation[0], a), dot(rotation[1], a), dot(rotation[2], a)


def weight(kind: Any, squared: Any, squared_scale: Any, shape: Any) -> Any:
    """The robust weight of a residual, given its square. All but L1 are 1 at 0."""
    z = squared / squared_scale
    w = squared * 0.0 + 1.0
    if kind == GEMAN_MCCLURE:
        w = 1.0 / ((1.0 + z) * (1.0 + z))
    elif kind == L1:
        w = 1.0 / sqrt(max(squared, squared_scale))
    elif kind == HUBER:
        w = 1.0 / sqrt(max(z, w))
    elif kind == CAUCHY:
        w = 1.0 / (1.0 + z)
    elif kind == TUKEY:
        w = max(1.0 - z, 1.0 - w)
        w = w * w
    elif kind == GENERALIZED:
        w = exp((0.5 * shape - 1.0) * log(1.0 + z / max(w * shape - 2.0, 2.0 - w * shape)))
    elif kind == WELSCH:
        w = exp(-0.5 * z)
    return w


def pair_sums(method: Any, kind: Any, settings: Any, a: Any, d: Any, n: Any, m: Any, h: Any, contrast: Any) -> Any:
    """Return a pair's share of the sums, and the two squared residuals that its robust weights saw.

    `a` is p less the pivot that rotations turn about, `h` the target's colour gradient, and `contrast`
    the target's intensity less the source's.
    """
    squared_scale, squared_color_scale, shape, geometric, photometric, epsilon = settings
    distance = dot(d, d)
    zero = distance * 0.0
    s, alpha, beta, color_error, u, v = zero, zero, zero, zero, n, n
    if method == SYMMETRIC:
        u = plus(n, 1.0 - 2.0 * (dot(n, m) < 0.0), m)
    elif method == COLORED:
        v = plus(h, -dot(h, n), n)
    elif method == GICP:
        u, v = plus(n, 1.0, m), plus(n, -1.0, m)
    along_u, along_v = dot(u, d), dot(v, d)

    if method == POINT_TO_POINT:
        s, error, residual = zero + 1.0, distance, distance
    elif method == COLORED:
        along_v += contrast
        alpha, error = zero + geometric, geometric * along_u * along_u
        color_error = photometric * along_v * along_v
        residual = error + color_error
    elif method == GICP:
        c = 0.5 * (zero + 1.0 - epsilon)
        s, alpha, beta = zero + 0.5, 0.5 * c / (2.0 - c * dot(u, u)), 0.5 * c / (2.0 - c * dot(v, v))
        residual = s * distance + alpha * along_u * along_u + beta * along_v * along_v
        error = 2.0 * epsilon * residual  # a squared length, like the other costs' errors
    else:
        alpha, error = zero + 1.0, along_u * along_u
        residual = along_u if method == POINT_TO_PLANE else error

    w = weight(kind, error, squared_scale, shape)
    s, alpha, beta = w * s, w * alpha, w * beta
    if method == COLORED:
        beta = photometric * weight(kind, color_error, squared_color_scale, shape)

    # Moments, for the two updates that are no Gauss-Newton step: Σ w d aᵀ, or else Σa and Σd.
    nothing = (zero, zero, zero)
    m0, m1, m2 = nothing, nothing, nothing
    if method == POINT_TO_POINT:
        m0, m1, m2 = plus(nothing, w * d[0], a), plus(nothing, w * d[1], a), plus(nothing, w * d[2], a)
    elif method == SYMMETRIC:
        m0, m1, a = a, d, plus(a, -0.5, d)  # each cloud makes half the turn

    # The cost's 3 x 3 weight has columns x, y, z and its gradient is g; then J = [-[a]×, I].
    x = plus(plus((s, zero, zero), alpha * u[0], u), beta * v[0], v)
    y = plus(plus((zero, s, zero), alpha * u[1], u), beta * v[1], v)
    z = plus(plus((zero, zero, s), alpha * u[2], u), beta * v[2], v)
    g = plus(plus(plus(nothing, s, d), alpha * along_u, u), beta * along_v, v)
    ax, ay, az, ag = cross(a, x), cross(a, y), cross(a, z), cross(a, g)
    r0, r1, r2 = cross(a, (ax[0], ay[0], az[0])), cross(a, (ax[1], ay[1], az[1])), cross(a, (ax[2], ay[2], az[2]))
    sums = (
        r0[0],
        r1[0], r1[1],
        r2[0], r2[1], r2[2],
        ax[0], ax[1], ax[2], x[0],
        ay[0], ay[1], ay[2], y[0], y[1],
        az[0], az[1], az[2], z[0], z[1], z[2],
        ag[0], ag[1], ag[2], g[0], g[1], g[2],
        residual, zero + 1.0, distance,
        m0[0], m0[1], m0[2], m1[0], m1[1], m1[2], m2[0], m2[1], m2[2],
    )  # fmt: skip
    return sums, error, color_error


def tangent_slope(n: Any, x: Any, y: Any, z: Any, b: Any, ridge: Any) -> Any:
    """Solve a least-squares fit of a gradient in the plane of `n`, given its matrix's columns and its right side.

    Filling in the normal's direction at the fit's own scale makes the answer hold in any unit. The
    relative `ridge` leaves no slope across a line of points, and none at a lone point.
    """
    size = x[0] + y[1] + z[2]
    size += 1.0 * (size == 0.0)
    ridge, zero = size * ridge, size * 0.0
    x = plus(plus(x, size * n[0], n), 1.0, (ridge, zero, zero))
    y = plus(plus(y, size * n[1], n), 1.0, (zero, ridge, zero))
    z = plus(plus(z, size * n[2], n), 1.0, (zero, zero, ridge))
    yz = cross(y, z)
    determinant = dot(x, yz)
    return dot(b, yz) / determinant, dot(b, cross(z, x)) / determinant, dot(b, cross(x, y)) / determinant


def compiled(decorator: Any, **names: Any) -> dict[str, Any]:
    """Return this module's functions as a back end compiles them, with its own versions of some global names."""
    scope = {**globals(), **names}
    for function in (dot, cross, plus, rotated, weight, pair_sums, tangent_slope):
        scope[function.__name__] = decorator(FunctionType(function.__code__, scope))
    return scope
