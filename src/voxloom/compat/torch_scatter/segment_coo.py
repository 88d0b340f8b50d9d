"""Reductions by a sorted index, along its last axis."""

from torch import Tensor

from voxloom.compat.torch_scatter.scatter import reduced, scatter_max, scatter_min


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce by "sum", "mean", "min" or "max". What `out` holds takes part."""
    return reduced(src, index, index.dim() - 1, out, dim_size, reduce, "trunc")


def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_min(src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_max(src, index, index.dim() - 1, out, dim_size)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Give each entry of `index` the values of its segment."""
    dim, shape = index.dim() - 1, list(src.shape)
    shape[dim] = index.size(dim)
    values = src.gather(dim, index.reshape(list(index.shape) + [1] * (src.dim() - index.dim())).expand(shape))
    return values if out is None else out.copy_(values)


segment_add_coo = segment_sum_coo
