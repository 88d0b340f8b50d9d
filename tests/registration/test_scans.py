"""Accuracy on real scans, with the default settings."""

import numpy as np
import pytest

import voxloom as vl
from tests.registration import scenes
from tests.registration.reference import on


def errors(device, pairs):
    results = [vl.register(on(device, pair.source), on(device, pair.target), init=pair.init) for pair in pairs]
    assert {result.status for result in results} == {"converged"}
    return np.array([pair.error(result.T_target_source) for pair, result in zip(pairs, results)])


@pytest.mark.parametrize(
    ("scene", "limits"),
    [("lidar", (0.035, 0.75)), ("split", (5e-4, 0.01)), ("ghost", (0.019, 0.75)), ("partial", (0.053, 0.75))],
)
def test_lidar(compiled, data, scene, limits):
    assert (errors(compiled, [getattr(scenes, scene)(data)]) <= limits).all()


def test_bad_starts(compiled, data):
    assert (errors(compiled, scenes.bad_starts(scenes.lidar(data), 30, 3)[::2]) <= (0.1, 1)).all()


@pytest.mark.parametrize(("scene", "limit"), [("kitchen", 0.007), ("living_room", 0.0043)])
def test_depth_frames(compiled, data, scene, limit):
    assert errors(compiled, getattr(scenes, scene)(data))[:, 0].mean() <= limit


def test_any_start(compiled, data):
    for pair in (scenes.lidar(data), scenes.stations(data), scenes.from_set(data, "kitchen", 5, [1])):
        pair = pair.scrambled(0)
        result = vl.register(on(compiled, pair.source), on(compiled, pair.target))
        assert result.status == "converged" and pair.is_found(result.T_target_source)


@pytest.mark.parametrize(("source", "target"), [(2, 1), (4, 0)])
def test_a_quarter_turn_at_a_crossing_is_not_trusted(data, source, target):
    pair = scenes.from_set(data, "kitti07", source, [target])
    start = np.loadtxt(data / "pairs/kitti07/poses.txt").reshape(-1, 4, 4)[target]
    assert vl.register(*pair[:2], init=start).status == "unreliable"
    result = vl.register(*pair[:2], init=start, search=True)
    assert result.status == "converged" and pair.is_found(result.T_target_source)


def test_adjoining_tiles_stay_where_they_are(data):
    first, second, third, *_ = scenes.tiles(data)
    assert vl.register(first, second).status == vl.register(first, third).status == "unreliable"


@pytest.mark.gpu
def test_triton_agrees_with_the_cpu(data):
    lidar = [scene(data) for scene in (scenes.lidar, scenes.split, scenes.ghost, scenes.partial)]
    for source, target, *_ in [*lidar, *scenes.kitchen(data), *scenes.living_room(data)]:
        cpu, gpu = vl.register(source, target), vl.register(on("cuda", source), on("cuda", target))
        assert np.abs(cpu.T_target_source - gpu.T_target_source).max() < 1e-4 and cpu.status == gpu.status
