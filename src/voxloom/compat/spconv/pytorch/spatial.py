"""Dropping repeated sites."""

from voxloom.compat.spconv.pytorch.core import SparseConvTensor
from voxloom.compat.spconv.pytorch.modules import SparseModule


class RemoveDuplicate(SparseModule):
    """Keeps the lowest row on each site."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return x.select_by_index(x._distinct("RemoveDuplicate").sites.batch >= 0)
