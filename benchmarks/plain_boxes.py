"""The method of detection libraries' box operators: a CUDA thread for each pair, and a sweep on the host for NMS."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch

SOURCE = r"""
// Clips the footprint of b, in the frame of a, by each of a's sides in turn.
__device__ float iou(const float* a, const float* b) {
  float ca = cosf(a[6]), sa = sinf(a[6]), c = cosf(b[6] - a[6]), s = sinf(b[6] - a[6]);
  float x = (b[0] - a[0]) * ca + (b[1] - a[1]) * sa, y = (b[1] - a[1]) * ca - (b[0] - a[0]) * sa;
  float2 ring[9], cut[9];
  int count = 4;
  for (int k = 0; k < 4; ++k) {
    float u = (k == 0 || k == 3 ? 0.5f : -0.5f) * b[3], v = (k < 2 ? 0.5f : -0.5f) * b[4];
    ring[k] = make_float2(x + u * c - v * s, y + u * s + v * c);
  }
  for (int side = 0; side < 4; ++side) {
    float half = a[3 + side % 2] / 2;
    int kept = 0;
    for (int k = 0; k < count && kept < 8; ++k) {
      float2 p = ring[k], q = ring[k + 1 == count ? 0 : k + 1];
      if (p.x <= half) cut[kept++] = p;
      if ((p.x <= half) != (q.x <= half))
        cut[kept++] = make_float2(half, p.y + (q.y - p.y) * (half - p.x) / (q.x - p.x));
    }
    for (count = 0; count < kept; ++count) ring[count] = make_float2(cut[count].y, -cut[count].x);
  }
  float area = 0;
  for (int k = 0; k < count; ++k) {
    float2 p = ring[k], q = ring[k + 1 == count ? 0 : k + 1];
    area += (p.x * q.y - p.y * q.x) / 2;
  }
  return area / (a[3] * a[4] + b[3] * b[4] - area);
}

extern "C" __global__ void matrix(const float* a, const float* b, float* values, int rows, int columns) {
  int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < rows && j < columns) values[i * columns + j] = iou(a + 7 * i, b + 7 * j);
}

extern "C" __global__ void masks(const float* boxes, unsigned long long* words, int count, float threshold) {
  int i = blockIdx.y * 64 + threadIdx.x, first = blockIdx.x * 64;
  if (i >= count) return;
  unsigned long long word = 0;
  for (int j = max(first, i + 1); j < min(first + 64, count); ++j)
    if (iou(boxes + 7 * i, boxes + 7 * j) > threshold) word |= 1ull << (j - first);
  words[i * gridDim.x + blockIdx.x] = word;
}

extern "C" __global__ void locate(const float* points, const float* boxes, int* found, int size, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, j = 0;
  if (i >= size) return;
  float x = points[3 * i], y = points[3 * i + 1], z = points[3 * i + 2];
  for (; j < count; ++j) {
    const float* box = boxes + 7 * j;
    if (fabsf(z - box[2]) > box[5] / 2) continue;
    float c = cosf(box[6]), s = sinf(box[6]), dx = x - box[0], dy = y - box[1];
    if (fabsf(dx * c + dy * s) <= box[3] / 2 && fabsf(dy * c - dx * s) <= box[4] / 2) break;
  }
  found[i] = j < count ? j : -1;
}
"""


@cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(SOURCE, name)


def _launch(name: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Any) -> None:
    _kernel(name)(grid, block, tuple(np.uint64(a.data_ptr()) if torch.is_tensor(a) else a for a in arguments))


def iou(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    values, grid = a.new_empty((len(a), len(b))), (-(-len(b) // 16), -(-len(a) // 16))
    _launch("matrix", grid, (16, 16), a, b, values, np.int32(len(a)), np.int32(len(b)))
    return values


@numba.njit
def _sweep(words: np.ndarray) -> np.ndarray:
    removed, kept = np.zeros(words.shape[1], np.int64), np.zeros(len(words), np.bool_)
    for i in range(len(words)):
        if not removed[i // 64] >> i % 64 & 1:
            kept[i] = True
            removed |= words[i]
    return np.flatnonzero(kept)


def nms(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
    order, blocks = scores.argsort(descending=True), -(-len(boxes) // 64)
    words = order.new_empty((len(boxes), blocks))
    _launch("masks", (blocks, blocks), (64,), boxes[order], words, np.int32(len(boxes)), np.float32(threshold))
    return order[torch.from_numpy(_sweep(words.cpu().numpy())).cuda()]


def points_in_boxes(points: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    found, sizes = points.new_empty(len(points), dtype=torch.int32), (np.int32(len(points)), np.int32(len(boxes)))
    _launch("locate", (-(-len(points) // 256),), (256,), points, boxes, found, *sizes)
    return found
