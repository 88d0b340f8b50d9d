"""Pooling over windows, and over whole clouds."""

from voxloom.frameworks import Array
from voxloom.frameworks.checks import check_choice
from voxloom.primitives import CSR, Adjacency
from voxloom.primitives.reduction import pool, reduce_rows
from voxloom.sparse import plans, rows
from voxloom.sparse.sites import Sites
from voxloom.sparse.tensor import SparseTensor, check_tensor, trusted_tensor
from voxloom.sparse.window import Size, make_window

_REDUCTIONS = ("max", "mean", "sum")


def sparse_pool(
    x: SparseTensor,
    kernel_size: Size,
    *,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    reduce: str = "max",
    onto: Sites | SparseTensor | None = None,
) -> SparseTensor:
    """Pool each window's stored sites. Empty voxels take no part, so a maximum may be negative.

    The geometry is that of `sparse_conv`, but the stride defaults to the kernel's size.

    Args:
        x: The tensor to pool.
        kernel_size: For all axes or for each.
        stride: Likewise.
        padding: Likewise.
        dilation: Likewise.
        reduce: "max" (its gradient goes to the lowest tied row), "mean" or "sum".
        onto: Compute exactly these sites, in their order. Those that nothing feeds get 0.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[-3.0], [-1.0], [5.0]]), np.array([[0], [1], [6]]))
    >>> vl.sparse_pool(x, 4).features.tolist()
    [[-1.0], [5.0]]
    """
    check_tensor("sparse_pool", x)
    check_choice("sparse_pool", "reduce", reduce, _REDUCTIONS)
    stride = kernel_size if stride is None else stride
    window = make_window("sparse_pool", x.sites.ndim, kernel_size, stride, padding, dilation)
    sites, taps = plans.strided("sparse_pool", x.sites, window, onto)
    return trusted_tensor(pool(x.features, taps, reduce), sites)


def global_pool(x: SparseTensor, *, reduce: str = "max") -> Array:
    """Pool each cloud into one row, by "max", "mean" or "sum". Returns (B, C); an empty cloud gives zeros.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[1.0], [5.0], [3.0]]), np.array([[0], [0], [1]]), batch=np.array([1, 0, 1]))
    >>> vl.global_pool(x, reduce="mean").tolist()
    [[5.0], [2.0]]
    """
    check_tensor("global_pool", x)
    check_choice("global_pool", "reduce", reduce, _REDUCTIONS)
    batch, cloud_of_row = x.sites._batch, CSR(None, x.sites._batch[:, None])
    (clouds,) = rows.clouds(batch, x.sites._last_cloud, batch_size=x.batch_size)
    splits, members, _ = Adjacency(cloud_of_row, clouds).backward
    counts = splits[1:] - splits[:-1] if reduce == "mean" else None
    return reduce_rows(x.features, Adjacency(CSR(splits, members), batch, cloud_of_row), reduce, counts)
