"""The registration drop-ins beside Open3D itself."""

import numpy as np
import open3d as o3d
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import voxloom as vl
import voxloom.compat.open3d
import voxloom.compat.open3d.pipelines.registration as our_legacy
import voxloom.compat.open3d.t.pipelines.registration as ours
from tests.registration import scenes

theirs, their_legacy = o3d.t.pipelines.registration, o3d.pipelines.registration
ROOM, INIT = scenes.room(1500), scenes.pose((0, 0, 1), (0.01, 0.02, 0))
ESTIMATORS = ["PointToPoint", "PointToPlane", "Symmetric", "ForColoredICP"]
KERNELS = [("L2", 1, 1), ("L1", 1, 1), ("Huber", 0.02, 1), ("Cauchy", 0.02, 1), ("GM", 0.01, 1), ("Tukey", 0.2, 1)]
KERNELS += [("Generalized", 0.05, shape) for shape in (1, 2, 0, -3, -1e8)]


def tensor_cloud(cloud, dtype=np.float64, gradients=True):
    fields = {"positions": cloud.points, "normals": vl.estimate_normals(cloud.points, viewpoint=(0, 0, 0))}
    fields["colors"] = cloud.colors
    if gradients:
        x, y, _ = cloud.points.T / 3
        fields["color_gradients"] = np.stack([1.6 * np.cos(8 * x), -1.2 * np.sin(6 * y), 0 * x], 1) / 3
    return o3d.t.geometry.PointCloud({name: o3d.core.Tensor(values.astype(dtype)) for name, values in fields.items()})


@pytest.fixture
def clouds():
    return [tensor_cloud(cloud) for cloud in ROOM[:2]]


@pytest.fixture
def legacies(clouds):
    return [cloud.to_legacy() for cloud in clouds]


def estimator(module, name, kernel=None):
    kind = getattr(module, f"TransformationEstimation{name}")
    if kernel is None:
        return kind()
    loss = f"{kernel[0]}Loss"
    if module in (ours, theirs):
        return kind(
            module.robust_kernel.RobustKernel(getattr(module.robust_kernel.RobustKernelMethod, loss), *kernel[1:])
        )
    return kind(getattr(module, loss)(*([] if loss[0] == "L" else kernel[1:2])))


def assert_same(a, b):
    assert_allclose(a.transformation.numpy(), b.transformation.numpy(), rtol=0, atol=1e-9)
    assert_allclose([a.fitness, a.inlier_rmse], [b.fitness, b.inlier_rmse], rtol=0, atol=1e-9)
    assert (a.converged, a.num_iterations) == (b.converged, b.num_iterations)
    assert_array_equal(a.correspondence_set.numpy(), b.correspondence_set.numpy(), strict=True)


def assert_same_legacy(a, b, tolerance=1e-9):
    assert_allclose(a.transformation, b.transformation, rtol=0, atol=tolerance)
    assert_allclose([a.fitness, a.inlier_rmse], [b.fitness, b.inlier_rmse], rtol=0, atol=tolerance)
    assert type(a.correspondence_set) is type(b.correspondence_set)
    assert sorted(np.asarray(a.correspondence_set).tolist()) == sorted(np.asarray(b.correspondence_set).tolist())


@pytest.mark.parametrize(
    ("name", "kernel"), [("PointToPoint", None)] + [(name, kernel) for name in ESTIMATORS[1:] for kernel in KERNELS]
)
def test_icp(clouds, name, kernel):
    def run(module):
        criteria = module.ICPConvergenceCriteria(max_iteration=3 if kernel and kernel[0] == "L1" else 30)
        return module.icp(*clouds, 0.25, o3d.core.Tensor(INIT), estimator(module, name, kernel), criteria)

    assert_same(run(ours), run(theirs))


@pytest.mark.parametrize("iterations", [0, 2])
def test_callback_and_open3d_own_options(clouds, iterations):
    options = {
        "estimation_method": estimator(theirs, "PointToPlane", KERNELS[2]),
        "criteria": theirs.ICPConvergenceCriteria(max_iteration=iterations),
    }
    logs = [], []
    assert_same(
        *(m.icp(*clouds, 0.25, callback_after_iteration=log.append, **options) for m, log in zip((ours, theirs), logs))
    )
    for a, b in zip(*logs, strict=True):
        assert a.keys() == b.keys()
        for key in a:
            assert_allclose(a[key].numpy(), b[key].numpy(), atol=1e-9, strict=True)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_pyramid_in_float32(name):
    clouds, levels = [tensor_cloud(cloud, np.float32, gradients=False) for cloud in scenes.room(8000)[:2]], []
    sizes, distances = (o3d.utility.DoubleVector(values) for values in ([0.3, 0.15, 0.08], [0.6, 0.3, 0.16]))
    criteria = [theirs.ICPConvergenceCriteria(max_iteration=count) for count in (30, 20, 10)]
    arguments = *clouds, sizes, criteria, distances, o3d.core.Tensor(INIT), estimator(theirs, name)
    a, b = (
        ours.multi_scale_icp(*arguments, lambda step: levels.append(step["scale_index"].item())),
        theirs.multi_scale_icp(*arguments),
    )
    assert_allclose(a.transformation.numpy(), b.transformation.numpy(), atol=1e-3)
    assert a.correspondence_set.shape == b.correspondence_set.shape and a.fitness == pytest.approx(b.fitness, abs=2e-3)
    assert levels == sorted(levels) and set(levels) == {0, 1, 2} and len(levels) == a.num_iterations


