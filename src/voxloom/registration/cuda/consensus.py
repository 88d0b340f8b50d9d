"""Matching descriptors, and finding the matches that bear each other out."""

import torch
import triton
import triton.language as tl

from voxloom.registration.cuda.formulas import dot, plus
from voxloom.runtime.launch import cdiv, cuda_kernel

_TILE = tl.constexpr(32)
_PROGRAMS = 1024  # that keep a large GPU busy


def nearest_features(queries: torch.Tensor, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (count, channels), rows = queries.shape, features.shape[0]
    tiles = cdiv(count, _TILE.value)
    share = cdiv(cdiv(rows, _TILE.value), cdiv(_PROGRAMS, max(tiles, 1))) * _TILE.value
    best = queries.new_empty((cdiv(rows, share), count))
    found = torch.empty_like(best, dtype=torch.int64)
    arrays = queries.T.contiguous(), features.T.contiguous(), best, found
    _nearest_features((tiles, best.shape[0]), *arrays, count, rows, channels, share)
    least, part = best.min(0)
    return found.gather(0, part[None])[0], least


@cuda_kernel
def _nearest_features(
    queries: tl.tensor,
    features: tl.tensor,
    best: tl.tensor,
    found: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    channels: tl.int32,
    share: tl.int32,
) -> None:
    # queries (C, N) and features (C, M) lie by channel. A program compares a tile of the queries with a share of the
    # features, and owns those queries' entries in one row of best and found (shares, N).
    i, start = tl.program_id(0) * _TILE + tl.arange(0, _TILE), tl.program_id(1) * share
    least = tl.full((_TILE, _TILE), float("inf"), queries.dtype.element_ty)
    nearest = tl.zeros((_TILE, _TILE), tl.int32)
    for first in range(start, start + share, _TILE):
        j, squared = first + tl.arange(0, _TILE), tl.zeros((_TILE, _TILE), queries.dtype.element_ty)
        for channel in range(channels):
            ours = tl.load(queries + channel * count + i, i < count, 0.0)
            gap = ours[:, None] - tl.load(features + channel * rows + j, j < rows, float("inf"))[None, :]
            squared += gap * gap
        nearest = tl.where(squared < least, j[None, :], nearest)
        least = tl.minimum(squared, least)
    lowest = tl.min(least, 1)
    at = tl.program_id(1) * count + i
    tl.store(best + at, lowest, i < count)
    tl.store(found + at, tl.min(tl.where(least == lowest[:, None], nearest, 2**31 - 1), 1), i < count)


def consistent_matches(matches: torch.Tensor, *, slack: float, partners: int) -> tuple[torch.Tensor]:
    count = matches.shape[1]
    graph, tiles = matches.new_empty((count, count)), cdiv(count, _TILE.value)
    _build_graph((tiles, tiles), matches.contiguous(), graph, count, slack)
    # The sums are small integers, and so exact. Given `out`, autocast leaves the product alone.
    shared = torch.mm(graph, graph, out=torch.empty_like(graph)).int()
    ranks = (shared * count + torch.arange(count - 1, -1, -1, dtype=torch.int32, device=graph.device)) * graph.int()
    return (ranks.topk(partners).values,)


@triton.jit
def _vector(matches: tl.tensor, count: tl.tensor, part: tl.constexpr, column: tl.tensor) -> tl.tuple:
    at, live = matches + 3 * part * count + column, column < count
    return tl.load(at, live, 0.0), tl.load(at + count, live, 0.0), tl.load(at + 2 * count, live, 0.0)


@triton.jit
def _differ(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.abs(tl.abs(a) - tl.abs(b))


@cuda_kernel
def _build_graph(matches: tl.tensor, graph: tl.tensor, count: tl.int32, slack: tl.float32) -> None:
    # A program owns a tile of graph (K, K), which is 1 where two of the matches (12, K) are compatible.
    i = tl.program_id(0) * _TILE + tl.arange(0, _TILE)[:, None]
    j = tl.program_id(1) * _TILE + tl.arange(0, _TILE)[None, :]
    d = plus(_vector(matches, count, 0, j), -1.0, _vector(matches, count, 0, i))
    e = plus(_vector(matches, count, 2, j), -1.0, _vector(matches, count, 2, i))
    n, nn = _vector(matches, count, 1, i), _vector(matches, count, 1, j)
    m, mm = _vector(matches, count, 3, i), _vector(matches, count, 3, j)
    length = tl.sqrt((dot(d, d) + dot(e, e)) * 0.5)
    kept = (tl.abs(dot(d, d) - dot(e, e)) < 2 * length) & (length > 2) & (_differ(dot(n, nn), dot(m, mm)) < slack)
    kept &= (_differ(dot(n, d), dot(m, e)) < length * slack) & (_differ(dot(nn, d), dot(mm, e)) < length * slack)
    tl.store(graph + i * count + j, kept.to(tl.float32), (i < count) & (j < count))
