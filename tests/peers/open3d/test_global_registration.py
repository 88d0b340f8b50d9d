"""Features, RANSAC, fast global registration and pose graphs, beside Open3D's own."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import open3d as o3d
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import voxloom as vl
import voxloom.compat.open3d.pipelines.registration as ours
import voxloom.compat.open3d.t.pipelines.registration as our_tensors
from tests.registration import scenes, sites
from tests.registration.test_graph import ring

theirs, their_tensors, geometry = o3d.pipelines.registration, o3d.t.pipelines.registration, o3d.geometry
PAIR = scenes.paired(*sites.dunes(2, count=3000).scans, scenes.pose((20, -10, 130), (4, 1, 2)))
HYBRID = geometry.KDTreeSearchParamHybrid(1.2, 100)


@pytest.fixture(scope="module")
def clouds():
    clouds = [geometry.PointCloud(o3d.utility.Vector3dVector(cloud.points)) for cloud in PAIR[:2]]
    for cloud, up in zip(clouds, (PAIR.truth[2, :3], (0, 0, 1))):
        cloud.estimate_normals(geometry.KDTreeSearchParamKNN(12))
        cloud.orient_normals_to_align_with_direction(up)
    return clouds


@pytest.fixture(scope="module")
def features(clouds):
    return [theirs.compute_fpfh_feature(cloud, HYBRID) for cloud in clouds]


@pytest.fixture(scope="module")
def pairs(features):
    return theirs.correspondences_from_features(*features, True)


@pytest.mark.parametrize("indices", [None, [7, 3, 7, 2000]])
@pytest.mark.parametrize("search", [HYBRID, geometry.KDTreeSearchParamKNN(20), geometry.KDTreeSearchParamRadius(0.3)])
def test_fpfh(clouds, search, indices):
    a, b = (module.compute_fpfh_feature(clouds[0], search, indices) for module in (ours, theirs))
    assert type(a) is type(b)
    assert_allclose(a.data, b.data, atol=1e-7)


@pytest.mark.parametrize("options", [{"max_nn": 20}, {"radius": 0.6}, {"radius": 0.6, "indices": [9, 2]}])
def test_tensor_features(clouds, options):
    tensors = [o3d.t.geometry.PointCloud.from_legacy(cloud, o3d.core.float64) for cloud in clouds]
    options = {key: o3d.core.Tensor(value) if key == "indices" else value for key, value in options.items()}
    a, b = ([m.compute_fpfh_feature(cloud, **options) for cloud in tensors] for m in (our_tensors, their_tensors))
    assert_allclose(a[0].numpy(), b[0].numpy(), atol=1e-7)
    for mutual in (False, True):
        found = (m.correspondences_from_features(*b, mutual).numpy() for m in (our_tensors, their_tensors))
        assert_array_equal(*found, strict=True)


@pytest.mark.parametrize("arguments", [(), (True,), (True, 0.9)])
def test_correspondences(features, arguments):
    a, b = (module.correspondences_from_features(*features, *arguments) for module in (ours, theirs))
    assert type(a) is type(b)
    assert_array_equal(a, b)


@pytest.mark.parametrize(
    ("name", "limit"), [("EdgeLength", 0.9), ("Distance", 0.3), ("Normal", 0.2), ("SourceRotation", (0.4, -1, 2.3))]
)
def test_checkers(clouds, pairs, name, limit):
    random, verdicts = np.random.default_rng(0), []
    a, b = (getattr(module, f"CorrespondenceCheckerBasedOn{name}")(limit) for module in (ours, theirs))
    for _ in range(100):
        sample = o3d.utility.Vector2iVector(random.choice(pairs, 3))
        pose = scenes.pose(random.normal(0, 1, 3)) @ PAIR.truth
        verdicts.append(b.Check(*clouds, sample, pose))
        assert a.Check(*clouds, sample, pose) == verdicts[-1]
    assert 0 < sum(verdicts) < 100


@pytest.mark.parametrize("options", [ours, theirs])
def test_ransac_as_in_the_tutorial(clouds, features, options):
    def run(module, options):
        checkers = [
            options.CorrespondenceCheckerBasedOnEdgeLength(0.9),
            options.CorrespondenceCheckerBasedOnDistance(0.2),
        ]
        settings = options.TransformationEstimationPointToPoint(False), 3, checkers, options.RANSACConvergenceCriteria()
        return module.registration_ransac_based_on_feature_matching(*clouds, *features, True, 0.2, *settings)

    o3d.utility.random.seed(0)
    a, b = run(ours, options), run(theirs, theirs)
    assert PAIR.error(a.transformation)[1] < 3 and a.fitness > b.fitness - 0.01
    scored = theirs.evaluate_registration(*clouds, 0.2, a.transformation)
    assert_allclose([a.fitness, a.inlier_rmse], [scored.fitness, scored.inlier_rmse])
    assert len(a.correspondence_set) == len(scored.correspondence_set)


def test_ransac_with_scaling_and_a_checker_of_ones_own(clouds):
    class Enlarges(ours.CorrespondenceChecker):
        def Check(self, source, target, corres, transformation):
            return np.linalg.det(transformation) > 1

    truth, rows = np.diag([2, 2, 2, 1]) @ PAIR.truth, np.arange(600)
    larger = geometry.PointCloud(clouds[0]).transform(truth)
    pairs = o3d.utility.Vector2iVector(np.c_[rows, np.where(rows % 2, rows, rows[::-1])])
    arguments = clouds[0], larger, pairs, 0.01, ours.TransformationEstimationPointToPoint(True), 4, [Enlarges()]
    assert_allclose(ours.registration_ransac_based_on_correspondence(*arguments).transformation, truth, atol=1e-9)


@pytest.mark.parametrize(("distance", "size", "similarity"), [(0, 3, 0.9), (0.2, 2, 0.9), (0.2, 9, 0.99999)])
def test_ransac_gives_up_as_open3d_does(clouds, pairs, distance, size, similarity):
    for module in (ours, theirs):
        checkers = [module.CorrespondenceCheckerBasedOnEdgeLength(similarity)]
        settings = {"ransac_n": size, "checkers": checkers, "criteria": module.RANSACConvergenceCriteria(500)}
        result = module.registration_ransac_based_on_correspondence(*clouds, pairs, distance, **settings)
        assert result.fitness == 0 and (result.transformation == np.eye(4)).all()


@pytest.mark.parametrize("settings", [{}, {"decrease_mu": True}, {"use_absolute_scale": True, "iteration_number": 200}])
def test_fgr_without_random_triples_gives_the_same_pose(clouds, pairs, settings):
    options = ((m, m.FastGlobalRegistrationOption(tuple_test=False, **settings)) for m in (ours, theirs))
    a, b = (module.registration_fgr_based_on_correspondence(*clouds, pairs, option) for module, option in options)
    assert_allclose(a.transformation, b.transformation, atol=1e-8)


def test_fgr_from_features(clouds, features):
    o3d.utility.random.seed(0)
    a, b = (module.registration_fgr_based_on_feature_matching(*clouds, *features) for module in (ours, theirs))
    assert PAIR.error(a.transformation)[1] < PAIR.error(b.transformation)[1] + 0.5
    few = o3d.utility.Vector2iVector([(0, 0), (1, 1)])
    assert_allclose(*(m.registration_fgr_based_on_correspondence(*clouds, few).transformation for m in (ours, theirs)))


def loop(module):
    """Odometry round a ring, with closures of which two are false."""
    measured, truth = ring(15, noise=0.004)
    measured.motions[[17, 25]] = scenes.pose((0, 0, 40), (1, 0, 0)) @ measured.motions[[17, 25]]
    graph, pose = module.PoseGraph(), truth[0]
    for motion in measured.motions[:15]:
        graph.nodes.append(module.PoseGraphNode(pose))
        pose = pose @ motion
    for number, (ends, *measurement) in enumerate(zip(measured.ends, measured.motions, measured.information)):
        graph.edges.append(module.PoseGraphEdge(*ends, *measurement, uncertain=number >= 14))
    return graph


def optimized(module, graph, method="LevenbergMarquardt"):
    criteria = module.GlobalOptimizationConvergenceCriteria()
    criteria.min_relative_residual_increment = criteria.min_relative_increment = 1e-12
    option = module.GlobalOptimizationOption(max_correspondence_distance=0.075, reference_node=2)
    module.global_optimization(graph, getattr(module, f"GlobalOptimization{method}")(), criteria, option)
    return graph


def assert_same_graph(a, b):
    assert_allclose(*([node.pose for node in graph.nodes] for graph in (a, b)), atol=2e-4)
    assert_allclose(*([(e.source_node_id, e.target_node_id, e.confidence) for e in g.edges] for g in (a, b)), atol=1e-3)


@pytest.mark.parametrize("method", ["LevenbergMarquardt", "GaussNewton"])
def test_global_optimization(method):
    a, b = optimized(ours, loop(ours), method), optimized(theirs, loop(theirs))
    assert len(a.edges) == 28 and type(a) is type(b)
    assert_same_graph(a, b)


def test_a_graph_in_pieces_is_left_alone():
    graph = loop(ours)
    graph.nodes.append(ours.PoseGraphNode())
    with pytest.warns(UserWarning, match="connect"):
        assert_same_graph(optimized(ours, copy.deepcopy(graph)), graph)


def test_all_of_it_runs_without_open3d(clouds, features, monkeypatch):
    expected = optimized(theirs, loop(theirs))
    cloud = vl.PointCloud(np.asarray(clouds[0].points), normals=np.asarray(clouds[0].normals))
    for name in [name for name in sys.modules if name.partition(".")[0] == "open3d"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert_same_graph(optimized(ours, loop(ours)), expected)
    feature = ours.compute_fpfh_feature(cloud, SimpleNamespace(radius=1.2, max_nn=100))
    assert (feature.dimension(), feature.num()) == (33, len(cloud)) and not isinstance(feature, theirs.Feature)
    assert_allclose(feature.data, features[0].data, atol=1e-7)
    assert ours.registration_ransac_based_on_feature_matching(cloud, cloud, feature, feature, True, 0.01).fitness == 1
