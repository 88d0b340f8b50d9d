"""Reductions over the ranges between pointers, along their last axis. The result overwrites `out`."""

import torch
from torch import Tensor

from voxloom.compat.torch_scatter._layout import Layout
from voxloom.compat.torch_scatter.segment_coo import gather_coo
from voxloom.frameworks.checks import check_choice


@torch.jit.ignore
def _owners(caller: str, indptr: Tensor, length: int) -> Tensor:
    """The range that holds each of so many places, or -1."""
    if bool((torch.nn.functional.pad(indptr, (1, 0)).diff() < 0).logical_or_(indptr > length).any()):
        raise ValueError(f"{caller}: indptr is {indptr}. Pass pointers that never fall, from 0 to at most {length}.")
    places = torch.arange(length, device=indptr.device).expand(*indptr.shape[:-1], length)
    ranges = torch.searchsorted(indptr.contiguous(), places.contiguous(), right=True) - 1
    return ranges.masked_fill_(ranges == indptr.size(-1) - 1, -1)


def _ranged(caller: str, src: Tensor, indptr: Tensor) -> Layout:
    dim, indptr = indptr.dim() - 1, indptr if indptr.size(-1) else indptr.new_zeros(*indptr.shape[:-1], 1)
    return Layout(caller, src, _owners(caller, indptr, src.size(dim)), dim, indptr.size(-1) - 1, indptr)


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


@torch.jit.ignore
def _reduced(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    check_choice("segment_csr", "reduce", reduce, ("sum", "add", "mean", "min", "max"))
    layout = _ranged("segment_csr", src, indptr)
    if reduce in ("min", "max"):
        return layout.extreme(reduce)
    return layout.mean(None, "trunc") if reduce == "mean" else layout.sum()


@torch.jit.ignore
def _extreme(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    values, places = _ranged(f"segment_{reduce}_csr", src, indptr).extreme_with_places(reduce, None)
    return _written(values, out), places


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduce by "sum", "mean", "min" or "max". An empty range gives 0."""
    return _written(_reduced(src, indptr, reduce), out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "min")


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "max")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Give each place in a range the values of that range."""
    dim = indptr.dim() - 1
    length = out.size(dim) if out is not None else int(indptr.max()) if indptr.numel() > 0 else 0
    owners = _owners("gather_csr", indptr, length)
    outside = (owners < 0).reshape(list(owners.shape) + [1] * (src.dim() - indptr.dim()))
    values = gather_coo(src, owners.clamp(min=0))
    return values.masked_fill(outside, 0) if out is None else out.copy_(torch.where(outside, out, values))


segment_add_csr = segment_sum_csr