def test_evaluation_and_information(clouds):
    arguments = *clouds, 0.1, o3d.core.Tensor(ROOM.truth)
    assert_same(ours.evaluate_registration(*arguments), theirs.evaluate_registration(*arguments))
    assert_allclose(*(module.get_information_matrix(*arguments).numpy() for module in (ours, theirs)), atol=1e-9)
    assert_same(*(module.registration_symmetric_icp(*clouds, 0.25) for module in (ours, theirs)))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators(clouds, name):
    rows = theirs.evaluate_registration(*clouds, 0.15).correspondence_set
    a, b = estimator(ours, name), estimator(theirs, name)
    assert_allclose(*(each.compute_transformation(*clouds, rows).numpy() for each in (a, b)), atol=1e-12)
    if name != "ForColoredICP":
        assert a.compute_rmse(*clouds, rows) == pytest.approx(b.compute_rmse(*clouds, rows))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_start_written_with_three_decimals_is_kept(clouds, name):
    init = o3d.core.Tensor(scenes.pose((2, -3, 5), (0.1, 0, 0)).round(3))
    assert_same(*(module.icp(*clouds, 0.25, init, estimator(module, name)) for module in (ours, theirs)))


def test_an_empty_result_holds_tensors():
    assert ours.RegistrationResult().transformation.allclose(theirs.RegistrationResult().transformation)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gate_is_strict(dtype):
    clouds = [
        o3d.t.geometry.PointCloud(np.array(points, dtype)) for points in ([[0, 0, 0], [0.75, 0, 0]], [[0.5, 0, 0]])
    ]
    assert_same(*(module.evaluate_registration(*clouds, 0.5) for module in (ours, theirs)))


def test_no_matches_give_the_identity(clouds):
    far = o3d.core.Tensor(scenes.pose(shift=(30, 0, 0)))
    assert_same(ours.icp(*clouds, 1, far), theirs.icp(*clouds, 1, far))
    assert_same(ours.evaluate_registration(*clouds, 1, far), theirs.evaluate_registration(*clouds, 1, far))


@pytest.mark.parametrize("module", [ours, theirs], ids=["voxloom", "open3d"])
def test_both_refuse(module, clouds):
    source, target = clouds
    bare, plane = o3d.t.geometry.PointCloud(target.point.positions), target.clone()
    plane.point.normals = o3d.core.Tensor(np.tile([0.0, 0, 1], (1500, 1)))
    none, far = o3d.core.Tensor(np.full((1500, 1), -1)), o3d.core.Tensor(scenes.pose(shift=(30, 0, 0)))
    bytewise = source.clone()
    bytewise.point.colors = o3d.core.Tensor(np.zeros((1500, 3), np.uint8))
    for call in [
        lambda: module.icp(source, target, 0),
        lambda: module.icp(o3d.t.geometry.PointCloud(), target, 1),
        lambda: module.icp(tensor_cloud(ROOM.source, np.float32), target, 1),
        lambda: module.icp(source, bare, 1, estimation_method=estimator(module, "PointToPlane")),
        lambda: module.icp(source, plane, 1, estimation_method=estimator(module, "PointToPlane")),
        lambda: module.icp(bytewise, target, 1, estimation_method=estimator(module, "ForColoredICP")),
        lambda: module.get_information_matrix(source, target, 1, far),
        lambda: estimator(module, "PointToPlane").compute_transformation(source, target, none),
    ]:
        with pytest.raises((RuntimeError, IndexError) if module is theirs else RuntimeError):
            call()
    assert_array_equal(estimator(module, "Symmetric").compute_transformation(source, target, none).numpy(), np.eye(4))
    assert module.TransformationEstimationForColoredICP(1.5).lambda_geometric == 0.968


