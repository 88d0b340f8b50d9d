import numpy as np
import pytest

from tests.segmentation.reference import share_right, yard, yard_model

pytestmark = pytest.mark.filterwarnings("error")


def test_map_coordinates_change_nothing():
    points = yard(1).points
    assert (yard_model().predict(points + np.array([5e5, 4e6, 100])) == yard_model().predict(points)).mean() > 0.998


def test_tiles_agree_with_the_whole(monkeypatch):
    model, tiles = yard_model(), []
    points = np.concatenate([yard(seed).points + np.array([8 * seed, 0, 0]) for seed in range(16)])
    whole = model.predict(points)
    monkeypatch.setattr("voxloom.segmentation.model._TILE_POINTS", 12_000)
    monkeypatch.setattr("voxloom.segmentation.model._MOST_SCORES", 32 * 6000)
    tiled = model.predict(points, callback=lambda new, total: tiles.append(new))
    assert len(tiles) >= 4 and sum(tiles) == len(points)
    assert (tiled == whole).mean() > 0.999


def test_points_that_are_not_finite_get_0_and_strays_do_no_harm():
    cloud = yard(1)
    points = np.concatenate([cloud.points + np.array([5e5, 4e6, 100]), [[np.nan, 0, 0], [0, -np.inf, 0], [0, 0, 0]]])
    labels = yard_model().predict(points)
    assert labels[-3:-1].tolist() == [0, 0] and labels[-1] in yard_model().classes
    assert share_right(labels[:-3], cloud) > 0.95


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_another_unit_of_length_is_noticed(factor):
    with pytest.warns(UserWarning, match="unit of length"):
        yard_model().predict(yard(1).points * factor)


def test_clouds_with_nothing_to_label():
    assert yard_model().predict(np.zeros((0, 3))).shape == (0,)
    assert yard_model().predict(np.full((2, 3), np.nan)).tolist() == [0, 0]
