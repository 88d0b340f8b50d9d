"""Sorting rows into short segments on a GPU. A radix sort takes a dozen launches, which outlast a scan's work."""

import torch
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel

_BLOCK = tl.constexpr(128)
_LONGEST = tl.constexpr(256)  # each row walks its whole segment
_MOST_ROWS, _MOST_PER_SEGMENT = 2**21, 32  # past these, a radix sort is quicker


def sort_short_segments(index: torch.Tensor, count: int, lowest: int) -> tuple[torch.Tensor, ...] | None:
    """The fields of `Segments`; or None if a segment is long, or an index is below `lowest` or reaches `count`."""
    rows = index.shape[0]
    if not 0 < rows <= min(_MOST_ROWS, _MOST_PER_SEGMENT * count):
        return None
    tallies = index.new_zeros(2 * count + 2, dtype=torch.int32)  # 0, the counts, the heads of the chains, a flag
    owners, links, order = tallies.new_empty(rows, 1), tallies.new_empty(rows), tallies.new_empty(rows)
    _link_rows(cdiv(rows, _BLOCK.value), index, tallies, owners, links, order, rows, count, lowest)
    splits = tallies[: count + 1].cumsum(0, dtype=torch.int32)
    _place_rows(cdiv(rows, _BLOCK.value), tallies, owners, links, splits, order, rows, count)
    return None if tallies[-1].item() else (splits, order, owners, tallies[1 : count + 1])


@cuda_kernel
def _link_rows(
    index: tl.tensor,
    tallies: tl.tensor,
    owners: tl.tensor,
    links: tl.tensor,
    order: tl.tensor,
    rows: tl.int32,
    count: tl.int32,
    lowest: tl.int32,
) -> None:
    # Each row puts itself at the head of its segment's chain, in whatever order. A link is a row plus 1, or 0 for none.
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    segment = tl.load(index + row, row < rows, 0).to(tl.int64)
    bad = (segment < lowest) | (segment >= count)
    member = (row < rows) & (segment >= 0) & ~bad
    earlier = tl.atomic_add(tallies + 1 + segment, 1, member, sem="relaxed")
    tl.store(links + row, tl.atomic_xchg(tallies + 1 + count + segment, row + 1, member, sem="relaxed"), member)
    tl.store(owners + row, tl.where(member, segment, -1), row < rows)
    tl.store(order + row, -1, row < rows)
    if tl.max((bad | (member & (earlier >= _LONGEST))).to(tl.int32)) > 0:
        tl.store(tallies + 1 + count + count, 1)


@cuda_kernel
def _place_rows(
    tallies: tl.tensor,
    owners: tl.tensor,
    links: tl.tensor,
    splits: tl.tensor,
    order: tl.tensor,
    rows: tl.int32,
    count: tl.int32,
) -> None:
    # A row's place in its segment is the number of lower rows in the chain, which does not depend on the chain's order.
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    segment = tl.load(owners + row, row < rows, -1).to(tl.int64)
    member = (segment >= 0) & (tl.load(tallies + 1 + count + count) == 0)
    place, link = tl.load(splits + segment, member, 0), tl.load(tallies + 1 + count + segment, member, 0)
    for _ in range(tl.max(tl.load(tallies + 1 + segment, member, 0))):
        place += ((link > 0) & (link <= row)).to(tl.int32)
        link = tl.load(links + link - 1, link > 0, 0)
    tl.store(order + place, row, member)
