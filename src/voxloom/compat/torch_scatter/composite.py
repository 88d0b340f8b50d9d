"""Softmax, its relatives, and the standard deviation."""

import torch
from torch import Tensor

from voxloom.compat.torch_scatter._layout import Layout, indexed
from voxloom.segments.softmax import softmax


def _floating(caller: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> Layout:
    if not src.is_floating_point():
        raise ValueError(f"{caller}: src has type {src.dtype}. Convert it to a floating-point type.")
    return indexed(caller, src, index, dim, out, dim_size)


def _log_sums(layout: Layout, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each segment's maximum, the rows less theirs, and the logarithm of each segment's sum of exp(that)."""
    segments, rows = layout.segments, layout.rows.to(torch.promote_types(layout.dtype, torch.float32))
    highest = segments.reduce(rows.detach(), "max").nan_to_num(neginf=0)
    centred = rows - segments.spread(highest)
    return highest, centred, (segments.reduce(centred.exp(), "sum") + eps).log()


@torch.jit.ignore
def _softmax(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> Tensor:
    layout = _floating("scatter_softmax", src, index, dim, None, dim_size)
    return layout.unflatten(softmax(layout.rows, layout.segments), layout.length)


@torch.jit.ignore
def _log_softmax(src: Tensor, index: Tensor, dim: int, eps: float, dim_size: int | None) -> Tensor:
    layout = _floating("scatter_log_softmax", src, index, dim, None, dim_size)
    _, centred, logs = _log_sums(layout, eps)
    return layout.unflatten(centred - layout.segments.spread(logs), layout.length).to(src.dtype)


@torch.jit.ignore
def _logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, eps: float) -> Tensor:
    layout = _floating("scatter_logsumexp", src, index, dim, out, dim_size)
    highest, centred, logs = _log_sums(layout, eps)
    empty = layout.segments.reduce((centred != -torch.inf).int(), "max") == 0
    result = layout.unflatten((highest + logs).masked_fill(empty, 0 if out is None else -torch.inf), layout.count)
    return result.to(src.dtype) if out is None else out.copy_(torch.logaddexp(out.clone(), result))


@torch.jit.ignore
def _std(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, unbiased: bool) -> Tensor:
    layout = indexed("scatter_std", src, index, dim, out, dim_size)
    segments = layout.segments
    deviations = layout.rows - segments.spread(segments.reduce(layout.rows, "mean"))
    squares = layout.unflatten(segments.reduce(deviations.square(), "sum"), layout.count)
    counts = (layout.counts() - int(unbiased)).clamp(min=1).to(torch.promote_types(squares.dtype, torch.float32))
    return ((squares if out is None else out.add_(squares)) / (counts + 1e-6)).sqrt().to(squares.dtype)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    return _softmax(src, index, dim, dim_size)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    return _log_softmax(src, index, dim, eps, dim_size)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """A segment with no value above -inf gives 0, or leaves `out` as it is."""
    return _logsumexp(src, index, dim, out, dim_size, eps)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """`out` gathers the squared deviations, as in the original, and is not the result."""
    return _std(src, index, dim, out, dim_size, unbiased)
