"""Registration from any start, and the verdict."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import voxloom as vl
from tests.registration import scenes
from tests.registration.reference import on
from voxloom.registration import PreparedCloud, evaluate, search, step
from voxloom.registration.pyramid import Pyramid

ROOM, FIGURINE = scenes.room(), scenes.figurine(8000)
BOX = scenes.paired(*scenes.box(), np.eye(4))


def assert_right(pair, result, distance):
    assert (result.status, result.reason) == ("converged", "")
    assert pair.gap(result.T_target_source) < distance


def assert_unreliable(result, text, init=np.eye(4)):  # noqa: B008
    assert result.status == "unreliable" and text in result.reason
    assert_array_equal(result.T_target_source, init)


@pytest.mark.parametrize(
    ("pair", "distance"),
    [(ROOM, 0.002), (FIGURINE, 1e-4), (scenes.street(500, truth=scenes.pose(shift=(7, -1, 0))), 0.01)],
    ids=["room", "object", "street"],
)
def test_any_start(compiled, pair, distance):
    pair = pair.scrambled(0)
    assert_right(pair, vl.register(on(compiled, pair.source), on(compiled, pair.target)), distance)


@pytest.mark.parametrize(("factor", "offset"), [(1e-3, 0), (1e3, 0), (1, scenes.UTM)])
def test_any_start_in_any_unit_and_place(factor, offset):
    pair = ROOM.scrambled(1)
    result = vl.register(pair.source.points * factor, pair.target.points * factor + offset)
    aligned = (scenes.moved(result.T_target_source, pair.source.points * factor) - offset) / factor
    assert result.status == "converged"
    assert_allclose(aligned, scenes.moved(pair.truth, pair.source.points), atol=0.003)


def test_a_piece_in_the_whole_either_way_round():
    whole = scenes.figurine(20000)
    piece = whole.source.select(np.linalg.norm(whole.source.points - whole.source.points[1], axis=1) < 0.07)
    pair = whole._replace(source=piece).scrambled(2)
    forward, back = vl.register(*pair[:2]), vl.register(pair.target, pair.source)
    assert_right(pair, forward, 2e-4)
    assert back.status == "converged" and pair.gap(np.linalg.inv(back.T_target_source)) < 2e-4
    assert forward.overlap == pytest.approx(back.overlap, abs=0.2)


@pytest.mark.parametrize("options", [{"search": False}, {"init": np.eye(4)}, {"voxel_size": 0.003}])
def test_when_the_search_is_used(options):
    pair = scenes.paired(
        scenes.moved(FIGURINE.truth, FIGURINE.source.points), FIGURINE.target.points, scenes.pose((170, 0, 0))
    )
    assert_unreliable(vl.register(*pair[:2], **options), "search=True")
    assert_right(pair, vl.register(*pair[:2], **options | {"search": True}), 2e-4)


def test_different_objects_are_left_where_they_are():
    init = scenes.pose((0, 0, 5), (0.001, 0, 0))
    result = vl.register(FIGURINE.source, scenes.figurine(8000, seed=1).target, init=init, search=True)
    assert_unreliable(result, "may not overlap", init)


def test_a_wrong_pose_among_three_ways_of_walls_is_not_degenerate():
    first, second = (scenes.street(300, seed=seed) for seed in (0, 1))
    assert vl.register(first.source, second.target, search=False).status == "unreliable"


def test_too_few_points_to_search():
    line = np.outer(np.linspace(0, 1, 50), (1.0, 2, 3))
    for points in (line, np.eye(3)):
        result = vl.register(points + 100, points, search=True)
        assert_unreliable(result, "")


def test_a_symmetric_room_is_trusted_only_near_its_start():
    near = scenes.paired(*scenes.box(), scenes.pose((3, -4, 15), (0.3, 0.2, 0.1)))
    for option in ("auto", True):
        assert_right(near, vl.register(*near[:2], search=option), 0.002)
    for pair in (BOX, scenes.scanned_box()):
        assert_unreliable(vl.register(*pair.scrambled(0)[:2]), "symmetric")


def test_clutter_does_not_match_other_clutter():
    assert_unreliable(vl.register(*np.random.default_rng(0).random((2, 3000, 3))), "chance")


def test_locks_narrow_the_search():
    pair = scenes.paired(*scenes.box(), scenes.pose(shift=(9, -7, 3)))
    assert_unreliable(vl.register(*pair[:2]), "symmetric")
    assert_right(pair, vl.register(*pair[:2], lock=("roll", "pitch", "yaw")), 0.002)
    level = scenes.room(truth=scenes.pose((0, 0, 140), (9, -7, 3)))
    result = vl.register(*level[:2], lock=("roll", "pitch"))
    assert_right(level, result, 0.002)
    assert_allclose(result.T_target_source[2, :3], (0, 0, 1), atol=1e-14)


def test_a_search_repeats_whatever_the_threads_and_what_is_kept(compiled):
    clouds = [on(compiled, cloud) for cloud in FIGURINE.scrambled(3)[:2]]
    expected, before, prepared = (
        vl.register(*clouds).T_target_source,
        vl.get_num_threads(),
        [*map(PreparedCloud, clouds)],
    )
    try:
        for threads in (1, 3):
            vl.set_num_threads(threads)
            assert_array_equal(vl.register(*prepared).T_target_source, expected)
    finally:
        vl.set_num_threads(before)


def test_scans_of_one_object_have_the_greatest_affinity():
    clouds = [*FIGURINE.scrambled(0)[:2], scenes.figurine(8000, seed=1).target]
    scores = search.affinities([*(Pyramid(cloud.points) for cloud in clouds), Pyramid(np.zeros((0, 3)))])
    assert scores[0, 1] == scores[1, 0] > 2 * scores[2:].max()


def test_overlap_and_distance_along_normals():
    source, target = scenes.box(40000, noise=0.003)
    result = vl.register(source[source[:, 0] > -1], target[target[:, 0] < 1] * (1, 1, 1), voxel_size=None, lock="x")
    # The clouds share 2 m of the girth of 10 m. Each has 3 m of it, and an end of 6 m².
    assert result.overlap == pytest.approx(20 / 36, abs=0.06)
    assert result.normal_distance == pytest.approx(0.6745 * 0.003 * 2**0.5, rel=0.25)


def test_a_stray_row_in_both_clouds_does_not_pin_the_pose():
    far = ROOM._replace(
        source=replace(ROOM.source, points=ROOM.source.points * 30),
        target=replace(ROOM.target, points=ROOM.target.points * 30),
        truth=scenes.pose((1, -2, 4), (3, -1.8, 1.2)),
    ).shifted(scenes.UTM)
    assert_right(far, vl.register(*(np.r_[cloud.points, np.zeros((1, 3))] for cloud in far[:2])), 0.05)


def test_float32_at_map_coordinates_is_refused_unless_it_is_fine_enough():
    with pytest.raises(ValueError, match=r"rounds its coordinates to 0.25.*float64"):
        vl.register(*(cloud.points.astype(np.float32) for cloud in ROOM.shifted(scenes.UTM)[:2]))
    far = ROOM.shifted(scenes.UTM / 32)
    assert_right(far, vl.register(*(cloud.points.astype(np.float32) for cloud in far[:2])), 0.003)


@pytest.mark.parametrize("method", ["point_to_plane", "symmetric", "gicp"])
def test_steps_of_quantised_depth_do_not_hold_the_pose(method):
    pair = scenes.depth_frames()
    assert_right(pair, vl.register(*pair[:2], method=method), 0.007)


@pytest.mark.parametrize(
    ("scanner", "step", "lock"),
    [
        ((32, 900, 0.005), 0.1, ()),
        ((32, 1024, 0.05), 0.3, ()),
        ((16, 1800, 0.03), 0.05, ()),
        ((16, 1800, 0.03), 0.3, ("roll", "pitch", "z")),
    ],
)
def test_pillars_outweigh_the_rings_in_a_corridor(compiled, scanner, step, lock):
    pair = scenes.scanned_corridor(*scanner, scenes.pose((0, 0, 2), (step, 0.05, 0)), pillars=0.25)
    assert_right(pair, vl.register(on(compiled, pair.source), on(compiled, pair.target), lock=lock), 0.015)


@pytest.mark.parametrize("voxel_size", [0.03, None])
def test_voxels_as_small_as_the_noise_need_no_search(compiled, monkeypatch, voxel_size):
    monkeypatch.delattr(search, "voxel_size")
    pair = scenes.room(60000, noise=0.02, truth=scenes.pose((0, 0, 4), (0.1, 0.06, 0)))
    clouds = (on(compiled, cloud) for cloud in pair[:2])
    assert_right(pair, vl.register(*clouds, voxel_size=voxel_size, max_distance=0.3, tolerance=3e-4), 0.01)


@pytest.mark.parametrize("truth", [scenes.pose((0, 0, 3), (0.2, 0.1, 0)), scenes.pose((0, 0, 120), (1, -1, 0))])
def test_flat_scans(compiled, truth):
    pair = scenes.flat_scans(truth)
    assert_right(pair, vl.register(on(compiled, pair.source), on(compiled, pair.target)), 0.01)


def in_feet(cloud):
    return vl.PointCloud(cloud.points / (1, 1, 0.3048), crs="EPSG:26910+8228")


@pytest.mark.parametrize("target_in_feet", [True, False])
def test_heights_in_feet(target_in_feet):
    source = in_feet(ROOM.source)
    target = in_feet(ROOM.target) if target_in_feet else replace(ROOM.target, crs="EPSG:26910+5703")
    expected, steps = vl.register(ROOM.source.points, ROOM.target.points), []
    result = vl.register(pickle.loads(pickle.dumps(PreparedCloud(source))), target, callback=steps.append)
    aligned = source.transform(result.T_target_source).points * (1, 1, 0.3048 if target_in_feet else 1)
    assert_allclose(aligned, scenes.moved(expected.T_target_source, ROOM.source.points), atol=1e-6)
    assert_array_equal(steps[-1].T_target_source, result.T_target_source)
    fit = evaluate(source, target, 0.1, T_target_source=result.T_target_source)
    plain = evaluate(ROOM.source, ROOM.target, 0.1, T_target_source=expected.T_target_source)
    assert fit.rmse == pytest.approx(plain.rmse, rel=1e-4)
    update = step(source, target, fit.correspondences, init=result.T_target_source)
    assert_allclose(update.T_target_source, result.T_target_source, atol=0.01)
    assert vl.register(source, target, init=np.eye(4)).status == "converged"


def test_withheld_points_are_not_there(compiled):
    ghost = ROOM.source.points + 0.05
    flags = np.repeat([1, 0], len(ghost)).astype(np.uint8)
    source = on(compiled, vl.PointCloud(np.r_[ghost, ROOM.source.points], attributes={"withheld": flags}))
    plain, target = (on(compiled, cloud.points) for cloud in ROOM[:2])
    assert_array_equal(vl.register(source, target).T_target_source, vl.register(plain, target).T_target_source)
    fit = evaluate(source, target, 1)
    assert fit.fitness == 1 and (fit.correspondences[: len(ghost)] == -1).all()


@pytest.mark.parametrize(("crs", "text"), [("EPSG:4326", "Degrees are not lengths"), ("EPSG:2263", "unit of source")])
def test_degrees_and_unlike_units_are_refused(crs, text):
    clouds = replace(ROOM.source, crs=crs), replace(ROOM.target, crs="EPSG:26910")
    for call in (vl.register, lambda *pair: evaluate(*pair, 1)):
        with pytest.raises(ValueError, match=text):
            call(*clouds)
