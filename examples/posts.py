"""The data of the training examples: generated scans of posts standing on the ground."""

import numpy as np

import voxloom as vl


def make_scan(seed):
    """Return the voxels' features, coords and labels (1 for a post). The features are ones: only shape tells."""
    random = np.random.default_rng(seed)
    ground = random.uniform([0, 0, 0], [4, 4, 0.05], (1500, 3))
    feet = random.uniform([0, 0, 0], [4, 4, 0], (20, 3))
    posts = np.repeat(feet, 50, axis=0) + random.uniform([0, 0, 0.25], [0, 0, 3], (1000, 3))
    points, labels = np.vstack([ground, posts]).astype(np.float32), np.repeat([0, 1], [1500, 1000])
    voxels = vl.voxel_pool(points, labels[:, None], 0.25, reduce="majority")
    return np.ones((len(voxels.coords), 1), np.float32), voxels.coords, voxels.features[:, 0]
