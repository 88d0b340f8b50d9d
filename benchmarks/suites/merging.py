"""Many scans, each in a random frame, and the global registration of the Open3D drop-in.

Open3D runs its tutorials' recipe on every pair, at a voxel size chosen for the scene: FPFH, RANSAC, point-to-plane
ICP, and then its pose graph. Each side's count of rightly placed scans is printed, and voxloom's must be all.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import torch

import voxloom as vl
import voxloom.compat.open3d.pipelines.registration as drop_in
from benchmarks import scenes
from benchmarks.harness import Row, compare
from tests.registration import sites
from tests.registration.sites import Site
from tests.registration.test_graph import ring
from voxloom.registration.graph import Forest


def real_sites() -> Iterator[tuple[str, Site, float]]:
    """Each set of scans with a name, and a voxel size for Open3D."""
    if scenes.DATA is None:
        yield "6 generated patches", sites.dunes(3, 2), 0.2
    else:
        yield "6 fragments of a kitchen", sites.recorded(scenes.DATA / "pairs/kitchen"), 0.05
        yield "5 submaps of a street", sites.recorded(scenes.DATA / "pairs/kitti07"), 0.5


def right(site: Site, poses: np.ndarray, slack: float = 1) -> np.ndarray:
    """Within 4° and 2.5% of a scan's extent: loose, since the kitchen's reference poses are up to 2° off."""
    shifts, degrees = site.errors(poses)
    extent = np.linalg.norm(np.subtract(*np.percentile(sites.moved(site.poses[0], site.scans[0]), [99, 1], axis=0)))
    return (shifts < 0.025 * extent * slack) & (degrees < 4 * slack)


def _thinned(points: np.ndarray, voxel: float):
    import open3d as o3d

    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points)).voxel_down_sample(voxel)
    cloud.estimate_normals(o3d.geometry.KDTreeSearchParamHybrid(2 * voxel, 30))
    return cloud


def _fpfh(module, cloud, voxel: float):
    import open3d as o3d

    return module.compute_fpfh_feature(cloud, o3d.geometry.KDTreeSearchParamHybrid(5 * voxel, 100))


def _ransac(module, clouds, features, voxel: float):
    checkers = [
        module.CorrespondenceCheckerBasedOnEdgeLength(),
        module.CorrespondenceCheckerBasedOnDistance(1.5 * voxel),
    ]
    return module.registration_ransac_based_on_feature_matching(
        *clouds, *features, True, 1.5 * voxel, checkers=checkers
    )


def _optimized(module, poses: np.ndarray, edges: list[tuple], distance: float) -> np.ndarray:
    graph = module.PoseGraph()
    graph.nodes.extend([module.PoseGraphNode(pose) for pose in poses])
    graph.edges.extend([module.PoseGraphEdge(*edge, uncertain=True) for edge in edges])
    settings = module.GlobalOptimizationConvergenceCriteria(), module.GlobalOptimizationOption(distance, 0.25, 1, 0)
    module.global_optimization(graph, module.GlobalOptimizationLevenbergMarquardt(), *settings)
    return np.array([node.pose for node in graph.nodes])


def open3d_multiway(scans: list[np.ndarray], voxel: float) -> np.ndarray:
    """The pose graph starts from the spanning tree of the pairs that fit best."""
    import open3d as o3d

    module, clouds = o3d.pipelines.registration, [_thinned(scan, voxel) for scan in scans]
    features, edges = [_fpfh(module, cloud, voxel) for cloud in clouds], []
    for a, b in combinations(range(len(scans)), 2):
        pair = clouds[a], clouds[b]
        start = _ransac(module, pair, (features[a], features[b]), voxel).transformation
        fit = module.registration_icp(*pair, voxel, start, module.TransformationEstimationPointToPlane())
        information = module.get_information_matrix_from_point_clouds(*pair, voxel, fit.transformation)
        edges.append((-fit.fitness, a, b, fit.transformation, information))
    forest = Forest(np.tile(np.eye(4), (len(scans), 1, 1)))
    for _, a, b, motion, _ in sorted(edges):
        forest.join(a, b, motion)
    return _optimized(module, forest.poses, [edge[1:] for edge in edges], voxel)


def _many(name: str, site: Site, voxel: float) -> Row:
    def agree(ours: np.ndarray, theirs: np.ndarray, peer: str) -> None:
        print(f"  right: voxloom {right(site, ours).sum()}, {peer} {right(site, theirs).sum()} of {len(ours)}")
        assert right(site, ours).all()

    peers = {"Open3D": lambda: open3d_multiway(site.scans, voxel)}
    return compare(f"register_many, {name}", lambda: vl.register_many(site.scans).poses, peers, agree, target=1.5)


def cpu_many() -> Iterator[Row]:
    name, site, voxel = next(real_sites())  # on the street, Open3D needs too long to be timed in rounds
    yield _many(name, site.scrambled(), voxel)


def cpu_drop_in() -> Iterator[Row]:
    import open3d as o3d

    def beside(name: str, job, agree) -> Row:
        peers = {"Open3D": lambda: job(o3d.pipelines.registration)}
        return compare(f"Open3D drop-in, {name}", lambda: job(drop_in), peers, agree, target=1)

    def as_right(*results) -> None:
        assert all(right(pair, np.array([np.eye(4), result.transformation]), 3).all() for result in results[:2])

    _, site, voxel = next(real_sites())
    pair = Site(site.scans[:2], site.poses[:2]).scrambled()
    clouds = [_thinned(scan, voxel) for scan in pair.scans[::-1]]
    features = [_fpfh(drop_in, cloud, voxel) for cloud in clouds]
    yield beside(
        f"FPFH of {len(clouds[0].points):,} points",
        lambda module: _fpfh(module, clouds[0], voxel).data,
        lambda ours, theirs, _: np.testing.assert_array_less(np.quantile(abs(ours - theirs), 0.99), 1e-6),
    )
    yield beside("RANSAC on features", lambda module: _ransac(module, clouds, features, voxel), as_right)
    yield beside(
        "FGR on features", lambda m: m.registration_fgr_based_on_feature_matching(*clouds, *features), as_right
    )
    graph, truth = ring(200, 3)
    edges = [(*ends, *measured) for ends, *measured in zip(graph.ends, graph.motions, graph.information)]
    yield beside(
        "pose graph of 200 nodes and 600 edges",
        lambda module: _optimized(module, truth, edges, 0.1),
        lambda ours, theirs, _: np.testing.assert_allclose(ours, theirs, atol=0.05),
    )


def cuda_many() -> Iterator[Row]:
    for name, site, _ in real_sites():
        site = site.scrambled()
        scans = [torch.tensor(scan, dtype=torch.float32, device="cuda") for scan in site.scans]
        assert right(site, vl.register_many(scans).poses).all()
        yield compare(f"register_many, {name}", lambda scans=scans: vl.register_many(scans), {}, None, device="cuda")
