"""ICP from raw points: downsampling, trees, normals and iterations.

All sides get one voxel size, one gate, no robust weight and the same threads, and must end equally near the truth.
small_gicp fits a normal to 10 neighbours and stops at a step of 1 mm, and so does voxloom beside it. Open3D takes
voxloom's 16 neighbours, for the target only, and keeps its default rule for stopping.

From any start, voxloom has its defaults, and the peer a voxel size that suits the pair.
"""

from collections.abc import Iterator

import numpy as np
import torch

import voxloom as vl
from benchmarks import registration_search as search
from benchmarks import scenes
from benchmarks.harness import Row, compare
from tests.registration import scenes as pairs
from tests.registration.scenes import Pair


def _sweeps() -> Pair:
    return pairs.lidar(scenes.DATA) if scenes.DATA else pairs.street(1100, truth=pairs.pose((0, 0, 1), (0.5, 0.1, 0)))


def _frames() -> Pair:
    if scenes.DATA:
        return pairs.kitchen(scenes.DATA)[1]
    points = scenes.room()
    return pairs.paired(points[::2], points[1::2], pairs.pose((1, 0, 1), (0.02, 0.01, 0)))


def _altered(change) -> Pair:
    source, target, truth, _ = _sweeps()
    return Pair(vl.PointCloud(change(source.points)), vl.PointCloud(change(target.points)), truth)


def _as_accurate(pair: Pair, voxel: float):
    def agree(ours: np.ndarray, theirs: np.ndarray, peer: str) -> None:
        (shift, turn), (their_shift, their_turn) = pair.error(ours), pair.error(theirs)
        print(f"  error: voxloom {shift * 1e3:.1f} mm {turn:.2f}°, {peer} {their_shift * 1e3:.1f} mm {their_turn:.2f}°")
        # Shifting the voxel grid, which each side places in its own way, changes the errors by about this much.
        assert shift < their_shift + voxel / 10 and turn < their_turn + 0.1

    return agree


def _ours(clouds: list, voxel: float, gate: float, **options) -> np.ndarray:
    return vl.register(*clouds, voxel_size=voxel, max_distance=gate, robust=None, **options).T_target_source


def _gicp(name: str, pair: Pair, voxel: float, gate: float) -> Row:
    import small_gicp

    clouds = [cloud.points for cloud in pair[:2]]
    source, target = (points.astype(np.float64) for points in clouds)
    settings = {"downsampling_resolution": voxel, "max_correspondence_distance": gate, "max_iterations": 30}
    return compare(
        f"GICP, {name}, voxel {voxel} m",
        lambda: _ours(clouds, voxel, gate, tolerance=1e-3, neighbors=10),
        {
            "small_gicp": lambda: (
                small_gicp.align(target, source, num_threads=vl.get_num_threads(), **settings).T_target_source
            )
        },
        _as_accurate(pair, voxel),
        target=1.5,
    )


def _point_to_plane(name: str, pair: Pair, voxel: float, gate: float) -> Row:
    import open3d as o3d

    clouds = [cloud.points for cloud in pair[:2]]
    tensors = [o3d.t.geometry.PointCloud(o3d.core.Tensor(points)) for points in clouds]
    legacies = [cloud.to_legacy() for cloud in tensors]

    def tensor() -> np.ndarray:
        module, (source, target) = o3d.t.pipelines.registration, (cloud.voxel_down_sample(voxel) for cloud in tensors)
        target.estimate_normals(16)
        estimation = module.TransformationEstimationPointToPlane()
        return module.icp(source, target, gate, estimation_method=estimation).transformation.numpy()

    def legacy() -> np.ndarray:
        module, (source, target) = o3d.pipelines.registration, (cloud.voxel_down_sample(voxel) for cloud in legacies)
        target.estimate_normals(o3d.geometry.KDTreeSearchParamKNN(16))
        estimation = module.TransformationEstimationPointToPlane()
        return module.registration_icp(source, target, gate, np.eye(4), estimation).transformation

    return compare(
        f"Point-to-plane, {name}, voxel {voxel} m",
        lambda: _ours(clouds, voxel, gate, method="point_to_plane"),
        {"Open3D tensor": tensor, "Open3D legacy": legacy},
        _as_accurate(pair, voxel),
        target=8,
    )


