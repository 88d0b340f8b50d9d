"""The clouds that benchmarks run on: real scans from `VOXLOOM_DATA`, else generated ones."""

import os
from pathlib import Path

import numpy as np

DATA = Path(os.environ["VOXLOOM_DATA"]) if os.environ.get("VOXLOOM_DATA") else None


def street() -> np.ndarray:
    """One 64-beam LiDAR sweep of about 125,000 points, (N, 3) float32, in scan order."""
    return np.fromfile(DATA / "scenes/kitti_00_000000.bin", np.float32).reshape(-1, 4)[:, :3].copy()


def room() -> np.ndarray:
    """One indoor depth frame of about 275,000 points, (N, 3) float32, in pixel order."""
    from PIL import Image

    z = np.asarray(Image.open(DATA / "rgbd/7scenes/frame-000000.depth.png")) / 1000
    v, u = np.indices(z.shape)
    return np.stack([(u - 320) * z / 585, (v - 240) * z / 585, z], -1)[z > 0].astype(np.float32)


def enlarged(points: np.ndarray, copies: int) -> np.ndarray:
    """A cloud with jittered copies of itself, as merging sweeps of one place gives."""
    noise = np.random.default_rng(0).normal(0, 0.05, (copies, *points.shape)).astype(points.dtype)
    noise[0] = 0
    return (points + noise).reshape(-1, 3)


def shuffled(points: np.ndarray) -> np.ndarray:
    return points[np.random.default_rng(0).permutation(len(points))]
