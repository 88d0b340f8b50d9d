"""Even samples of a cloud, and of matched pairs."""

import numpy as np


def survey_points(points: np.ndarray, *, stride: int) -> tuple[np.ndarray]:
    return (np.concatenate([points[::stride].ravel(), (-points.min(), points.max())], dtype=np.float64),)


def sample_pairs(matches: np.ndarray, *surfaces: np.ndarray | None, stride: int) -> tuple[np.ndarray]:
    paired = matches[::stride]
    parts = [paired[None]]
    for ours, theirs in zip(surfaces[::2], surfaces[1::2]):
        if ours is not None and theirs is not None:
            parts += ours[::stride].T, theirs.take(paired, 0).T
    return (np.concatenate(parts, dtype=np.float64),)
