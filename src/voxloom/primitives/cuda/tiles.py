"""Tile sizes for the convolution kernels: tables measured on an H100, cut down to what another device reports.

They depend on channel counts and never on row counts, so that a new scan compiles nothing.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from voxloom.runtime.launch import describe_gpu, next_power_of_2
from voxloom.runtime.torch_internals import multiplies_in_tf32


class Tile(NamedTuple):
    """A program sums an (m, n) block, k terms a step, with `buffers` steps in shared memory at once."""

    m: int
    n: int
    k: int
    warps: int
    buffers: int


def precision(dtype: torch.dtype) -> str:
    """How `tl.dot` is to multiply: in TF32 only if PyTorch's matrix products do."""
    return "tf32" if dtype is torch.float32 and multiplies_in_tf32() else "ieee"


def supported(precision: str, device: int) -> str:
    """The precision, unless it is TF32 and the device has none."""
    return precision if (describe_gpu(device).capability or 0) >= 80 else "ieee"


def sum_type(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype is torch.float64 else tl.float32


def conv_tile(c_in: int, c_out: int, dtype: torch.dtype, precision: str, device: int) -> Tile:
    """For `conv`: m output rows by n output channels, k input channels a step. Counts are per group."""
    n = _cover(c_out, 64 if dtype is torch.float64 else 128)
    if not _has_matrix_cores(device):
        n = min(n, 64)
        tile = Tile(32 if dtype is torch.float64 else 64, n, 16, n // 16, 1)
    elif dtype.itemsize == 2:
        ragged = c_in > 64 and c_in % 64 == 32  # such as 96, where half a step would be wasted
        tile = Tile(128, n, 32, 4, 4) if ragged else Tile(128, n, _cover(c_in, 64), 4, 3)
    elif precision == "tf32":
        tile = Tile(64, n, _cover(c_in, 32), 4, 3)
    elif n > 32 and dtype is torch.float32:
        tile = Tile(64, n, _cover(c_in, 32), 4, 2)
    else:
        tile = Tile(64, n, 16, n // 16, 3)
    return _fitted(tile, dtype, device)


def weight_tile(c_in: int, c_out: int, dtype: torch.dtype, precision: str, device: int) -> tuple[Tile, int]:
    """For `conv_weight`: m input by n output channels, k links a step; and how many programs fill the GPU."""
    channels = max(c_in, c_out, 32)
    side = _cover(channels, 128 if dtype.itemsize == 2 else 64)  # square, to compile few variants
    if not _has_matrix_cores(device):
        side = min(side, 32 if dtype is torch.float64 else 64)
        tile, programs = Tile(side, side, 16, side // 16, 1), 1056
    elif dtype.itemsize == 2:
        warps = 8 if side == 128 and describe_gpu(device).capability not in (None, 90) else 4  # or registers spill
        tile, programs = Tile(side, side, 32 if side == 128 else 128, warps, 3), 264 if 32 < channels <= 128 else 528
    else:
        tile, programs = Tile(side, side, 32 if precision == "tf32" or side == 32 else 16, side // 16, 2), 1056
    return _fitted(tile, dtype, device), programs


def _cover(channels: int, most: int) -> int:
    return min(max(next_power_of_2(channels), 16), most)


def _has_matrix_cores(device: int) -> bool:
    """Triton leaves a T4's unused, and multiplies in registers, of which a large tile needs too many."""
    capability = describe_gpu(device).capability
    return capability is None or capability >= 80


def _fitted(tile: Tile, dtype: torch.dtype, device: int) -> Tile:
    """The tile with no more buffers than the device's shared memory holds."""
    gpu = describe_gpu(device)
    if gpu.capability is None:  # Triton's pipeline for AMD takes a buffer for every stage
        return tile._replace(buffers=1)
    room = gpu.shared_memory - 2048
    return tile._replace(buffers=max(1, min(tile.buffers, room // ((tile.m + tile.n) * tile.k * dtype.itemsize))))
