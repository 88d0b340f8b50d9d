"""Registration of generated scenes whose poses are known."""

import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import voxloom as vl
from tests.registration import reference, scenes
from tests.registration.reference import METHODS, WEIGHTED_METHODS, WEIGHTS, on
from voxloom.registration import PreparedCloud
from voxloom.registration.surface import Surface

ROOM = scenes.room(3000)


def assert_same(a, b):
    for name, value in vars(a).items():
        assert_array_equal(value, getattr(b, name), err_msg=name)


def assert_near(pair, result, distance, degrees):
    assert result.status == "converged" and result.weak_directions.shape == (0, 6)
    shift, turn = pair.error(result.T_target_source)
    assert shift < distance and turn < degrees


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_aligns_a_room(compiled, method, dtype):
    clouds = (on(compiled, replace(cloud, points=cloud.points.astype(dtype))) for cloud in ROOM[:2])
    result = vl.register(*clouds, method=method, max_iterations=60)
    assert_near(ROOM, result, *((0.02, 0.5) if method == "point_to_point" else (0.002, 0.1)))
    assert result.fitness > 0.99
    assert result.T_target_source.dtype == result.information.dtype == np.float64


def test_both_back_ends_take_the_same_steps(device):
    random = np.random.default_rng(0)
    points, normals = random.normal(size=(2, 32, 3))
    target = vl.PointCloud(points, normals=normals)
    source = replace(target, points=points + random.normal(0, 0.02, (32, 3))).transform(ROOM.truth)
    options = {"voxel_size": None, "max_distance": 0.2, "max_iterations": 1}
    ours, expected = (
        vl.register(*pair, **options) for pair in ((on(device, source), on(device, target)), (source, target))
    )
    assert_allclose(ours.T_target_source, expected.T_target_source, atol=1e-6)
    assert (ours.fitness, ours.iterations, ours.status) == (expected.fitness, 1, "max_iterations")


@pytest.mark.parametrize("robust", [None, *WEIGHTS])
@pytest.mark.parametrize("method", WEIGHTED_METHODS)
def test_room_against_itself(compiled, method, robust):
    room = on(compiled, ROOM.target)
    result = vl.register(room, room, method=method, robust=robust)
    assert_allclose(result.T_target_source, np.eye(4), atol=1e-12)
    assert (result.status, result.fitness) == ("converged", 1) and result.rmse < 1e-12


@pytest.mark.parametrize("method", METHODS)
def test_exact_copy_is_found_exactly(method):
    pair = scenes.paired(ROOM.target.points, ROOM.target.points, ROOM.truth, [ROOM.target.colors] * 2)
    assert_near(pair, vl.register(*pair[:2], method=method), 1e-5, 1e-3)


def test_surfaces_that_fit_already_do_not_shut_out_the_rest():
    pair = scenes.room(3000, noise=0, truth=scenes.pose(shift=(0.25, 0, 0)))
    for options in ({}, {"voxel_size": 0.05}, {"voxel_size": None, "max_distance": 1}):
        assert_near(pair, vl.register(*pair[:2], **options), 1e-3, 0.02)


@pytest.mark.parametrize("name", ["auto", *sorted(WEIGHTS.keys() - {"l2"})])
def test_robust_weights_discount_a_ghost(name):
    points = ROOM.source.points
    source = np.r_[points, points[points[:, 0] > 1.5] + (0.1, 0, 0)]
    plain, robust = (ROOM.error(vl.register(source, ROOM.target, robust=r).T_target_source)[0] for r in (None, name))
    assert robust < plain / 2


def test_small_object_and_long_street():
    figurine, street = scenes.figurine(8000), scenes.street(400)
    assert_near(figurine, vl.register(*figurine[:2]), 1e-4, 0.2)
    assert_near(street, vl.register(*street[:2]), 5e-3, 0.02)


@pytest.mark.parametrize("method", ["gicp", "colored"])
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_unit_of_length_makes_no_difference(method, factor):
    scaled = vl.register(*(replace(cloud, points=cloud.points * factor) for cloud in ROOM[:2]), method=method)
    scaled.T_target_source[:3, 3] /= factor
    assert_allclose(scaled.T_target_source, vl.register(*ROOM[:2], method=method).T_target_source, atol=1e-7)


