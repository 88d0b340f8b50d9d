import numpy as np
import pytest

from voxloom.synthetic import street
from voxloom.synthetic.raycast import Solid, cast


@pytest.mark.parametrize(("shape", "slanted"), [("box", 4 / np.cos(0.1)), ("cylinder", 4.1085), ("ellipsoid", 4.1085)])
def test_rays_meet_the_nearest_solid(shape, slanted):
    solids = [Solid(2, (9, -9, -9), (10, 9, 9)), Solid(1, (4, -1, -1), (6, 1, 1), shape)]
    rays = np.array([[1, 0, 0], [np.cos(0.1), np.sin(0.1), 0], [0.8, 0, 0.6], [-1, 0, 0]])
    distances, labels = cast(solids, np.zeros(3), rays, np.random.default_rng(0))
    np.testing.assert_allclose(distances, [4, slanted, 9 / 0.8, np.inf], atol=1e-3)
    assert labels.tolist() == [1, 1, 2, 0]


def test_a_sweep_has_every_class_and_its_pose_puts_the_road_at_0():
    pose = street.drive(3, 5)[0]
    points, labels = street.sweep(street.make_street(0), pose, columns=256)
    assert set(labels) == set(street.NAMES)
    assert np.abs(points[labels == street.ROAD] @ pose[2, :3] + pose[2, 3]).max() < 0.03