def test_what_open3d_gets_wrong(clouds):
    clouds[1].point.positions[7] = o3d.core.Tensor([np.nan] * 3, o3d.core.float64)
    assert ours.evaluate_registration(clouds[1], clouds[1], 0.01).fitness == 1499 / 1500
    wall = scenes.wall()
    source, target = (tensor_cloud(cloud, gradients=False) for cloud in wall[:2])
    result = ours.icp(source, target, 0.08, estimation_method=estimator(ours, "ForColoredICP"))
    assert wall.error(result.transformation.numpy())[0] < 1e-3


def test_voxloom_clouds_get_numpy_answers(clouds):
    result = ours.icp(*ROOM[:2], 0.25, INIT)
    assert_allclose(
        result.transformation, theirs.icp(*clouds, 0.25, o3d.core.Tensor(INIT)).transformation.numpy(), atol=1e-9
    )


@pytest.mark.parametrize("kernel", [None, *KERNELS[2:6]])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("registration_icp", "PointToPlane"),
        ("registration_symmetric_icp", "Symmetric"),
        ("registration_colored_icp", "ForColoredICP"),
        ("registration_generalized_icp", "ForGeneralizedICP"),
    ],
)
def test_legacy_icp(legacies, function, name, kernel):
    def run(module, options):
        criteria = options.ICPConvergenceCriteria(max_iteration=8)
        return getattr(module, function)(*legacies, 0.25, INIT, estimator(options, name, kernel), criteria)

    expected = run(their_legacy, their_legacy)
    for options in (our_legacy, their_legacy):  # each side fits its own colour gradients
        assert_same_legacy(run(our_legacy, options), expected, 1e-7 if "colored" in function else 1e-9)


@pytest.mark.parametrize("scaling", [False, True])
def test_legacy_point_to_point(legacies, scaling):
    modules = our_legacy, their_legacy
    assert_same_legacy(
        *(m.registration_icp(*legacies, 0.25, INIT, m.TransformationEstimationPointToPoint(scaling)) for m in modules)
    )
    assert_same_legacy(*(m.registration_icp(*legacies, 1, scenes.pose(shift=(30, 0, 0))) for m in modules))
    assert_same_legacy(*(m.evaluate_registration(*legacies, 0.1, INIT) for m in modules))
    assert_allclose(*(m.get_information_matrix_from_point_clouds(*legacies, 0.1, INIT) for m in modules), atol=1e-9)


def test_legacy_gicp_with_covariances_or_bare_points(legacies):
    bare = [o3d.geometry.PointCloud(cloud.points) for cloud in legacies]
    a, b = (m.registration_generalized_icp(*bare, 0.25) for m in (our_legacy, their_legacy))
    assert_allclose(a.transformation, b.transformation, atol=1e-3)
    # Open3D takes a normal within 8° of -x for x itself, and its own normals have either sign. That is all of the gap.
    fitted = [o3d.geometry.PointCloud(cloud) for cloud in bare]
    for cloud in fitted:
        cloud.estimate_normals(o3d.geometry.KDTreeSearchParamKNN(20))
        cloud.orient_normals_to_align_with_direction((1, 0, 0))
    assert_same_legacy(a, their_legacy.registration_generalized_icp(*fitted, 0.25))
    for cloud in bare:
        cloud.estimate_covariances()
    assert_same_legacy(*(m.registration_generalized_icp(*bare, 0.25) for m in (our_legacy, their_legacy)))


@pytest.mark.parametrize("name", ESTIMATORS[:3])
def test_legacy_estimators(legacies, name):
    pairs = their_legacy.evaluate_registration(*legacies, 0.15).correspondence_set
    a, b = estimator(our_legacy, name), estimator(their_legacy, name)
    assert_allclose(a.compute_transformation(*legacies, pairs), b.compute_transformation(*legacies, pairs), atol=1e-12)
    assert a.compute_rmse(*legacies, pairs) == pytest.approx(b.compute_rmse(*legacies, pairs))


@pytest.mark.parametrize("pair", [(-1, 0), (1500, 0), (0, 1500)])
def test_legacy_estimators_refuse_rows_that_do_not_exist(legacies, pair):
    with pytest.raises(ValueError, match="1500"):
        estimator(our_legacy, "PointToPlane").compute_rmse(*legacies, [pair])


@pytest.mark.parametrize("kernel", KERNELS[:6])
def test_legacy_weights(kernel):
    a, b = (estimator(module, "PointToPlane", kernel).kernel for module in (our_legacy, their_legacy))
    assert_allclose(*([loss.weight(r) for r in (-0.01, 0.1, 3)] for loss in (a, b)))


def test_other_names_come_from_open3d():
    assert our_legacy.PoseGraph is their_legacy.PoseGraph
    assert our_legacy.registration_ndt.__wrapped__ is their_legacy.registration_ndt
    assert voxloom.compat.open3d.t.geometry is o3d.t.geometry
    assert not hasattr(ours, "no_such_name")
