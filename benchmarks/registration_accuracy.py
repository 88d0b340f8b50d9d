"""Print how near `register` lands with its defaults, beside the peers: `python -m benchmarks.registration_accuracy`.

Each peer runs with several settings chosen for the kind of scene, and its best result is shown.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import voxloom as vl
from benchmarks.scenes import DATA
from tests.registration import scenes
from tests.registration.scenes import Pair

Method = Callable[[Pair], np.ndarray]


def _open3d(
    pair: Pair, estimator: str, kernel: tuple[str, float], sizes: list[float], gates: list[float]
) -> np.ndarray:
    import open3d as o3d

    o3d.utility.set_verbosity_level(o3d.utility.VerbosityLevel.Error)
    module, clouds = o3d.t.pipelines.registration, []
    for cloud in pair[:2]:
        tensor = o3d.t.geometry.PointCloud(o3d.core.Tensor(cloud.points.astype(np.float32)))
        if cloud.colors is not None:
            tensor.point.colors = o3d.core.Tensor(cloud.colors.astype(np.float32))
        tensor = tensor.voxel_down_sample(sizes[-1])
        tensor.estimate_normals(20)
        tensor.orient_normals_towards_camera_location()
        clouds.append(tensor)
    loss = module.robust_kernel.RobustKernel(getattr(module.robust_kernel, kernel[0]), kernel[1])
    estimation = getattr(module, f"TransformationEstimation{estimator}")(loss)
    criteria, vector = [module.ICPConvergenceCriteria()] * len(sizes), o3d.utility.DoubleVector
    levels = vector([*sizes[:-1], -1]), criteria, vector(gates)
    return module.multi_scale_icp(*clouds, *levels, o3d.core.Tensor(pair.init), estimation).transformation.numpy()


def _small_gicp(pair: Pair, size: float, gate: float) -> np.ndarray:
    import small_gicp

    source, target = (cloud.points.astype(np.float64) for cloud in pair[:2])
    settings = {"downsampling_resolution": size, "max_correspondence_distance": gate, "max_iterations": 30}
    return small_gicp.align(target, source, pair.init, translation_epsilon=size / 250, **settings).T_target_source


def peers(size: float, colored: bool) -> dict[str, Method]:
    """The peers' settings for a scene that suits this voxel size."""
    single, plain = partial(_open3d, sizes=[size], gates=[4 * size]), ("L2Loss", 1)
    methods = {
        "Open3D point-to-plane": partial(single, estimator="PointToPlane", kernel=plain),
        "Open3D Tukey": partial(single, estimator="PointToPlane", kernel=("TukeyLoss", 1.2 * size)),
        "Open3D symmetric": partial(single, estimator="Symmetric", kernel=plain),
        "Open3D pyramid": partial(
            _open3d,
            estimator="PointToPlane",
            kernel=plain,
            sizes=[4 * size, 2 * size, size],
            gates=[12 * size, 6 * size, 2 * size],
        ),
        "small_gicp": partial(_small_gicp, size=size, gate=4 * size),
    }
    return methods | ({"Open3D coloured": partial(single, estimator="ForColoredICP", kernel=plain)} if colored else {})


def cases() -> Iterator[tuple[str, list[Pair], float, str]]:
    """Each scene's name, pairs, voxel size for the peers, and method."""
    if DATA:
        sweeps = scenes.lidar(DATA)
        yield "Two sweeps", [sweeps], 0.25, "gicp"
        for scene in (scenes.split, scenes.ghost, scenes.partial):
            yield scene.__name__.title(), [scene(DATA)], 0.25, "gicp"
        for degrees, distance in ((20, 2), (30, 3)):
            yield f"Start {degrees}°, {distance} m off", scenes.bad_starts(sweeps, degrees, distance), 0.25, "gicp"
        yield "7-Scenes kitchen", scenes.kitchen(DATA), 0.02, "gicp"
        yield "Redwood living room", scenes.living_room(DATA), 0.02, "gicp"
    yield "15 cm object", [scenes.figurine()], 0.002, "gicp"
    yield "100 m street", [scenes.street()], 0.5, "gicp"
    yield "Textured wall, `colored`", [scenes.wall()], 0.02, "colored"
    yield "Bare wall", [scenes.wall()], 0.02, "gicp"
    yield "Corridor", [scenes.corridor()], 0.25, "gicp"


def summary(name: str, pairs: list[Pair], poses: list[np.ndarray]) -> tuple[float, str]:
    """A figure to rank by, lowest first, and the text for the table."""
    errors = np.array([pair.error(pose) for pair, pose in zip(pairs, poses)]) * (1e3, 1)
    if name.startswith("Start"):
        landed = (errors < (100, 1)).all(1).sum()
        return -landed, f"{landed} of {len(pairs)}"
    shift, turn = errors.mean(0)
    return shift, f"{shift:.{1 if shift >= 1 else 2}f} mm, {turn:.3f}°"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out Open3D and small_gicp")
    args = parser.parse_args()
    if not DATA:
        print("VOXLOOM_DATA is not set, so only the generated scenes are shown.\n")
    print("| Scene | Best peer | voxloom | Status | Change at UTM coordinates |\n|---|---|---|---|---|")
    for name, pairs, size, method in cases():
        results = [vl.register(*pair[:2], init=pair.init, method=method) for pair in pairs]
        drift = 0.0
        for pair, result in zip(pairs, results):
            far = pair.shifted(scenes.UTM)
            there = scenes.moved(vl.register(*far[:2], init=far.init, method=method).T_target_source, far.source.points)
            here = scenes.moved(result.T_target_source, pair.source.points)
            drift = max(drift, np.linalg.norm(there - scenes.UTM - here, axis=1).max())
        best = "not run"
        if not args.no_peers:
            tried = peers(size, method == "colored").items()
            (_, figure), peer = min((summary(name, pairs, [run(pair) for pair in pairs]), peer) for peer, run in tried)
            best = f"{figure} ({peer})"
        ours = summary(name, pairs, [result.T_target_source for result in results])[1]
        if free := len(results[0].weak_directions):
            ours = f"{free} free direction{'s' * (free > 1)}"
        status = ", ".join(sorted({result.status for result in results}))
        print(f"| {name} | {best} | {ours} | {status} | {drift * 1e3:.3f} mm |", flush=True)


if __name__ == "__main__":
    main()
