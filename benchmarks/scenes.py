"""The clouds that benchmarks run on: real scans from `VOXLOOM_DATA`, else generated ones."""

import os
from pathlib import Path

import numpy as np

from voxloom.synthetic.raycast import Solid, cast
from voxloom.synthetic.street import drive, make_street, sweep

DATA = Path(os.environ["VOXLOOM_DATA"]) if os.environ.get("VOXLOOM_DATA") else None


def street() -> np.ndarray:
    """One 64-beam LiDAR sweep of about 125,000 points, (N, 3) float32, in scan order."""
    if DATA is None:
        return sweep(make_street(0), drive(1, 0)[0], columns=1984, elevations=(-22, 3))[0]
    return np.fromfile(DATA / "scenes/kitti_00_000000.bin", np.float32).reshape(-1, 4)[:, :3].copy()


def room() -> np.ndarray:
    """One indoor depth frame of about 275,000 points, (N, 3) float32, in pixel order."""
    v, u = np.indices((480, 640))
    rays = np.stack([(u - 320) / 585, (v - 240) / 585, np.ones(u.shape)], -1).reshape(-1, 3)
    if DATA is None:
        depths = _generated_depths(rays)
    else:
        from PIL import Image

        depths = np.asarray(Image.open(DATA / "rgbd/7scenes/frame-000000.depth.png")).ravel() / 1000
    return (rays * depths[:, None])[depths > 0].astype(np.float32)


def _generated_depths(rays: np.ndarray) -> np.ndarray:
    """Look down at a cluttered table in the corner of a kitchen. A tenth of the pixels have no depth, which is 0."""
    random = np.random.default_rng(0)
    solids = [
        Solid(1, (-3, -3, -1), (4, 4, 0)),
        Solid(1, (-3, 2.6, 0), (4, 4, 3)),
        Solid(1, (-3, 2.2, 0), (0.9, 2.6, 0.9)),
        Solid(1, (1.9, -3, 0), (4, 4, 3)),
        Solid(1, (0, 0.9, 0.7), (1.3, 1.6, 0.74)),
        Solid(1, (0.55, 1.15, 0), (0.75, 1.35, 0.7), "cylinder"),
    ]
    for x, y in ((-0.55, 1.1), (1.45, 1.2), (0.5, 1.75)):
        solids += [Solid(1, (x, y, 0.4), (x + 0.4, y + 0.4, 0.45)), Solid(1, (x, y + 0.36, 0), (x + 0.4, y + 0.4, 0.9))]
    for shape in ("box", "cylinder", "ellipsoid") * 3:
        low = random.uniform((0, 0.9, 0.74), (1.1, 1.4, 0.74))
        solids.append(Solid(1, low, low + random.uniform(0.06, 0.2, 3), shape))
    forward, right = np.array([0.3, 0.85, -0.42]), np.array([0.85, -0.3, 0])
    camera = np.array([axis / np.linalg.norm(axis) for axis in (right, np.cross(forward, right), forward)])
    lengths = np.linalg.norm(rays, axis=1)
    depths = cast(solids, np.array([0.1, 0.25, 1.35]), rays @ camera / lengths[:, None], random)[0] / lengths
    depths += random.normal(0, 0.0006, len(depths)) * depths**2
    holes = (random.random((60, 80)) < 0.1).repeat(8, 0).repeat(8, 1).ravel()
    return np.where(holes, 0, depths.round(3))


def enlarged(points: np.ndarray, copies: int) -> np.ndarray:
    """A cloud with jittered copies of itself, as merging sweeps of one place gives."""
    noise = np.random.default_rng(0).normal(0, 0.05, (copies, *points.shape)).astype(points.dtype)
    noise[0] = 0
    return (points + noise).reshape(-1, 3)


def shuffled(points: np.ndarray) -> np.ndarray:
    return points[np.random.default_rng(0).permutation(len(points))]