@pytest.mark.parametrize("voxel_size", ["auto", 0.25])
@pytest.mark.parametrize("method", METHODS)
def test_map_coordinates_make_no_difference(compiled, method, voxel_size):
    pairs = ROOM, ROOM.shifted(scenes.UTM)
    near, far = (vl.register(*(on(compiled, c) for c in p[:2]), method=method, voxel_size=voxel_size) for p in pairs)
    aligned = scenes.moved(far.T_target_source, pairs[1].source.points) - scenes.UTM
    assert_allclose(aligned, scenes.moved(near.T_target_source, ROOM.source.points), atol=1e-4)
    assert near.status == far.status


@pytest.mark.parametrize("voxel_size", ["auto", None])
def test_rows_that_are_not_finite_are_ignored(compiled, voxel_size):
    clean = [cloud.points for cloud in ROOM[:2]]
    dirty = [np.insert(points, [0, 7, 900], [[np.nan, 0, 0], [1, np.inf, 1], [0, 0, -np.inf]], 0) for points in clean]
    assert_same(*(vl.register(*(on(compiled, p) for p in pair), voxel_size=voxel_size) for pair in (clean, dirty)))


def test_strays_and_missed_returns_do_no_harm():
    far = ROOM.shifted(scenes.UTM)
    clouds = (np.r_[np.zeros((4000, 3)), cloud.points, [[1e30, 0, 0], [0, -1e12, 0]]] for cloud in far[:2])
    aligned = scenes.moved(vl.register(*clouds).T_target_source, far.source.points)
    assert_allclose(aligned, scenes.moved(far.truth, far.source.points), atol=5e-3)


def test_colour_fixes_a_wall():
    wall = scenes.wall()
    assert_near(wall, vl.register(*wall[:2], method="colored"), 5e-4, 0.02)


@pytest.mark.parametrize("voxel_size", ["auto", None])
def test_useless_colours_do_no_harm(compiled, voxel_size):
    random = np.random.default_rng(0)
    isolated = [np.r_[cloud.points, random.uniform(-6, 6, (20, 3))] for cloud in ROOM[:2]]
    painted = [np.r_[cloud.colors, random.random((20, 3))] for cloud in ROOM[:2]]
    holed = [np.where(random.random((3020, 1)) < 0.01, np.nan, colors) for colors in painted]
    plane = ROOM.error(vl.register(*isolated, method="point_to_plane", voxel_size=voxel_size).T_target_source)[0]
    for colors in (painted, holed, [np.full((3020, 3), 0.5)] * 2):
        clouds = (on(compiled, vl.PointCloud(points, colors=c)) for points, c in zip(isolated, colors))
        assert_near(ROOM, vl.register(*clouds, method="colored", voxel_size=voxel_size), 2 * plane + 5e-4, 0.1)


def test_no_overlap(compiled):
    init, room = scenes.pose((0, 0, 10), (1, 2, 3)), on(compiled, ROOM.target.points)
    for source, target, gate in [
        (room + 30, room, 1),
        (room + 30, room, "auto"),
        (room[:0], room, "auto"),
        (room, room[:0], 1),
        (room * np.nan, room, "auto"),
    ]:
        result = vl.register(source, target, init=init, max_distance=gate)
        assert (result.status, result.fitness, result.rmse) == ("no_overlap", 0, np.inf)
        assert_array_equal(result.T_target_source, init)


@pytest.mark.parametrize("method", ["point_to_point", "point_to_plane", "gicp"])
def test_information_is_the_final_normal_matrix(method):
    source, target = (replace(c, points=c.points + 1, normals=vl.estimate_normals(c.points)) for c in ROOM[:2])
    result = vl.register(source, target, method=method, voxel_size=None, max_distance=0.3, robust=("cauchy", 0.05))
    aligned = source.transform(result.T_target_source)
    distances = torch.cdist(torch.tensor(aligned.points), torch.tensor(target.points)).min(1)
    near, rows = distances.values.numpy() <= 0.3, distances.indices.numpy()
    pairs = aligned.select(near), target.select(rows[near])
    expected = reference.normal_equations(method, *pairs, lambda r: WEIGHTS["cauchy"](r, 0.05))[0]
    assert_allclose(result.information, expected, atol=1e-7 * expected.max())
    assert result.fitness == near.mean()
    assert result.rmse == pytest.approx(distances.values[near].square().mean().sqrt().item())


def test_normals_are_fitted_to_so_many_neighbors(compiled):
    clouds, options = [on(compiled, cloud.points) for cloud in ROOM[:2]], {"voxel_size": None, "max_distance": 0.3}
    prepared = [PreparedCloud(points) for points in clouds]
    for k in (6, 16, 40):
        given = (vl.PointCloud(points, normals=vl.estimate_normals(points, k=k)) for points in clouds)
        expected = vl.register(*given, **options).T_target_source
        for pair in (clouds, prepared):
            assert_allclose(vl.register(*pair, neighbors=k, **options).T_target_source, expected, atol=1e-10)


