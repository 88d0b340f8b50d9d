"""ICP's residuals as plain NumPy, with Jacobians from finite differences."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import voxloom as vl

METHODS = ["point_to_point", "point_to_plane", "symmetric", "colored", "gicp"]
# For tests of every weight, where each pair compiles a kernel.
WEIGHTED_METHODS = [pytest.param(name, marks=() if name == "gicp" else pytest.mark.slow) for name in METHODS]
WEIGHTS = {
    "l2": lambda r, k: np.ones_like(r),
    "l1": lambda r, k: 1 / np.maximum(r, k),
    "huber": lambda r, k: k / np.maximum(r, k),
    "cauchy": lambda r, k: 1 / (1 + (r / k) ** 2),
    "geman_mcclure": lambda r, k: k**4 / (k**2 + r**2) ** 2,
    "tukey": lambda r, k: (1 - np.minimum(1, (r / k) ** 2)) ** 2,
    "generalized": lambda r, k, s=1: (1 + (r / k) ** 2 / abs(s - 2)) ** (s / 2 - 1),
}


def on(device, cloud):
    """A cloud or array as tensors on a device."""
    if cloud is None or isinstance(cloud, np.ndarray):
        return None if cloud is None else torch.tensor(cloud, device=device)
    points, normals, colors = (on(device, array) for array in (cloud.points, cloud.normals, cloud.colors))
    attributes = {name: on(device, values) for name, values in cloud.attributes.items()}
    return vl.PointCloud(points, normals=normals, colors=colors, attributes=attributes)


def euler_matrix(x):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("xyz", x[:3]).as_matrix(), x[3:]
    return matrix


def dots(a, b):
    return (a * b).sum(1, keepdims=True)


def residuals(method, source, target, x, geometric=0.968):
    """(n, rows) for clouds paired row by row, after the update x. Normals and covariances stay as they are."""
    turn, p, q, n, m = Rotation.from_rotvec(x[:3]), source.points, target.points, target.normals, source.normals
    d = turn.apply(p) + x[3:] - q
    if method == "point_to_point":
        return d
    if method == "point_to_plane":
        return dots(d, n)
    if method == "symmetric":
        centred = turn.apply(p - p.mean(0)) - turn.inv().apply(q - q.mean(0)) + x[3:]
        return dots(centred, n + m * np.sign(dots(n, m)))
    if method == "colored":
        g = target.attributes["color_gradients"]
        shade = (source.colors - target.colors).mean(1, keepdims=True) - dots(g - dots(g, n) * n, d)
        return np.hstack([geometric**0.5 * dots(d, n), (1 - geometric) ** 0.5 * shade])
    covariances = sum(np.eye(3) - 0.999 * v[:, :, None] * v[:, None] for v in (n, m))
    return np.einsum("nji,nj->ni", np.linalg.cholesky(np.linalg.inv(covariances)), d)


def normal_equations(method, source, target, weight=np.ones_like):
    """JᵀWJ, JᵀWr, the residuals and their weights."""
    r = residuals(method, source, target, np.zeros(6))
    J = np.stack(
        [residuals(method, source, target, h) - residuals(method, source, target, -h) for h in np.eye(6) * 1e-5], -1
    )
    J /= 2e-5
    length = np.abs(r) if method == "colored" else np.linalg.norm(r, axis=1, keepdims=True)
    if method == "gicp":
        length = length * 0.002**0.5
    if method == "symmetric":
        both = target.normals + source.normals * np.sign(dots(target.normals, source.normals))
        length = np.abs(dots(source.points - target.points, both))
    w = np.broadcast_to(weight(length), r.shape)
    return np.einsum("nr,nri,nrj->ij", w, J, J), np.einsum("nr,nri,nr->i", w, J, r), r, w


def step(method, source, target, weight=np.ones_like):
    """The 4 x 4 update, and the unweighted residual."""
    A, b, r, w = normal_equations(method, source, target, weight)
    x, p, q = np.linalg.solve(A, -b), source.points, target.points
    update = euler_matrix(x)
    if method == "point_to_point":
        p0, q0 = (np.average(points, 0, w[:, 0]) for points in (p, q))
        update[:3, :3] = Rotation.align_vectors(q - q0, p - p0, w[:, 0])[0].as_matrix()
        update[:3, 3] = q0 - update[:3, :3] @ p0
    if method == "symmetric":
        angle = np.arctan(np.linalg.norm(x[:3]))
        half = Rotation.from_rotvec(x[:3] / np.linalg.norm(x[:3]) * angle).as_matrix()
        update[:3, :3] = half @ half
        update[:3, 3] = q.mean(0) + np.cos(angle) * half @ x[3:] - half @ half @ p.mean(0)
    return update, r.sum() if method == "point_to_plane" else (r**2).sum()
