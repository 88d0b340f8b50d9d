"""Sets of overlapping scans, each in a frame of its own, with the true poses."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from tests.registration.scenes import moved, pose


class Site(NamedTuple):
    scans: list[np.ndarray]
    poses: np.ndarray

    def scrambled(self, seed=0, levelled=False):
        """The same scans, each turned any way and shifted by up to a few times its size."""
        random, reach = np.random.default_rng(seed), 3 * self.scans[0].std(0).max()
        moves = np.array(
            [pose((0, 0, random.uniform(-180, 180)), random.uniform(-reach, reach, 3)) for _ in self.scans]
        )
        if not levelled:
            moves[:, :3, :3] = Rotation.from_quat(random.normal(size=(len(moves), 4))).as_matrix()
        return Site(list(map(moved, moves, self.scans)), self.poses @ np.linalg.inv(moves))

    def errors(self, found, anchor=0):
        """How far off each scan's centroid is, and by how many degrees, once the anchor is put in its place."""
        found = self.poses[anchor] @ np.linalg.inv(found[anchor]) @ found
        shifts = [moved(a, scan.mean(0)) - moved(b, scan.mean(0)) for a, b, scan in zip(found, self.poses, self.scans)]
        turns = Rotation.from_matrix(self.poses[:, :3, :3].swapaxes(1, 2) @ found[:, :3, :3])
        return np.linalg.norm(shifts, axis=1), np.degrees(turns.magnitude())


def dunes(columns, rows=1, count=5000, noise=0.003, seed=0):
    """Round patches of uneven ground, 10 m across and 3 m apart on a grid, where they lie."""
    random, scans = np.random.default_rng(seed), []
    waves, phases = random.normal(0, 1.1, (40, 2)), random.uniform(0, 7, 40)
    for row, column in np.ndindex(rows, columns):
        plan = random.uniform(-5, 5, (count * 4 // 3, 2))
        plan = plan[np.hypot(*plan.T) < 5][:count] + 3 * np.array([column, row])
        height = 0.12 * np.sin(plan @ waves.T + phases).sum(1)
        scans.append(np.c_[plan, height] + random.normal(0, noise, (len(plan), 3)))
    return Site(scans, np.tile(np.eye(4), (len(scans), 1, 1)))


def recorded(folder):
    """A folder of real scans as .npy files, with their poses."""
    scans = [np.load(path)[:, :3].astype(float) for path in sorted(folder.glob("*.npy"))]
    return Site(scans, np.loadtxt(folder / "poses.txt").reshape(-1, 4, 4))
