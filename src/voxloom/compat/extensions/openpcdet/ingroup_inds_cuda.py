"""Numbering the members of groups, for DSVT's windows."""

from torch import Tensor

from voxloom.compat._stacks import ranks


def forward(groups: Tensor, out: Tensor) -> None:
    """Fill `out` with how many earlier rows are in the same group."""
    ascending, order = groups.sort(stable=True)
    out[order] = ranks(ascending).to(out.dtype)
