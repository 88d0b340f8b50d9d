"""Adding tensors whose indices differ, and convolving along given pairs of rows."""

from typing import Any

import torch

from voxloom.compat._unsupported import others_unsupported
from voxloom.compat.spconv.pytorch import ops
from voxloom.compat.spconv.pytorch.core import SparseConvTensor


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the sites. If one tensor has them all, the result keeps its order and its maps."""
    first, *others = sorted(tens, key=lambda x: -x._rows.count)
    forms = [(x.spatial_shape, x.batch_size, x.features.shape[1]) for x in tens]
    if any(form != forms[0] for form in forms):
        raise ValueError(f"sparse_add: the shapes, batch sizes and channels are {forms}. Make them equal.")
    for x in tens:
        x._check("sparse_add")
    features, indices = (torch.cat([getattr(x, part) for x in (first, *others)]) for part in ("features", "indices"))
    joined = SparseConvTensor(features, indices, first.spatial_shape, first.batch_size)
    distinct = joined._distinct("sparse_add")
    if distinct.lowest is None:
        return joined if len(features) > first._rows.count else first.replace_feature(features)
    (kept,) = torch.where(distinct.sites.batch >= 0)
    total = joined.replace_feature(distinct.sum(features)).select_by_index(kept)
    return first.replace_feature(total.features) if len(kept) == first._rows.count == kept[-1] + 1 else total


sparse_add_hash_based = sparse_add


def indice_conv(features: Any, filters: Any, pairs: Any, counts: Any, outputs: int, *options: Any) -> torch.Tensor:
    return ops.indice_conv(features, filters, pairs, counts, outputs, False, False, *options)


def indice_inverse_conv(
    features: Any, filters: Any, pairs: Any, counts: Any, outputs: int, *options: Any
) -> torch.Tensor:
    return ops.indice_conv(features, filters, pairs, counts, outputs, True, False, *options)


indice_subm_conv = indice_conv
__getattr__ = others_unsupported("spconv.pytorch.functional")
