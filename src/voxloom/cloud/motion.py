"""What moves with a cloud's points besides its normals: viewpoints, directions and Gaussian splats."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from voxloom.frameworks.base import Array
from voxloom.frameworks.lookup import framework_of

Stations = tuple[tuple[str, tuple[float, ...]], ...]  # each one's name, and its pose by rows

_SPLAT_ROTATION = ("rot_0", "rot_1", "rot_2", "rot_3")  # w, x, y, z
_VIEWPOINTS = ("vp_x", "vp_y", "vp_z")  # PCL's, one per point
_DIRECTIONS = (("x_t", "y_t", "z_t"), ("principal_curvature_x", "principal_curvature_y", "principal_curvature_z"))


def rotation_matrix(quaternion: Sequence[float]) -> np.ndarray:
    """Return the rotation of a quaternion w, x, y, z of any length."""
    w, x, y, z = np.divide(quaternion, np.linalg.norm(quaternion))
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def quaternion(linear: np.ndarray) -> np.ndarray:
    """Return w, x, y, z of the rotation nearest to a matrix (Bar-Itzhack 2000). A mirror is negated first."""
    m = linear * np.sign(np.linalg.det(linear))
    axis = np.array([[m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]]])
    found = np.linalg.eigh(np.block([[m.trace(), axis], [axis.T, m + m.T - m.trace() * np.eye(3)]]))[1][:, -1]
    return found if found[0] >= 0 else -found


def _turning(linear: np.ndarray) -> np.ndarray:
    """Return the (4, 4) matrix that multiplies a quaternion from the left by this rotation's."""
    w, x, y, z = quaternion(linear)
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])


def moved_viewpoint(viewpoint: Sequence[float], T: np.ndarray) -> tuple[float, ...]:
    """Move a position and a quaternion, as in a PCD header."""
    return (*(T @ (*viewpoint[:3], 1))[:3].tolist(), *(_turning(T[:3, :3]) @ viewpoint[3:]).tolist())


def moved_stations(stations: Stations, T: np.ndarray) -> Stations:
    return tuple((name, tuple((T @ np.reshape(pose, (4, 4))).ravel().tolist())) for name, pose in stations)


def _harmonics(directions: np.ndarray, degree: int) -> np.ndarray:
    """Return the real spherical harmonics of one degree, up to a common factor, with the signs that splats use."""
    x, y, z = directions.T
    slopes = [np.polynomial.Legendre.basis(degree).deriv(m)(z) for m in range(degree + 1)]
    columns = [slopes[0]]
    for m in range(1, degree + 1):
        wave = (-x - 1j * y) ** m * slopes[m] * np.sqrt(2 / np.prod(np.arange(degree - m, degree + m) + 1.0))
        columns = [wave.imag, *columns, wave.real]
    return np.stack(columns, 1)


def _mixed(attributes: Mapping[str, Array], names: Sequence[str], matrix: np.ndarray) -> dict[str, Array]:
    """Multiply the vector that some attributes make up by a matrix. A further column of the matrix is added."""
    parts = [*(attributes[name] for name in names), 1.0]
    return {name: sum(part * weight for part, weight in zip(parts, row)) for name, row in zip(names, matrix.tolist())}


def _moved_splats(attributes: Mapping[str, Array], linear: np.ndarray) -> dict[str, Array]:
    stretches = np.linalg.svd(linear, compute_uv=False)
    if stretches[0] > 1.001 * stretches[2]:
        raise ValueError(
            f"transform: T stretches by {stretches.round(4).tolist()}, and the Gaussian splats that rot_0 to rot_3 "
            "describe can follow only a rotation, a shift and one scale. Remove those attributes, or pass such a T."
        )
    scale = float(stretches.mean())
    moved = _mixed(attributes, _SPLAT_ROTATION, _turning(linear))
    for name in ("scale_0", "scale_1", "scale_2"):  # logarithms
        if name in attributes:
            moved[name] = attributes[name] + float(np.log(scale))
    # Colour by direction of view: for red, green and blue in turn, the coefficients of degree 1, 2 and so on.
    count = sum(re.fullmatch(r"f_rest_\d+", name) is not None for name in attributes)
    degrees = {3 * ((top + 1) ** 2 - 1): top for top in range(5)}
    if count not in degrees or not all(f"f_rest_{at}" in attributes for at in range(count)):
        raise ValueError(
            f"transform: the splats' {count} attributes f_rest_N make up no whole spherical harmonics, so their "
            "colours cannot be turned. Keep all of them, or none."
        )
    views = np.random.default_rng(0).normal(size=(64, 3))
    views /= np.linalg.norm(views, axis=1, keepdims=True)
    for degree in range(1, degrees[count] + 1):
        turn = np.linalg.lstsq(_harmonics(views @ linear.T / scale, degree), _harmonics(views, degree), rcond=None)[0]
        for first in range(degree**2 - 1, count, count // 3):
            moved |= _mixed(attributes, [f"f_rest_{first + at}" for at in range(2 * degree + 1)], turn)
    return moved


def moved_attributes(attributes: Mapping[str, Array], T: np.ndarray) -> dict[str, Array]:
    """Return the new values of those attributes that a transform changes."""
    moved = _moved_splats(attributes, T[:3, :3]) if all(name in attributes for name in _SPLAT_ROTATION) else {}
    for names in _DIRECTIONS:
        if all(name in attributes for name in names):
            moved |= _mixed(attributes, names, T[:3, :3])
    if all(name in attributes for name in _VIEWPOINTS):
        wide = {name: framework_of(attributes[name]).astype(attributes[name], "float64") for name in _VIEWPOINTS}
        moved |= _mixed(wide, _VIEWPOINTS, T[:3])
    return moved
