"""Fits a plane to each point's neighbours. The tree's own slots are the queries, so a warp's lanes walk together."""

import torch
import triton
import triton.language as tl

from voxloom.neighbors import normals as shared
from voxloom.neighbors.cuda import nearest
from voxloom.neighbors.cuda.queries import Search
from voxloom.neighbors.cuda.tree import INF, load_point
from voxloom.neighbors.cuda.walk import load_four
from voxloom.neighbors.tree import BOX_VALUES, SLOT_VALUES, build_tree
from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 64
_CHUNK_PAIRS = 2**25
RIDGE, SQUARINGS = tl.constexpr(shared.RIDGE), tl.constexpr(shared.SQUARINGS)


def fit_normals(
    points: torch.Tensor,
    viewpoints: torch.Tensor | None,
    leaves: torch.Tensor,
    boxes: torch.Tensor,
    clouds: torch.Tensor,
    *,
    k: int,
    limit: float,
) -> tuple[torch.Tensor]:
    count, normals = points.shape[0], torch.empty_like(points)
    k, limit = max(min(k, count), 1), min(limit, torch.finfo(points.dtype).max)
    if k > nearest.LONGEST_LIST:
        owners = leaves.view(getattr(torch, f"int{8 * leaves.itemsize}"))[3::SLOT_VALUES][:count]
        batch = clouds.long()[owners.argsort()] if clouds.shape[0] else None
        tree = nearest.on_host(build_tree, points, batch)
        return nearest.on_host(shared.fit_normals, points, viewpoints, *tree, k=k, limit=limit)
    chunk, viewpoint_stride = 2 * cdiv(_CHUNK_PAIRS, 2 * k), 3 * (viewpoints is not None and viewpoints.shape[0] > 1)
    for first in range(0, count, chunk):
        rows, slots = min(chunk, count - first), leaves[first * SLOT_VALUES :] if first else leaves
        sizes = boxes.shape[0] // BOX_VALUES, rows, SLOT_VALUES, rows, count, min(clouds.shape[0], 1)
        search = Search(leaves, boxes, clouds, slots, clouds[first:] if first else clouds, clouds, *sizes)
        distances, indices = points.new_empty(rows * k), points.new_empty(rows * k, dtype=torch.int64)
        nearest.fill_lists(search, distances, indices, k, limit)
        arguments = points, viewpoints, slots, indices, normals, rows, k, viewpoint_stride
        _fit(cdiv(rows, _BLOCK), *arguments, BLOCK=_BLOCK, num_warps=2)
    return (normals,)


@triton.jit
def _flattest_direction(
    xx: tl.tensor, yy: tl.tensor, zz: tl.tensor, xy: tl.tensor, xz: tl.tensor, yz: tl.tensor
) -> tl.tuple:
    trace = xx + yy + zz
    scale = 1 / tl.where(trace > 0, trace, INF)
    xx, yy, zz = xx * scale + RIDGE, yy * scale + RIDGE, zz * scale + RIDGE
    xy, xz, yz = xy * scale, xz * scale, yz * scale
    a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    d, e, f = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    for _ in range(SQUARINGS):
        scale = 1 / (a + b + c)
        xx, yy, zz, xy, xz, yz = a * scale, b * scale, c * scale, d * scale, e * scale, f * scale
        a, b, c = xx * xx + xy * xy + xz * xz, xy * xy + yy * yy + yz * yz, xz * xz + yz * yz + zz * zz
        d, e, f = xy * (xx + yy) + xz * yz, xz * (xx + zz) + xy * yz, yz * (yy + zz) + xy * xz
    on_x, on_y = (a > b) & (a > c), b > c
    x, y = tl.where(on_x, a, tl.where(on_y, d, e)), tl.where(on_x, d, tl.where(on_y, b, f))
    z = tl.where(on_x, e, tl.where(on_y, f, c))
    scale = 1 / tl.sqrt(x * x + y * y + z * z)
    return tl.where(scale < INF, x * scale, 0), tl.where(scale < INF, y * scale, 0), tl.where(scale < INF, z * scale, 1)


@cuda_kernel
def _fit(
    points: tl.tensor,
    viewpoints: tl.tensor,
    slots: tl.tensor,
    indices: tl.tensor,
    normals: tl.tensor,
    rows: tl.int32,
    k: tl.int32,
    viewpoint_stride: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    # Each lane owns a slot, and sums its neighbours' offsets and their products in float64.
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = slot < rows
    px, py, pz, row = load_four(slots, tl.where(live, slot, 0))
    px, py, pz, row = px.to(tl.float64), py.to(tl.float64), pz.to(tl.float64), row.to(tl.int64)
    count = tl.zeros((BLOCK,), tl.float64)
    sx, sy, sz, xx, yy, zz, xy, xz, yz = count, count, count, count, count, count, count, count, count
    for j in range(k):
        index = tl.load(indices + slot.to(tl.int64) * k + j, live, -1)
        found = index >= 0
        nx, ny, nz = load_point(points, index, found)
        x, y, z = tl.where(found, nx - px, 0), tl.where(found, ny - py, 0), tl.where(found, nz - pz, 0)
        count, sx, sy, sz = count + found.to(tl.float64), sx + x, sy + y, sz + z
        xx, yy, zz, xy, xz, yz = xx + x * x, yy + y * y, zz + z * z, xy + x * y, xz + x * z, yz + y * z
    share = 1 / tl.maximum(count, 1)
    x, y, z = sx * share, sy * share, sz * share
    x, y, z = _flattest_direction(xx - x * sx, yy - y * sy, zz - z * sz, xy - x * sy, xz - x * sz, yz - y * sz)
    sign = tl.where(count > 0, 1.0, float("nan"))
    if viewpoints is not None:
        viewpoint = viewpoints + row * viewpoint_stride
        facing = x * (tl.load(viewpoint) - px) + y * (tl.load(viewpoint + 1) - py) + z * (tl.load(viewpoint + 2) - pz)
        sign = tl.where(facing < 0, -sign, sign)
    tl.store(normals + row * 3, sign * x, live)
    tl.store(normals + row * 3 + 1, sign * y, live)
    tl.store(normals + row * 3 + 2, sign * z, live)
