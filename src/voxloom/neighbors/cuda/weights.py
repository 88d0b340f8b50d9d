"""Inverse-distance weights."""

import torch
import triton
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = 128


def inverse_distance_weights(
    squared: torch.Tensor, indices: torch.Tensor, *, power: float, dtype: str
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, k = indices.shape
    weights = squared.new_empty(rows * k, dtype=getattr(torch, dtype))
    columns = torch.empty_like(indices, dtype=torch.int32)
    _weigh(cdiv(rows, _BLOCK), squared, indices, weights, columns, rows, k, power / 2, BLOCK=_BLOCK)
    return weights, columns


@triton.jit
def _weight(squared: tl.tensor, least: tl.tensor, index: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    differs = (index >= 0) & (squared > least) & (exponent > 0)
    ratio = tl.where(differs & (least > 0), least.to(tl.float64) / tl.where(differs, squared, 1).to(tl.float64), 0.5)
    weight = tl.where(least > 0, tl.exp(tl.log(ratio) * exponent), 0)
    return tl.where(differs, weight, (index >= 0).to(tl.float64))


@cuda_kernel
def _weigh(
    squared: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    rows: tl.int32,
    k: tl.int32,
    exponent: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    # Each lane owns a query, and reads its list twice: to add up the weights, then to write them.
    q = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, at = q < rows, q.to(tl.int64) * k
    least, total = tl.load(squared + at, live, 1), tl.zeros((BLOCK,), tl.float64)
    for j in range(k):
        total += _weight(tl.load(squared + at + j, live, 1), least, tl.load(indices + at + j, live, -1), exponent)
    for j in range(k):
        index = tl.load(indices + at + j, live, -1)
        weight = _weight(tl.load(squared + at + j, live, 1), least, index, exponent)
        tl.store(weights + at + j, weight / tl.maximum(total, 1), live)
        tl.store(columns + at + j, tl.where(weight > 0, index, -1), live)
