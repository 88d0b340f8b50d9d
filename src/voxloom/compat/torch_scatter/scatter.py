"""Reductions by an index in any order.

Here and in the other modules, the public functions are plain enough for TorchScript, and call ones that it ignores.
"""

import torch
from torch import Tensor

from voxloom.compat.torch_scatter._layout import indexed
from voxloom.compat.torch_scatter.utils import broadcast
from voxloom.frameworks.checks import check_choice


@torch.jit.ignore
def reduced(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str, rounding: str
) -> Tensor:
    """`scatter`, with a choice of how the mean of integers is rounded."""
    check_choice("scatter", "reduce", reduce, ("sum", "add", "mul", "mean", "min", "max"))
    layout = indexed(f"scatter_{reduce}", src, index, dim, out, dim_size)
    if reduce in ("min", "max"):
        return layout.extreme(reduce) if out is None else layout.extreme_with_places(reduce, out)[0]
    if reduce == "mean":
        return layout.mean(out, rounding)
    if reduce == "mul":
        ones = src.new_ones(*src.shape[: dim % src.dim()], layout.count, *src.shape[dim % src.dim() + 1 :])
        products = ones.scatter_reduce(dim, broadcast(index, src, dim).long(), src, "prod")
        return products if out is None else out.mul_(products)
    return layout.sum() if out is None else out.add_(layout.sum())


@torch.jit.ignore
def _extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    return indexed(f"scatter_{reduce}", src, index, dim, out, dim_size).extreme_with_places(reduce, out)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce `src` along `dim` by "sum", "mul", "mean", "min" or "max". What `out` holds takes part."""
    return reduced(src, index, dim, out, dim_size, reduce, "floor")


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "sum")


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "mul")


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, "max")


scatter_add = scatter_sum
