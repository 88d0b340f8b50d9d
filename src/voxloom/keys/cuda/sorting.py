"""A stable merge sort for a GPU, in three or four launches.

PyTorch's radix sort takes one or two dozen, which outlast the work on one scan's keys.
"""

import torch
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel

_RUN_BITS, _WAY_BITS = 9, 4  # the first pass sorts runs of 2**9 keys, and each later one merges 2**4 runs
_RUN = tl.constexpr(1 << _RUN_BITS)
_TILE = tl.constexpr(64)
MOST_MERGED = 2**18  # past this, the radix sort is quicker


def sort_keys(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`keys.sort(stable=True)` for a contiguous vector of integers: the sorted keys, and the row of each."""
    return merge_sort(keys) if keys.is_cuda and keys.shape[0] <= MOST_MERGED else keys.sort(stable=True)


def merge_sort(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    count, bits = keys.shape[0], _RUN_BITS
    runs, spare = ((torch.empty_like(keys), keys.new_empty(count, dtype=torch.int64)) for _ in range(2))
    _sort_runs(cdiv(count, _TILE.value), keys, *runs, count)
    while True:  # at least once, so that a larger scan compiles nothing
        merge_runs(*runs, *spare, bits, 1 << _WAY_BITS, 1 << _WAY_BITS)
        runs, spare, bits = spare, runs, bits + _WAY_BITS
        if count <= 1 << bits:
            return runs


def merge_runs(
    keys: torch.Tensor,
    rows: torch.Tensor,
    new_keys: torch.Tensor | None,
    new_rows: torch.Tensor,
    bits: int,
    ways: int,
    most_ways: int,
) -> None:
    """Merge sorted runs of 2**bits keys, `ways` at a time. That is a power of two; only `most_ways` is compiled in."""
    count = keys.shape[0]
    _merge_runs(cdiv(count, _TILE.value), keys, rows, new_keys, new_rows, count, bits, ways, WAYS=most_ways)


@cuda_kernel
def _sort_runs(keys: tl.tensor, new_keys: tl.tensor, new_rows: tl.tensor, count: tl.int32) -> None:
    # A key's place in its run is the number of keys there that go before it.
    row, first = tl.program_id(0) * _TILE + tl.arange(0, _TILE), tl.program_id(0) * _TILE // _RUN * _RUN
    key, before = tl.load(keys + row, row < count), tl.zeros((32, _TILE), tl.int32)
    for start in range(first, tl.minimum(first + _RUN, count), 32):
        others = start + tl.arange(0, 32)[:, None]
        other = tl.load(keys + others, others < count)
        before += ((others < count) & ((other < key) | ((other == key) & (others < row)))).to(tl.int32)
    place = first + tl.sum(before, 0)
    tl.store(new_keys + place, key, row < count)
    tl.store(new_rows + place, row, row < count)


@cuda_kernel
def _merge_runs(
    keys: tl.tensor,
    rows: tl.tensor,
    new_keys: tl.tensor,
    new_rows: tl.tensor,
    count: tl.int32,
    bits: tl.int32,
    ways: tl.int32,
    WAYS: tl.constexpr,
) -> None:
    # A key moves by the number of keys in the other runs that go before it, which is found by bisecting each.
    # The searches lie in one vector, so that a warp's are for neighbouring keys in one run, and read the same places.
    first, lane = tl.program_id(0) * _TILE, tl.arange(0, WAYS * _TILE)
    own, mine = first >> bits, tl.load(keys + first + lane % _TILE, lane % _TILE < count - first)
    run = (own & -ways) + lane // _TILE
    size = tl.minimum(count - (run.to(tl.int64) << bits), 1 << bits).to(tl.int32)
    size, before = tl.where((lane // _TILE < ways) & (run != own), size, 0), tl.zeros_like(lane)
    for bit in range(bits, -1, -1):
        trial = before + (1 << bit)
        other = tl.load(keys + ((run << bits) + trial - 1), trial <= size)
        before = tl.where((trial <= size) & ((other < mine) | ((other == mine) & (run < own))), trial, before)
    at = first + tl.arange(0, _TILE)
    place, live = at - (own % ways << bits) + tl.sum(before.reshape(WAYS, _TILE), 0), at < count
    tl.store(new_rows + place, tl.load(rows + at, live), live)
    if new_keys is not None:
        tl.store(new_keys + place, tl.load(keys + at, live), live)