def cpu_gicp() -> Iterator[Row]:
    for voxel in (0.25, 0.1):
        yield _gicp("two sweeps", _sweeps(), voxel, 1)


def cpu_point_to_plane() -> Iterator[Row]:
    for voxel in (0.25, 0.1):
        yield _point_to_plane("two sweeps", _sweeps(), voxel, 1)


def cpu_indoors() -> Iterator[Row]:
    for row in (_gicp, _point_to_plane):
        yield row("two depth frames", _frames(), 0.02, 0.08)


def cpu_shuffled() -> Iterator[Row]:
    for row in (_gicp, _point_to_plane):
        yield row("shuffled sweeps", _altered(scenes.shuffled), 0.25, 1)


def cpu_ten_times() -> Iterator[Row]:
    for row in (_gicp, _point_to_plane):
        yield row("sweeps of ten times the points", _altered(lambda points: scenes.enlarged(points, 10)), 0.25, 1)


def cpu_defaults() -> Iterator[Row]:
    source, target, *_ = _sweeps()
    yield compare("register with its defaults, two sweeps", lambda: vl.register(source, target), {}, None)


def _any_start(name: str, pair: Pair, voxel: float) -> Row:
    pair = pair.scrambled(0)
    clouds = [cloud.points for cloud in pair[:2]]

    def agree(ours: np.ndarray, theirs: np.ndarray, peer: str) -> None:
        assert pair.is_found(ours)
        if not pair.is_found(theirs):
            print(f"  {peer} did not find the pose")

    return compare(
        f"Any start, {name}",
        lambda: vl.register(*clouds).T_target_source,
        {"kiss-matcher + small_gicp": lambda: search.kiss_matcher(*clouds, voxel)[0]},
        agree,
        target=1.5,
    )


def cpu_any_start() -> Iterator[Row]:
    yield _any_start("two sweeps", _sweeps(), 0.3)
    if scenes.DATA:
        yield _any_start("two fragments of a kitchen", pairs.from_set(scenes.DATA, "kitchen", 4, [0]), 0.05)
        yield _any_start("two laser stations", pairs.stations(scenes.DATA), 0.15)


def _on_gpu(name: str, pair: Pair, voxel: float, gate: float, limit: float | None = None) -> Row:
    clouds = [cloud.points for cloud in pair[:2]]
    tensors = [torch.tensor(points, device="cuda") for points in clouds]
    row = compare(
        f"GICP, {name}, voxel {voxel} m",
        lambda: _ours(tensors, voxel, gate, tolerance=1e-3),
        {},
        None,
        device="cuda",
        limit=limit,
    )
    np.testing.assert_allclose(*(_ours(each, voxel, gate, tolerance=1e-3) for each in (tensors, clouds)), atol=1e-4)
    return row


def cuda_gicp() -> Iterator[Row]:
    yield _on_gpu("two sweeps", _sweeps(), 0.1, 1, limit=5)


def cuda_indoors() -> Iterator[Row]:
    yield _on_gpu("two depth frames", _frames(), 0.02, 0.08)


def cuda_shuffled() -> Iterator[Row]:
    yield _on_gpu("shuffled sweeps", _altered(scenes.shuffled), 0.1, 1, limit=5)


def cuda_ten_times() -> Iterator[Row]:
    yield _on_gpu("sweeps of ten times the points", _altered(lambda points: scenes.enlarged(points, 10)), 0.1, 1)


def cuda_defaults() -> Iterator[Row]:
    tensors = [torch.tensor(cloud.points, device="cuda") for cloud in _sweeps()[:2]]
    yield compare("register with its defaults, two sweeps", lambda: vl.register(*tensors), {}, None, device="cuda")


def cuda_any_start() -> Iterator[Row]:
    pair = _sweeps().scrambled(1)
    tensors = [torch.tensor(cloud.points, device="cuda") for cloud in pair[:2]]
    assert pair.is_found(vl.register(*tensors).T_target_source)
    yield compare("Any start, two sweeps", lambda: vl.register(*tensors), {}, None, device="cuda", limit=60)
