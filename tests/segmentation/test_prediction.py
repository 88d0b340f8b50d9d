from pathlib import Path

import numpy as np
import pytest

import voxloom as vl
from tests.segmentation.reference import share_right, yard, yard_model
from voxloom.processing.progress import unreported
from voxloom.segmentation.model import Model, labeller

pytestmark = pytest.mark.filterwarnings("error")


def test_map_coordinates_change_nothing():
    points = yard(1).points
    assert (yard_model().predict(points + np.array([5e5, 4e6, 100])) == yard_model().predict(points)).mean() > 0.998


def test_tiles_agree_with_the_whole(monkeypatch):
    model, tiles = yard_model(), []
    points = np.concatenate([yard(seed).points + np.array([8 * seed, 0, 0]) for seed in range(16)])
    whole = model.predict(points)
    monkeypatch.setattr("voxloom.segmentation.labelling._TILE_POINTS", 12_000)
    monkeypatch.setattr("voxloom.segmentation.labelling._MOST_SCORES", 32 * 6000)
    tiled = model.predict(points, callback=lambda new, total: tiles.append(new))
    assert len(tiles) >= 20 and sum(tiles) == len(points)  # five calls for each tile
    assert (tiled == whole).mean() > 0.999


def test_points_that_are_not_finite_get_0_and_strays_do_no_harm():
    cloud = yard(1)
    points = np.concatenate([cloud.points + np.array([5e5, 4e6, 100]), [[np.nan, 0, 0], [0, -np.inf, 0], [0, 0, 0]]])
    labels = yard_model().predict(points)
    assert labels[-3:-1].tolist() == [0, 0] and labels[-1] in yard_model().classes
    assert share_right(labels[:-3], cloud) > 0.95


@pytest.mark.parametrize("factor", [1000, 100, 0.001])
def test_another_unit_of_length_is_refused_until_its_scale_is_given(factor):
    cloud = yard(1)
    with pytest.raises(ValueError, match=r"unit of length.*--scale"):
        yard_model().predict(cloud.points * factor)
    assert share_right(yard_model().predict(cloud.points * factor, scale=1 / factor, views=1), cloud) > 0.95


def test_heights_in_feet_are_labelled_as_those_in_metres():
    points = yard(1).points
    feet = vl.PointCloud(points / (1, 1, 0.3048), crs="EPSG:26910+8228")
    assert (yard_model().predict(feet, views=1) == yard_model().predict(points, views=1)).mean() > 0.998


def test_withheld_points_get_0_and_change_no_other_label():
    points, clutter = yard(1).points, np.random.default_rng(0).uniform(0, 8, (900, 3))
    cloud = vl.PointCloud(np.r_[clutter, points], attributes={"withheld": np.arange(2400) < 900})
    expected = np.r_[np.zeros(900), yard_model().predict(points, views=1)]
    np.testing.assert_array_equal(yard_model().predict(cloud, views=1), expected)


def test_degrees_are_refused_by_their_look_too():
    with pytest.raises(ValueError, match="Degrees"):
        yard_model().predict(yard(1).points * (1e-5, 1e-5, 1) + (11.5, 48.1, 500))


def test_neither_chunks_nor_spilling_change_a_prediction(tmp_path, monkeypatch):
    monkeypatch.setattr("voxloom.segmentation.labelling._TILE_POINTS", 2000)
    monkeypatch.setattr("voxloom.processing.spill._HELD_BYTES", 0)
    model, random = Model.load(Path(__file__).with_name("stored") / "version1.safetensors"), np.random.default_rng(0)
    points = random.permutation(np.concatenate([yard(seed).points + np.array([30 * seed, 0, 0]) for seed in range(3)]))
    returns = {"return_number": random.integers(1, 3, 4500), "number_of_returns": np.full(4500, 2)}
    cloud = vl.PointCloud(points, colors=random.random((4500, 3)), attributes={"intensity": points[:, 0], **returns})
    [whole] = labeller(model, 1, None, "cpu", None, unreported).label([cloud])
    chunks = (cloud.select(slice(start, start + 333)) for start in range(0, 4500, 333))
    labels, confidence = zip(*labeller(model, 1, None, "cpu", tmp_path, unreported).label(chunks))
    np.testing.assert_array_equal(np.concatenate(labels), whole.labels)
    np.testing.assert_array_equal(np.concatenate(confidence), whole.confidence)
    assert 1 / 3 <= whole.confidence.min() < whole.confidence.max() <= 1


def test_clouds_with_nothing_to_label():
    assert yard_model().predict(np.zeros((0, 3))).shape == (0,)
    assert yard_model().predict(np.full((2, 3), np.nan)).tolist() == [0, 0]
