"""Neighbour search and farthest points. Every search includes building its index."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import voxloom as vl
from benchmarks import scenes
from benchmarks.harness import Row, compare

Rows = Iterator[Row]

# A thread for each query scans all the points: the method of mmcv's three_nn.
ALL_PAIRS = r"""
extern "C" __global__ void three_nearest(const float* queries, const float4* points, float* distances, int* rows,
                                         int query_count, int point_count) {
  int q = blockIdx.x * blockDim.x + threadIdx.x;
  if (q >= query_count) return;
  float x = queries[3 * q], y = queries[3 * q + 1], z = queries[3 * q + 2], best[3] = {3e38f, 3e38f, 3e38f};
  int found[3] = {-1, -1, -1};
  for (int row = 0; row < point_count; ++row) {
    float4 p = points[row];
    float d = (p.x - x) * (p.x - x) + (p.y - y) * (p.y - y) + (p.z - z) * (p.z - z);
    if (d >= best[2]) continue;
    for (int j = 2; j >= 0; --j) {
      if (j > 0 && d < best[j - 1]) { best[j] = best[j - 1]; found[j] = found[j - 1]; }
      else if (d < best[j]) { best[j] = d; found[j] = row; }
    }
  }
  for (int j = 0; j < 3; ++j) { distances[3 * q + j] = sqrtf(best[j]); rows[3 * q + j] = found[j]; }
}
"""


def _quarter(points: np.ndarray) -> np.ndarray:
    return scenes.shuffled(points)[: len(points) // 4]


def _same_distances(ours: Any, theirs: Any, peer: str) -> None:
    torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(theirs), rtol=1e-5, atol=1e-6, msg=peer)


def _search(points: Any, queries: Any, k: int) -> Callable[[], Any]:
    return lambda: vl.PointIndex(points).knn(queries, k).distances


def _knn_row(scene: str, points: np.ndarray, queries: np.ndarray, k: int, target: float) -> Row:
    import flannrust
    import napf
    from pykdtree.kdtree import KDTree

    name, threads = f"Build and {k}-NN, {scene}: {len(queries):,} queries, {len(points):,} points", vl.get_num_threads()
    peers = {
        "pykdtree": lambda: KDTree(points).query(queries, k)[0],
        "flannrust": lambda: flannrust.KDTree(points, threads=threads).query(queries, k, workers=threads)[0],
        "napf": lambda: napf.KDT(points, nthread=threads).knn_search(queries, k)[0],
    }

    def agree(ours: np.ndarray, theirs: np.ndarray, peer: str) -> None:
        _same_distances(ours, theirs if peer == "pykdtree" else np.sqrt(theirs), peer)

    return compare(name, _search(points, queries, k), peers, agree, target=target)


def _knn_rows(scene: str, cloud: np.ndarray) -> Rows:
    yield _knn_row(scene, _quarter(cloud), cloud, 3, 2)
    yield _knn_row(scene, cloud, cloud, 16, 1.5)


def _radius_row(scene: str, cloud: np.ndarray, radius: float) -> Row:
    import open3d.ml.torch as ml

    def agree(ours: Any, theirs: Any, peer: str) -> None:
        # Rounding may move a point that lies on the sphere to either side of it.
        assert abs(np.diff(ours.splits) - np.diff(theirs.neighbors_row_splits)).sum() <= 1e-5 * len(ours.indices), peer
        assert np.isclose(ours.indices.sum(), int(theirs.neighbors_index.sum()), rtol=1e-5), peer

    search, tensor = ml.layers.FixedRadiusSearch(return_distances=True), torch.from_numpy(cloud)
    name = f"Neighbours within {radius} m, {scene}: {len(cloud):,} points"
    peers = {"Open3D": lambda: search(tensor, tensor, radius, hash_table_size_factor=4)}  # 3 times its default speed
    return compare(name, lambda: vl.PointIndex(cloud).radius(cloud, radius), peers, agree, target=2)


def _farthest_row(scene: str, cloud: np.ndarray) -> Row:
    import fpsample

    def peer() -> np.ndarray:
        return fpsample.bucket_fps_kdline_sampling(cloud, 4096, h=7, start_idx=0)

    def agree(ours: np.ndarray, theirs: np.ndarray, name: str) -> None:
        assert np.isin(ours, theirs).mean() > 0.99, name  # a tie may fall either way

    start = int(peer()[0])  # fpsample counts start_idx in its own order
    name = f"4,096 farthest points, {scene}: {len(cloud):,} points"
    return compare(name, lambda: vl.farthest_points(cloud, 4096, start=start), {"fpsample": peer}, agree, target=1.5)


def cpu_normals() -> Rows:
    import open3d as o3d

    cloud = vl.voxel_pool(scenes.street(), None, 0.1).points
    theirs = o3d.t.geometry.PointCloud(o3d.core.Tensor(cloud))

    def peer() -> np.ndarray:
        fresh = theirs.clone()
        fresh.estimate_normals(20)
        return fresh.point.normals.numpy()

    def agree(ours: np.ndarray, normals: np.ndarray, name: str) -> None:
        assert (abs((ours * normals).sum(1)) > 0.999).mean() > 0.99, name  # neighbours on a line fit many planes

    name = f"Normals from 20 neighbours, street: {len(cloud):,} voxels"
    yield compare(name, lambda: vl.estimate_normals(cloud), {"Open3D": peer}, agree)


def _all_rows(scene: str, cloud: np.ndarray, radius: float) -> Rows:
    yield from _knn_rows(scene, cloud)
    yield _radius_row(scene, cloud, radius)
    yield _farthest_row(scene, cloud)


def cpu_street() -> Rows:
    yield from _all_rows("street", scenes.street(), 0.2)


def cpu_room() -> Rows:
    yield from _all_rows("room", scenes.room(), 0.015)


def cpu_shuffled() -> Rows:
    yield from _all_rows("shuffled street", scenes.shuffled(scenes.street()), 0.2)


def cpu_tenfold_knn() -> Rows:
    yield from _knn_rows("ten streets", scenes.enlarged(scenes.street(), 10))


def cpu_tenfold_others() -> Rows:
    cloud = scenes.enlarged(scenes.street(), 10)
    yield _radius_row("ten streets", cloud, 0.05)
    yield _farthest_row("ten streets", cloud)


def cpu_small_call() -> Rows:
    cloud = scenes.shuffled(scenes.street())[:100]
    for name, points in ("NumPy", cloud), ("PyTorch", torch.from_numpy(cloud)):
        yield compare(f"Build and 3-NN of 100 points, {name}", _search(points, points, 3), {}, None, limit=0.1)


def _degenerate_rows(device: str) -> Rows:
    """Each may take ten times as long as a random cloud."""
    random = torch.rand(200_000, 3, generator=torch.manual_seed(0)).to(device)
    base = compare("Build and 8-NN of 200,000 random points", _search(random, random, 8), {}, None, device=device)
    yield base
    shapes = {
        "copies of one point": 0 * random,
        "points on a line": random[:, [0, 0, 0]],
        "points on a plane": random[:, [0, 1, 1]],
    }
    for shape, cloud in shapes.items():
        name = f"Build and 8-NN of 200,000 {shape}"
        yield compare(name, _search(cloud, cloud, 8), {}, None, device=device, limit=10 * base.ours.median)


def cpu_degenerate() -> Rows:
    yield from _degenerate_rows("cpu")


def _scaling_rows(device: str) -> Rows:
    """Ten times the points may take 15 times as long, in 4 times the memory of the inputs and outputs."""
    limit = None
    for copies in (8, 80):
        cloud = torch.from_numpy(scenes.enlarged(scenes.street(), copies)).to(device)
        points = cloud[::4].contiguous()
        name = f"Build and 3-NN: {len(cloud):,} queries, {len(points):,} points"
        row = compare(name, _search(points, cloud, 3), {}, None, device=device, limit=limit)
        inputs, outputs = cloud.nbytes + points.nbytes, len(cloud) * 3 * (4 + 8)
        assert inputs + row.ours.peak * 2**20 < 4 * (inputs + outputs)
        limit = 15 * row.ours.median
        yield row


def cpu_scaling() -> Rows:
    yield from _scaling_rows("cpu")


def _three_row(scene: str, cloud: np.ndarray) -> Row:
    import cupy
    from cupyx.scipy.spatial import KDTree

    def agree(ours: torch.Tensor, theirs: Any, peer: str) -> None:
        _same_distances(ours, torch.as_tensor(theirs).float(), peer)

    queries, points = torch.from_numpy(cloud).cuda(), torch.from_numpy(_quarter(cloud)).cuda()
    name = f"Build and 3-NN, {scene}: {len(queries):,} queries, {len(points):,} points"
    kernel, padded = cupy.RawKernel(ALL_PAIRS, "three_nearest"), torch.nn.functional.pad(points, (0, 1))

    def all_pairs() -> torch.Tensor:
        distances, rows = torch.empty_like(queries), torch.empty_like(queries, dtype=torch.int32)
        pointers = (array.data_ptr() for array in (queries, padded, distances, rows))
        kernel((-(-len(queries) // 128),), (128,), (*pointers, *np.int32([len(queries), len(points)])))
        return distances

    peers = {"CuPy": lambda: KDTree(cupy.asarray(points)).query(cupy.asarray(queries), 3)[0], "all pairs": all_pairs}
    return compare(name, _search(points, queries, 3), peers, agree, device="cuda", target=3)


def _thirty_row(scene: str, cloud: np.ndarray) -> Row:
    points = torch.from_numpy(cloud).cuda()
    search = _search(points, points, 30)
    exact = (points[::20_000, None] - points).norm(dim=2).topk(30, largest=False).values
    _same_distances(search()[::20_000], exact, "brute force")
    return compare(f"Build and 30-NN, {scene}: {len(points):,} points", search, {}, None, device="cuda", limit=10)


def cuda_street() -> Rows:
    yield _three_row("street", scenes.street())


def cuda_room() -> Rows:
    yield _three_row("room", scenes.room())


def cuda_million() -> Rows:
    cloud = scenes.enlarged(scenes.street(), 8)
    yield _three_row("eight streets", cloud)
    yield _thirty_row("eight streets", cloud)


def cuda_shuffled() -> Rows:
    yield _three_row("shuffled street", scenes.shuffled(scenes.street()))
    yield _thirty_row("eight shuffled streets", scenes.shuffled(scenes.enlarged(scenes.street(), 8)))


def cuda_degenerate() -> Rows:
    yield from _degenerate_rows("cuda")


def cuda_scaling() -> Rows:
    yield from _scaling_rows("cuda")