def test_missing_normals_are_estimated():
    normals = 3 * vl.estimate_normals(ROOM.target.points)
    normals[::7], normals[1::7] = np.nan, 0
    assert_near(ROOM, vl.register(ROOM.source, replace(ROOM.target, normals=normals), voxel_size=None), 0.002, 0.1)


@pytest.mark.parametrize("method", ["gicp", "point_to_point", "symmetric"])
def test_locked_axes_keep_their_starting_values(method):
    init = scenes.pose((1, -2, 0), (0.02, 0, 0.03))
    result = vl.register(*ROOM[:2], method=method, init=init, lock=("roll", "pitch", "z"), max_iterations=60)
    assert_allclose(result.T_target_source[2], init[2], atol=1e-14)
    assert_near(ROOM, result, 0.025, 0.3)
    assert_array_equal(vl.register(*ROOM[:2], init=init, lock=["x", "y", "z"]).T_target_source[:, 3], init[:, 3])
    everything = vl.register(*ROOM[:2], init=init, lock=("x", "y", "z", "roll", "pitch", "yaw"))
    assert_allclose(everything.T_target_source, init, atol=1e-14)


def test_callback_sees_every_step_of_given_levels():
    steps = []
    options = {"voxel_size": (0.4, 0.2, None), "max_distance": np.array([1, 0.5, 0.2]), "tolerance": 0}
    result = vl.register(*ROOM[:2], max_iterations=4, callback=steps.append, **options)
    assert [(step.iteration, step.level) for step in steps] == [(i + 1, i // 4) for i in range(12)]
    assert (result.iterations, result.status) == (12, "max_iterations")
    assert_array_equal(steps[-1].T_target_source, result.T_target_source)


def test_no_iterations_only_evaluates():
    result = vl.register(*ROOM[:2], init=ROOM.truth, max_iterations=0)
    assert_array_equal(result.T_target_source, ROOM.truth)
    assert result.iterations == 0 and result.fitness > 0.99


def test_prepared_clouds_give_the_same_result_and_own_their_points(compiled):
    clouds = [on(compiled, cloud) for cloud in ROOM[:2]]
    expected = {method: vl.register(*clouds, method=method) for method in ("gicp", "colored")}
    source, target = map(PreparedCloud, clouds)
    clouds[1].points.zero_()
    for method in ("gicp", "colored", "gicp"):
        assert_same(vl.register(source, target, method=method), expected[method])


def test_a_prepared_cloud_pickles_as_the_cloud_alone(compiled):
    source, target = (on(compiled, cloud) for cloud in ROOM[:2])
    prepared, expected = PreparedCloud(target), vl.register(source, target, method="colored")
    vl.register(source, prepared, method="colored")
    stored = pickle.dumps(prepared)
    assert len(stored) < 1.5 * ROOM.target.points.nbytes
    assert_same(vl.register(source, pickle.loads(stored), method="colored"), expected)


def test_a_prepared_cloud_may_be_loaded_on_the_other_back_end(device, monkeypatch):
    points, file = ROOM.target.points[:40], io.BytesIO()
    prepared = PreparedCloud(on(device, points))
    assert len(prepared) == 40
    torch.save(prepared, file)
    monkeypatch.setattr("voxloom.runtime.dispatch.interpreting", False)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert_same(vl.register(points + 0.01, loaded), vl.register(points + 0.01, points))


def test_bits_repeat_whatever_the_threads(compiled):
    source, target = (on(compiled, cloud.points) for cloud in scenes.room(20000)[:2])
    expected, before, shared = vl.register(source, target), vl.get_num_threads(), PreparedCloud(target)
    try:
        for threads in (1, 4):
            vl.set_num_threads(threads)
            assert_same(vl.register(source, target), expected)
    finally:
        vl.set_num_threads(before)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: vl.register(source, shared), range(3)):
            assert_same(result, expected)


def test_a_call_leaves_nothing_for_the_garbage_collector():
    def surfaces():
        return sum(type(each) is Surface for each in gc.get_objects())

    vl.register(*ROOM[:2])  # compiling leaves cycles
    gc.disable()
    try:
        before = surfaces()
        vl.register(*ROOM[:2])
        assert surfaces() == before
    finally:
        gc.enable()


def test_layout_and_type_of_the_arrays():
    source, target = (cloud.points.astype(np.float32) for cloud in ROOM[:2])
    expected, wide, frozen = vl.register(source, target), np.c_[source, source], target.copy()
    frozen.flags.writeable = False
    assert_same(vl.register(wide[:, :3], frozen), expected)
    assert_same(vl.register(np.asfortranarray(source), torch.tensor(target, requires_grad=True)), expected)
    assert_array_equal(wide[:, :3], source)
    assert_near(ROOM, vl.register(source.astype(np.float16), ROOM.target), 0.002, 0.1)


@pytest.mark.parametrize("voxel_size", [None, 0.2])
def test_views_of_tensors_give_the_same_result(compiled, voxel_size):
    source, target = (on(compiled, cloud.points) for cloud in ROOM[:2])
    views = torch.cat([source, source], 1)[:, 3:], target.T.contiguous().T
    assert_same(vl.register(*views, voxel_size=voxel_size), vl.register(source, target, voxel_size=voxel_size))


def test_nearly_rigid_init_is_mended(compiled):
    init = ROOM.truth.copy()
    init[:3, :3] += np.random.default_rng(0).uniform(-1e-4, 1e-4, (3, 3))
    clouds = (on(compiled, cloud) for cloud in ROOM[:2])
    rotation = vl.register(*clouds, init=torch.tensor(init, device=compiled)).T_target_source[:3, :3]
    assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-12)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"init": np.diag([1.002, 1, 1, 1])}, ValueError, "scales or shears by 0.002"),
        ({"init": np.diag([1, 1, -1, 1])}, ValueError, "mirrors"),
        ({"init": scenes.pose(shift=(1, 2, 3)).T}, ValueError, "last row"),
        ({"init": np.eye(3)}, ValueError, r"shape \(3, 3\)"),
        ({"init": np.full((4, 4), np.nan)}, ValueError, "NaN"),
        ({"init": "identity"}, TypeError, "init is 'identity'"),
        ({"method": "ndt"}, ValueError, "method is 'ndt'"),
        ({"method": "colored"}, ValueError, "source has no colours"),
        ({"voxel_size": 0}, ValueError, "voxel_size is 0"),
        ({"voxel_size": "fine"}, TypeError, "voxel_size is 'fine'"),
        ({"voxel_size": {0.1, 0.2}}, TypeError, "voxel_size is {"),
        ({"voxel_size": (1, 5)}, ValueError, "which grows"),
        ({"voxel_size": (None, 0.1)}, ValueError, "which grows"),
        ({"voxel_size": 10**400}, ValueError, "voxel_size is 1000"),
        ({"voxel_size": 1e-30}, ValueError, "register: .* voxels of size 1e-30"),
        ({"source": np.eye(3) * 1e-12}, ValueError, "same unit of length"),
        ({"init": np.eye(4) * 1j}, TypeError, "real numbers"),
        ({"source": np.eye(3) + 0.01, "robust": ("generalized", 1e-90, 10)}, ValueError, "not finite"),
        ({"voxel_size": []}, ValueError, "0 entries"),
        ({"voxel_size": (1, 0.5), "max_distance": (3, 2, 1)}, ValueError, "2 entries, but max_distance has 3"),
        ({"max_distance": np.nan}, ValueError, "max_distance is nan"),
        ({"robust": "welsh"}, ValueError, "robust is 'welsh'"),
        ({"robust": ("tukey", -1)}, ValueError, "scale in robust is -1"),
        ({"robust": ("tukey", 1, 2)}, ValueError, "robust is"),
        ({"max_iterations": -1}, ValueError, "max_iterations is -1"),
        ({"neighbors": 3}, ValueError, "neighbors is 3"),
        ({"neighbors": 10**6}, ValueError, "neighbors is 1000000"),
        ({"tolerance": -1}, ValueError, "tolerance is -1"),
        ({"lambda_geometric": 2}, ValueError, "lambda_geometric is 2"),
        ({"search": "yes"}, ValueError, "search is 'yes'"),
        ({"lock": "rx"}, ValueError, "lock is 'rx'"),
        ({"callback": 1}, TypeError, "callback is 1"),
        ({"source": np.zeros((5, 2))}, ValueError, r"source has shape \(5, 2\)"),
        ({"target": np.zeros((5, 3), int)}, TypeError, "target has type int64"),
        ({"target": "scan.ply"}, TypeError, "target is of type str"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        vl.register(**{"source": np.eye(3), "target": np.eye(3), **options})


@pytest.mark.gpu
def test_triton_refuses_clouds_on_two_devices():
    with pytest.raises(ValueError, match="source is on cpu, but target is on cuda:0"):
        vl.register(np.eye(3), torch.eye(3, device="cuda"))
