"""Print how often the pose is found from any start, beside the peers: `python -m benchmarks.registration_search`.

voxloom has its defaults. Each peer gets a voxel size that suits the pair, and ends with ICP.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

import voxloom as vl
from benchmarks.scenes import DATA
from tests.registration import scenes
from tests.registration.scenes import Pair

Method = Callable[[np.ndarray, np.ndarray, float], tuple[np.ndarray, bool]]
Case = tuple[str, list[Pair], float]


def voxloom(source: np.ndarray, target: np.ndarray, voxel: float) -> tuple[np.ndarray, bool]:
    result = vl.register(source, target)
    return result.T_target_source, result.status == "converged"


def kiss_matcher(source: np.ndarray, target: np.ndarray, voxel: float) -> tuple[np.ndarray, bool]:
    """Its quickest pipeline: thin to half the voxel size, match, and refine with small_gicp."""
    import kiss_matcher as kiss
    import small_gicp

    threads = vl.get_num_threads()
    clouds = [small_gicp.voxelgrid_sampling(points, voxel / 2, threads).points()[:, :3] for points in (source, target)]
    found = kiss.KISSMatcher(kiss.KISSMatcherConfig(voxel)).estimate(*(points.astype(np.float32) for points in clouds))
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = found.rotation, found.translation
    options = {"downsampling_resolution": voxel / 2, "max_correspondence_distance": 2 * voxel, "num_threads": threads}
    return small_gicp.align(clouds[1], clouds[0], pose, **options).T_target_source, found.valid


def open3d_ransac(source: np.ndarray, target: np.ndarray, voxel: float) -> tuple[np.ndarray, bool]:
    """The settings of Open3D's tutorial. It gives no verdict, so it claims nothing wrongly."""
    import open3d as o3d

    o3d.utility.set_verbosity_level(o3d.utility.VerbosityLevel.Error)
    o3d.utility.random.seed(0)
    module, around = o3d.pipelines.registration, o3d.geometry.KDTreeSearchParamHybrid
    clouds = [o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points.astype(float))) for points in (source, target)]
    clouds = [cloud.voxel_down_sample(voxel) for cloud in clouds]
    for cloud in clouds:
        cloud.estimate_normals(around(2 * voxel, 30))
    features = [module.compute_fpfh_feature(cloud, around(5 * voxel, 100)) for cloud in clouds]
    checks = (
        module.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        module.CorrespondenceCheckerBasedOnDistance(1.5 * voxel),
    )
    settings = (
        module.TransformationEstimationPointToPoint(),
        3,
        checks,
        module.RANSACConvergenceCriteria(100_000, 0.999),
    )
    pose = module.registration_ransac_based_on_feature_matching(*clouds, *features, True, 1.5 * voxel, *settings)
    plane = module.TransformationEstimationPointToPlane()
    return module.registration_icp(*clouds, 1.5 * voxel, pose.transformation, plane).transformation, False


def _generated() -> Iterator[Case]:
    yield "Generated: objects", [scenes.figurine(seed=seed) for seed in range(2)], 0.004
    yield "Generated: streets", [scenes.street(900, truth=scenes.pose(shift=(x, 1, 0)), seed=x) for x in (5, 10)], 0.5


def main_pairs() -> Iterator[Case]:
    for overlap, source, target in ((82, 1, 0), (56, 4, 0), (38, 5, 1)):
        yield f"Kitchen, {overlap}% overlap", [scenes.from_set(DATA, "kitchen", source, [target])], 0.05
    yield "Two laser stations", [scenes.stations(DATA)], 0.15
    yield "Two sweeps", [scenes.lidar(DATA)], 0.3
    yield "A scan in a map", [scenes.from_set(DATA, "kitti07", 2, [0, 1, 3, 4])], 0.5
    yield "A crossing, 28 m apart", [scenes.from_set(DATA, "kitti07", 4, [0])], 0.5
    yield "Aerial strips", [scenes.strips(DATA)], 1.0


def other_pairs() -> Iterator[Case]:
    """Those of the two sets that overlap by 45% or more, and are not among the main ones."""
    kitchen = (2, 0), (3, 0), (5, 0), (2, 1), (3, 1), (4, 1), (3, 2), (4, 3), (5, 4)
    yield "Other kitchen pairs", [scenes.from_set(DATA, "kitchen", a, [b]) for a, b in kitchen], 0.05
    street = [(a, b) for b, a in combinations(range(5), 2) if (a, b) != (4, 0)]
    yield "Other street pairs", [scenes.from_set(DATA, "kitti07", a, [b]) for a, b in street], 0.5


def unrelated_pairs() -> Iterator[Case]:
    """Their truth is far away, so any pose is wrong."""
    tiles, nowhere = [tile.points - (770575, 6277550, 0) for tile in scenes.tiles(DATA)], scenes.pose(shift=(1e9, 0, 0))
    places = scenes.lidar(DATA).source, scenes.from_set(DATA, "kitti07", 0, [0]).source, scenes.stations(DATA).source
    adjoining = (0, 1), (2, 3), (4, 5), (0, 2), (1, 3), (2, 4), (3, 5)
    yield (
        "Adjoining tiles",
        [Pair(vl.PointCloud(tiles[a]), vl.PointCloud(tiles[b]), nowhere) for a, b in adjoining],
        1.0,
    )
    yield "Different places", [Pair(a, b, nowhere) for a, b in combinations(places, 2)], 0.3


def cell(method: Method, pairs: list[Pair], voxel: float) -> str:
    right, wrong, times = 0, 0, []
    for pair in pairs:
        start = time.perf_counter()
        pose, claimed = method(pair.source.points, pair.target.points, voxel)
        times.append(time.perf_counter() - start)
        found = pair.is_found(pose)
        right += found and (claimed or method is not voxloom)
        wrong += claimed and not found
    return f"{right}{f' ({wrong} wrong)' * bool(wrong)}, {np.median(times) * 1e3:,.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out Open3D and kiss-matcher")
    parser.add_argument("--starts", type=int, default=10, help="on each main pair; the others get a fifth as many")
    args = parser.parse_args()
    methods: dict[str, Method] = {"voxloom": voxloom}
    if not args.no_peers:
        methods |= {"Open3D RANSAC": open3d_ransac, "kiss-matcher + small_gicp": kiss_matcher}
    if not DATA:
        print("VOXLOOM_DATA is not set, so only the generated scenes are shown.\n")
    print("Poses found (and wrong ones called good), with the median time. voxloom's count only if `converged`.\n")
    print(f"| Pairs | Tries | {' | '.join(methods)} |\n|---|---|{'---|' * len(methods)}")
    few = max(args.starts // 5, 1)
    groups = [(main_pairs, args.starts), (other_pairs, few), (unrelated_pairs, 0)] if DATA else []
    for cases, starts in [*groups, (_generated, few)]:
        for name, pairs, voxel in cases():
            tries = [pair.scrambled(seed) for pair in pairs for seed in range(starts)] or pairs
            cells = (cell(method, tries, voxel) for method in methods.values())
            print(f"| {name} | {len(tries)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
