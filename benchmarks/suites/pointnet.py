"""The steps of a PointNet++ layer through the mmcv drop-in: sampling, ball query, and grouping with its gradient."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks import scenes
from benchmarks.harness import Row, compare
from voxloom.compat.mmcv import ops

RADIUS, GROUP, CHANNELS = 0.8, 32, 64

# The usual methods: a block of threads samples each cloud, and a thread scans a cloud for each centre.
PLAIN_CUDA = r"""
__device__ float squared(float3 a, float3 b) {
  return (a.x - b.x) * (a.x - b.x) + (a.y - b.y) * (a.y - b.y) + (a.z - b.z) * (a.z - b.z);
}

extern "C" __global__ void sample(const float3* clouds, float* nearest, int* chosen, int size, int count) {
  __shared__ float distances[1024];
  __shared__ int rows[1024];
  const float3* points = clouds + blockIdx.x * size;
  nearest += blockIdx.x * size;
  int me = threadIdx.x, latest = 0;
  for (int turn = 0; turn < count; ++turn) {
    if (me == 0) chosen[blockIdx.x * count + turn] = latest;
    float3 sample = points[latest];
    float farthest = -1;
    int found = 0;
    for (int row = me; row < size; row += 1024) {
      float distance = nearest[row] = fminf(nearest[row], squared(points[row], sample));
      if (distance > farthest) { farthest = distance; found = row; }
    }
    distances[me] = farthest;
    rows[me] = found;
    __syncthreads();
    for (int half = 512; half > 0; half >>= 1) {
      if (me < half && distances[me + half] > distances[me]) {
        distances[me] = distances[me + half];
        rows[me] = rows[me + half];
      }
      __syncthreads();
    }
    latest = rows[0];
    __syncthreads();
  }
}

extern "C" __global__ void ball(const float3* clouds, const float3* centres, int* groups, int size, int count,
                                float limit, int group) {
  int centre = blockIdx.x * blockDim.x + threadIdx.x, hits = 0;
  if (centre >= count) return;
  float3 query = centres[blockIdx.y * count + centre];
  int* members = groups + (blockIdx.y * count + centre) * group;
  for (int row = 0; row < size && hits < group; ++row) {
    if (squared(clouds[blockIdx.y * size + row], query) >= limit) continue;
    if (hits == 0) for (int slot = 1; slot < group; ++slot) members[slot] = row;
    members[hits++] = row;
  }
}
"""


def _clouds(items: int, size: int) -> torch.Tensor:
    street, random = scenes.street(), np.random.default_rng(0)
    return torch.from_numpy(np.stack([random.permutation(street)[:size] for _ in range(items)]))


def _grouping_row(points: torch.Tensor, count: int) -> Row:
    (items, size, _), device = points.shape, points.device
    indices = ops.ball_query(0, RADIUS, GROUP, points, points[:, :count].contiguous())
    features = torch.randn(items, CHANNELS, size, device=device, requires_grad=True)
    gradient = torch.randn(items, CHANNELS, count, GROUP, device=device)
    spread = indices.long().view(items, 1, -1).expand(-1, CHANNELS, -1)

    def step(grouped: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return grouped, torch.autograd.grad(grouped, features, gradient)[0]

    return compare(
        f"Grouping with gradient, {CHANNELS} channels: {count:,} groups in {items} × {size:,} points",
        lambda: step(ops.grouping_operation(features, indices)),
        {"torch.gather": lambda: step(features.gather(2, spread).view_as(gradient))},
        lambda ours, theirs, _: torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3),
        device=device.type,
        target=1.2 if points.is_cuda else None,
    )


def _cuda_rows(items: int, size: int, count: int, limit: float | None = None) -> Iterator[Row]:
    import cupy

    module, points = cupy.RawModule(code=PLAIN_CUDA), _clouds(items, size).cuda()
    sample, ball, centres = module.get_function("sample"), module.get_function("ball"), points[:, :count].contiguous()

    def plain_sample() -> torch.Tensor:
        nearest, chosen = points.new_full((items, size), 1e10), points.new_empty((items, count), dtype=torch.int32)
        sample((items,), (1024,), (points.data_ptr(), nearest.data_ptr(), chosen.data_ptr(), *np.int32([size, count])))
        return chosen

    def plain_ball() -> torch.Tensor:
        groups = points.new_zeros((items, count, GROUP), dtype=torch.int32)
        sizes = np.int32(size), np.int32(count), np.float32(RADIUS) ** 2, np.int32(GROUP)
        ball((-(-count // 256), items), (256,), (points.data_ptr(), centres.data_ptr(), groups.data_ptr(), *sizes))
        return groups

    def agree(ours: torch.Tensor, theirs: torch.Tensor, peer: str) -> None:
        assert (ours == theirs).float().mean() > 0.99, peer  # its fused products round otherwise

    name, peers = f"{count:,} farthest of {items} × {size:,} points", {"plain CUDA": plain_sample}
    yield compare(name, lambda: ops.furthest_point_sample(points, count), peers, agree, device="cuda", limit=limit)
    name, peers = f"Ball query: {count:,} centres in {items} × {size:,} points", {"plain CUDA": plain_ball}
    yield compare(
        name, lambda: ops.ball_query(0, RADIUS, GROUP, points, centres), peers, agree, device="cuda", target=1.5
    )
    yield _grouping_row(points, count)


def cuda_objects() -> Iterator[Row]:
    return _cuda_rows(32, 1024, 512)


def cuda_frames() -> Iterator[Row]:
    return _cuda_rows(8, 16_384, 4096, limit=6)


def cuda_scan() -> Iterator[Row]:
    return _cuda_rows(1, 120_000, 4096, limit=7)


def cpu_grouping() -> Iterator[Row]:
    yield _grouping_row(_clouds(8, 1024), 512)
