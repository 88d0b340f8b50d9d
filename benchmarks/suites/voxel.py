"""Voxel pooling, downsampling and capped voxelisation."""

from collections.abc import Iterator

import numpy as np
import torch

import voxloom as vl
from benchmarks import scenes
from benchmarks.harness import Row, compare

CHANNELS = 32
ROOM_VOXEL = 1 / 64  # depths are whole millimetres, so many lie on the borders of a decimal size, where peers disagree
PILLARS = {"size": (0.16, 0.16, 4.0), "box": (0, -39.68, -3, 69.12, 39.68, 1), "points": 32, "voxels": 40_000}


def _same_cloud(ours: np.ndarray, theirs: np.ndarray) -> None:
    """Peers round differently at cell borders, which moves a few points, and list voxels in their own order."""
    from scipy.spatial import KDTree

    assert abs(len(ours) - len(theirs)) <= 0.01 * len(ours), (len(ours), len(theirs))
    assert np.mean(KDTree(ours).query(theirs[::7])[0] < 1e-3) > 0.97


def _cpu_mean_row(scene: str, cloud: np.ndarray, size: float) -> Row:
    import open3d.ml.torch as ml3d

    points, features = torch.from_numpy(cloud), torch.randn(len(cloud), CHANNELS, requires_grad=True)
    ones = torch.ones(len(cloud), CHANNELS)

    def step(positions: torch.Tensor, pooled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return positions, torch.autograd.grad(pooled, features, ones[: len(pooled)])[0]

    def ours() -> tuple[torch.Tensor, torch.Tensor]:
        pooled = vl.voxel_pool(points, features, size)
        return step(pooled.points, pooled.features)

    def agree(ours: tuple[torch.Tensor, ...], theirs: tuple[torch.Tensor, ...], _: str) -> None:
        _same_cloud(ours[0].numpy(), theirs[0].detach().numpy())
        assert torch.isclose(ours[1], theirs[1]).float().mean() > 0.9

    peers = {"Open3D": lambda: step(*ml3d.ops.voxel_pooling(points, features, size, "average", "average"))}
    return compare(f"Voxel mean with gradient, {CHANNELS} channels, {scene}", ours, peers, agree, target=6)


def _downsampling_row(scene: str, cloud: np.ndarray, size: float) -> Row:
    import small_gicp

    prepared, threads = small_gicp.PointCloud(cloud), vl.get_num_threads()
    return compare(
        f"Downsampling, {scene}",
        lambda: vl.voxel_pool(cloud, None, size),
        {"small_gicp": lambda: small_gicp.voxelgrid_sampling(prepared, size, num_threads=threads)},
        lambda ours, theirs, _: _same_cloud(ours.points, theirs.points()[:, :3]),
        target=2,
    )


def _cpu_rows(scene: str, cloud: np.ndarray, size: float) -> Iterator[Row]:
    yield _cpu_mean_row(scene, cloud, size)
    yield _downsampling_row(scene, cloud, size)


def cpu_street() -> Iterator[Row]:
    return _cpu_rows("street", scenes.street(), 0.1)


def cpu_room() -> Iterator[Row]:
    return _cpu_rows("room", scenes.room(), ROOM_VOXEL)


def cpu_shuffled() -> Iterator[Row]:
    return _cpu_rows("street, shuffled", scenes.shuffled(scenes.street()), 0.1)


def cpu_tenfold() -> Iterator[Row]:
    return _cpu_rows("street × 10", scenes.enlarged(scenes.street(), 10), 0.1)


def cpu_small_call() -> Iterator[Row]:
    points = scenes.shuffled(scenes.street())[:100]
    features = np.ones((100, 16), np.float32)
    tensors = torch.from_numpy(points), torch.from_numpy(features)
    yield compare("voxel_pool of 100 points, NumPy", lambda: vl.voxel_pool(points, features, 1.0), {}, None, limit=0.1)
    yield compare("voxel_pool of 100 points, PyTorch", lambda: vl.voxel_pool(*tensors, 1.0), {}, None, limit=0.1)


def _scaling_rows(device: str) -> Iterator[Row]:
    """Ten times the points may take 15 times as long, in four times the memory of inputs and outputs."""
    limit = None
    for copies in (8, 80):
        points = torch.from_numpy(scenes.enlarged(scenes.street(), copies)).to(device)
        features = torch.ones(len(points), 4, device=device)

        def pool(points: torch.Tensor = points, features: torch.Tensor = features) -> object:
            return vl.voxel_pool(points, features, 0.1)

        arrays = [points, features, *vars(pool()).values()]
        held = sum(array.nbytes for array in arrays if array is not None) / 2**20
        name = f"Voxel mean, 4 channels, {len(points) / 1e6:.0f} million points"
        row = compare(name, pool, {}, None, device=device, limit=limit)
        assert row.ours.peak < 4 * held, f"{row.ours.peak:.0f} MiB for {held:.0f} MiB of inputs and outputs"
        limit = 15 * row.ours.median
        yield row


def cpu_scaling() -> Iterator[Row]:
    return _scaling_rows("cpu")


def _pillar_rows(device: str) -> Iterator[Row]:
    from spconv.pytorch.utils import PointToVoxel

    from voxloom.compat.spconv.pytorch.utils import PointToVoxel as DropIn

    scan = torch.nn.functional.pad(torch.from_numpy(scenes.street()), (0, 1)).to(device)
    settings = list(PILLARS["size"]), list(PILLARS["box"]), 4, PILLARS["voxels"], PILLARS["points"], scan.device
    ours, theirs = DropIn(*settings), PointToVoxel(*settings)

    def agree(ours: tuple[torch.Tensor, ...], theirs: tuple[torch.Tensor, ...], _: str) -> None:
        tables = [torch.cat([coords, counts[:, None]], 1).unique(dim=0) for _, coords, counts in (ours, theirs)]
        assert torch.equal(*tables)

    peers = {"spconv": lambda: theirs(scan)}
    yield compare(
        "Pillars through the spconv drop-in, street", lambda: ours(scan), peers, agree, device=device, target=1
    )


def cpu_pillars() -> Iterator[Row]:
    return _pillar_rows("cpu")


def _cuda_mean_rows(scene: str, cloud: np.ndarray, size: float) -> Iterator[Row]:
    points = torch.from_numpy(cloud).cuda()
    features = torch.randn(len(points), CHANNELS, device="cuda", requires_grad=True)
    gradient, edge = torch.randn_like(features), torch.tensor(size, device="cuda")

    def step(pooled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return pooled, torch.autograd.grad(pooled, features, gradient[: len(pooled)])[0]

    def with_torch(packed: bool) -> tuple[torch.Tensor, torch.Tensor]:
        cells = (points / edge).floor().long()
        if packed:  # assumes that the cloud spans fewer than 2**21 voxels
            keys = (cells[:, 0] << 42) + (cells[:, 1] << 21) + cells[:, 2]
            _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
        else:
            _, inverse, counts = cells.unique(dim=0, return_inverse=True, return_counts=True)
        return step(features.new_zeros(len(counts), CHANNELS).index_add_(0, inverse, features) / counts[:, None])

    yield compare(
        f"Voxel mean with gradient, {CHANNELS} channels, {scene}",
        lambda: step(vl.voxel_pool(points, features, size).features),
        {"torch.unique of rows": lambda: with_torch(False), "torch.unique of packed keys": lambda: with_torch(True)},
        lambda ours, theirs, _: torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4),
        device="cuda",
        target=3,
    )


def cuda_million() -> Iterator[Row]:
    return _cuda_mean_rows("1 million points", scenes.enlarged(scenes.street(), 8), 0.1)


def cuda_million_on_one_thread() -> Iterator[Row]:
    """While autograd's own thread works, the caller's sleeps. A virtual machine can wake both with cold caches."""
    with torch.autograd.set_multithreading_enabled(False):
        yield from _cuda_mean_rows("1 million points, one host thread", scenes.enlarged(scenes.street(), 8), 0.1)


def cuda_room() -> Iterator[Row]:
    return _cuda_mean_rows("room × 4", scenes.enlarged(scenes.room(), 4), ROOM_VOXEL)


def cuda_shuffled() -> Iterator[Row]:
    return _cuda_mean_rows("1 million points, shuffled", scenes.shuffled(scenes.enlarged(scenes.street(), 8)), 0.1)


def cuda_tenfold() -> Iterator[Row]:
    return _cuda_mean_rows("10 million points", scenes.enlarged(scenes.street(), 80), 0.1)


def cuda_downsampling() -> Iterator[Row]:
    points = torch.from_numpy(scenes.street()).cuda()
    yield compare("Downsampling, street", lambda: vl.voxel_pool(points, None, 0.1), {}, None, device="cuda")


def cuda_scaling() -> Iterator[Row]:
    return _scaling_rows("cuda")


def cuda_pillars() -> Iterator[Row]:
    return _pillar_rows("cuda")
