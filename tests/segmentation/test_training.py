from dataclasses import replace

import numpy as np
import pytest
import torch

import voxloom as vl
from tests.segmentation.reference import BUSH, GROUND, WALL, share_right, yard, yard_model
from voxloom.segmentation import crops, evaluate, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_it_learns_and_codes_come_back_as_given():
    model, unseen = yard_model(), yard(1)
    assert model.classes == (BUSH, GROUND, WALL)
    assert share_right(model.predict(unseen, device="cpu"), unseen) > 0.95


def test_the_seed_alone_decides_the_file(tmp_path):
    state = torch.get_rng_state()
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        with torch.no_grad():
            train(yard(0, 300), steps=2, seed=seed, device="cpu").save(tmp_path / name)
    a, b, c = ((tmp_path / name).read_bytes() for name in "abc")
    assert a == b != c
    assert torch.equal(state, torch.get_rng_state())


def test_large_scans_are_cropped_and_every_one_is_used(monkeypatch):
    for name, value in {"_TILE_POINTS": 600, "_POOL_POINTS": 1000, "_DRAWS_PER_TILE": 1}.items():
        monkeypatch.setattr(crops, name, value)
    described, features = [], crops.Scan.features
    monkeypatch.setattr(crops.Scan, "features", lambda *args: described.append(args[:2]) or features(*args))
    clouds = (yard(seed, 1500, length=200) for seed in range(2))
    train(clouds, voxel_size=0.2, steps=12, device="cpu")
    assert max(len(rows) for _, rows in described) <= 600
    scans = {scan for scan, _ in described}
    assert len(scans) == 2
    for scan in scans:
        assert len({row for other, rows in described if other is scan for row in rows}) > 0.6 * len(scan.points)


def test_colour_tells_apart_what_shape_cannot():
    points = np.random.default_rng(0).random((1200, 3)) * (8, 8, 0)
    red = (points[:, 0] // 2 + points[:, 1] // 2) % 2
    cloud = vl.PointCloud(points, colors=red[:, None] * [0.8, 0, 0], attributes={"classification": red + 1})
    model = train(cloud, voxel_size=0.25, steps=25, device="cpu")
    assert model.inputs == ("color",)
    swapped = replace(cloud, colors=(1 - red[:, None]) * [0.8, 0, 0])
    assert evaluate(model.predict(swapped, device="cpu"), 2 - red).accuracy > 0.75
    with pytest.warns(UserWarning, match="learnt from color"):
        assert set(model.predict(points, device="cpu")) <= {1, 2}
    assert train(cloud, steps=1, shape_only=True, device="cpu").inputs == ()
    assert train([cloud, yard(0, 30), cloud], steps=1, device="cpu").inputs == ()


def test_a_model_made_in_metres_labels_a_scan_in_feet():
    metres = replace(yard(1), crs="EPSG:26911")
    feet = replace(metres, points=metres.points * 3937 / 1200, crs="EPSG:2258")
    model = train([replace(yard(0), crs="EPSG:26910"), feet], steps=10, device="cpu")
    labels = model.predict(metres)
    assert len(set(labels)) > 1 and (model.predict(feet) == labels).mean() > 0.995


def test_heights_in_feet_withheld_points_and_no_data_train_the_same_model(tmp_path):
    cloud, extra = yard(0, 300), yard(1, 90)
    labels, intensity = cloud.attributes["label"], np.where(np.arange(300) % 4, np.arange(300), np.nan)
    plain = {"label": np.where(np.arange(300) % 7, labels, 0), "intensity": intensity}
    marked = {
        "label": np.r_[np.where(plain["label"], labels, 99), np.full(90, 18)],
        "intensity": np.r_[np.nan_to_num(intensity, nan=-9999), np.zeros(90)],
        "withheld": np.arange(390) >= 300,
    }
    feet, no_data = np.r_[cloud.points, extra.points] / (1, 1, 0.3048), {"label": 99, "intensity": -9999}
    clouds = (
        vl.PointCloud(feet[:300] * (1, 1, 0.3048), attributes=plain, crs="EPSG:26910"),
        vl.PointCloud(feet, attributes=marked, crs="EPSG:26910+8228", metadata={"no_data": no_data}),
    )
    for name, cloud in zip("ab", clouds):
        train(cloud, steps=2, device="cpu").save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    "points", [np.zeros((1, 3)), np.ones((9, 3)), np.float16([[0, 0, 0], [np.nan, 0, 0], [9, 9, 9]])]
)
def test_a_single_label_and_hardly_any_points(points):
    labels = np.zeros(len(points), np.int64)
    labels[0] = 2**40
    model = train(vl.PointCloud(points, attributes={"label": labels}), steps=2, device="cpu")
    assert model.predict(points, device="cpu").tolist() == (2**40 * np.isfinite(points[:, 0])).tolist()


@pytest.mark.parametrize(
    ("clouds", "options", "message"),
    [
        ([], {}, "no clouds"),
        ([vl.PointCloud(np.eye(3))], {}, "no attribute 'label' or 'classification'"),
        ([yard(0, 30), yard(0, 30).with_attribute("label", np.zeros(30))], {}, "cloud 1 has no finite point with a"),
        ([yard(0, 300).with_attribute("label", np.arange(300))], {}, "299 different values"),
        ([replace(yard(0, 30), crs="EPSG:4326")], {}, "Degrees"),
        ([yard(0, 30)], {"voxel_size": np.nan}, "voxel_size is nan"),
        ([yard(0, 30)], {"voxel_size": 0}, "voxel_size is 0"),
        ([yard(0, 30)], {"voxel_size": True}, "voxel_size is True"),
        ([yard(0, 30)], {"device": "cuda:99"}, "device 'cuda:99'"),
        ([yard(0, 30)], {"device": "meta"}, "device 'meta'"),
        ([yard(0, 30)], {"device": "gpu"}, "device 'gpu'"),
        ([yard(0, 30)], {"steps": 0}, "steps is 0"),
    ],
)
def test_bad_input(clouds, options, message):
    with pytest.raises(ValueError, match=message):
        train(clouds, **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_turns_gradients_on(mode):
    losses = [[], []]
    train(yard(0, 300), steps=2, device="cpu", callback=lambda *step: losses[0].append(step))
    with mode():
        train(yard(0, 300), steps=2, device="cpu", callback=lambda *step: losses[1].append(step))
    assert losses[0] == losses[1]


@pytest.mark.gpu
def test_training_on_a_gpu_repeats_and_serves_the_cpu():
    first, second = (train(yard(0), steps=25, device="cuda") for _ in range(2))
    unseen = yard(1)
    labels = first.predict(unseen, device="cuda")
    assert evaluate(torch.from_numpy(labels).cuda(), unseen.attributes["label"]).accuracy > 0.95
    assert (labels == second.predict(unseen, device="cuda")).all()
    assert (labels == first.predict(unseen, device="cpu")).mean() > 0.995
