"""A small labelled scene, and a model trained on it once."""

import functools

import numpy as np

import voxloom as vl
from voxloom.segmentation import train

GROUND, WALL, BUSH = 2, 600, -5


def yard(seed, count=1500, length=8.0):
    """Level ground, a wall and a bush, `count` points in all."""
    random = np.random.default_rng(seed)
    third = count // 3
    ground = random.uniform((0, 0, 0), (length, 8, 0.01), (count - 2 * third, 3))
    wall = random.uniform((0, 0, 0.3), (length, 0.01, 3), (third, 3))
    bush = random.uniform((length / 4, 3, 0.8), (length / 2, 5, 2.5), (third, 3))
    labels = np.repeat([GROUND, WALL, BUSH], [len(ground), third, third])
    return vl.PointCloud(np.concatenate([ground, wall, bush]), attributes={"label": labels})


@functools.cache
def yard_model():
    return train(yard(0), steps=25, device="cpu")


def share_right(labels, cloud):
    return (labels == cloud.attributes["label"]).mean()
