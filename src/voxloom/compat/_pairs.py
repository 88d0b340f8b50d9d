"""Kernel maps as spconv and its kin show them: for each tap, its input rows and their output rows, padded with -1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxloom.primitives import Taps


def pairs_of_table(fed: Tensor, *, axis: int) -> tuple[Tensor, Tensor]:
    """From the (K, N) output row that each input feeds through each tap.

    Returns:
        The (K, N) inputs and outputs, stacked along `axis`; and the number of pairs of each tap.
    """
    (taps, size), linked = fed.shape, fed >= 0
    places = linked.cumsum(1).where(linked, 0)  # what is not linked lands in a spare first column
    inputs = torch.arange(size, dtype=fed.dtype, device=fed.device).expand_as(fed)
    sides = [fed.new_full((taps, 1 + size), -1).scatter_(1, places, rows)[:, 1:] for rows in (inputs, fed)]
    return torch.stack(sides, axis), linked.sum(1, dtype=torch.int32)


def taps_of_pairs(caller: str, pairs: Sequence[Tensor], x: Tensor, outputs: int) -> Taps:
    """The map from the rows of `x` to so many outputs, from (K, N) inputs and outputs, which are checked."""
    sources, targets = pairs
    table = sources.new_full((len(sources), 1 + outputs), -1)
    inside = (sources >= 0) & (sources < len(x)) & (targets >= 0) & (targets < outputs)
    taps = Taps.from_table(table.scatter_(1, targets.long().where(inside, -1) + 1, sources)[:, 1:].contiguous(), x)
    if (taps.reversed().table >= 0).sum() != (sources >= 0).sum():
        raise ValueError(
            f"{caller}: the pairs name a row twice in one tap, or one beyond {len(x)} inputs and {outputs} outputs. "
            "Pass the very tensor that get_indice_pairs returned for these indices."
        )
    return taps
