"""A street scan for real projects' models to run on."""

import os
from pathlib import Path

import numpy as np

from voxloom.synthetic import street

# Where the training steps are told that cars stand: the bottom's centre, length, width, height and yaw.
CARS = np.float32([[8, -3, -1.7, 3.9, 1.6, 1.5, 0.1], [14, 4, -1.7, 4.2, 1.7, 1.5, 1.5]])


def scan(count, reach=70):
    """(count, 4) positions and reflectances ahead of the sensor: KITTI's if VOXLOOM_DATA is set, else generated."""
    rng = np.random.default_rng(0)
    if folder := os.environ.get("VOXLOOM_DATA"):
        rows = np.fromfile(Path(folder, "scenes/kitti_00_000000.bin"), np.float32).reshape(-1, 4)
    else:
        points, _ = street.sweep(street.make_street(0), street.drive(1, 1)[0], elevations=(-24, 2))
        rows = np.column_stack([points, rng.random(len(points), np.float32)])
    ahead = rows[(rows[:, 0] > 0) & (np.linalg.norm(rows[:, :2], axis=1) < reach)]
    return rng.permutation(ahead)[:count]
