"""A merge sort of one scan's keys in three launches, where PyTorch's radix sort takes two dozen."""

import torch
import triton.language as tl

from voxloom.runtime.launch import cdiv, cuda_kernel

_RUN_BITS, _WAY_BITS = 7, 5  # the first pass sorts runs of 2**7 keys, and each later one merges 2**5 runs
_RUN = tl.constexpr(1 << _RUN_BITS)
_TILE, _WAYS = tl.constexpr(64), tl.constexpr(16)  # the keys of a program, and the runs that it searches at once
_MOST_MERGED = 2**17  # past this, the radix sort is quicker


def sort_keys(keys: torch.Tensor, *, narrow: bool = False) -> torch.Tensor:
    """Sort a vector of int64 below 2**63 - 1. If it is `narrow`, the keys' low 31 bits are enough to order them."""
    if keys.is_cuda and keys.shape[0] <= _MOST_MERGED:
        return merge_sort(keys)
    return keys[keys.int().argsort()] if narrow else keys.sort().values  # a radix sort takes a pass per byte


def merge_sort(keys: torch.Tensor) -> torch.Tensor:
    count, bits, runs, spare = keys.shape[0], _RUN_BITS, torch.empty_like(keys), torch.empty_like(keys)
    _sort_runs(cdiv(count, _RUN.value), keys, runs, count)
    while True:  # at least once, so that a larger scan compiles nothing
        merge_runs(runs, runs, spare, bits, 1 << _WAY_BITS)
        runs, spare, bits = spare, runs, bits + _WAY_BITS
        if count <= 1 << bits:
            return runs


def merge_runs(keys: torch.Tensor, values: torch.Tensor, merged: torch.Tensor, bits: int, ways: int) -> None:
    """Put values in the order of their keys, which lie in sorted runs of 2**bits, within each `ways` runs. Stable."""
    _merge_runs(cdiv(keys.shape[0], _TILE.value), keys, values, merged, keys.shape[0], bits, ways)


@cuda_kernel
def _sort_runs(keys: tl.tensor, runs: tl.tensor, count: tl.int32) -> None:
    # A key's place in its run is the number of keys there that go before it.
    first, lane = tl.program_id(0) * _RUN, tl.arange(0, _RUN)
    key = tl.load(keys + first + lane, lane < count - first, 2**63 - 2)
    before = key[:, None] < key[None, :] + (lane[:, None] < lane[None, :]).to(tl.int64)
    tl.store(runs + first + tl.sum(before.to(tl.int32), 0), key, lane < count - first)


@cuda_kernel
def _merge_runs(
    keys: tl.tensor, values: tl.tensor, merged: tl.tensor, count: tl.int32, bits: tl.int32, ways: tl.int32
) -> None:
    # A key moves by the number of keys in the other runs that go before it, which is found by bisecting each. The
    # searches lie in one vector, so that a warp's are for neighbouring keys in one run, and read the same places.
    first, lane = tl.program_id(0) * _TILE, tl.arange(0, _WAYS * _TILE)
    own, mine = first >> bits, tl.load(keys + first + lane % _TILE, lane % _TILE < count - first, 0)
    end, moves = tl.minimum(own - own % ways + ways, (count - 1 >> bits) + 1), tl.zeros_like(lane)
    for start in range(own - own % ways, end, _WAYS):
        run, before = start + lane // _TILE, tl.zeros_like(lane)
        size = tl.where((run < end) & (run != own), tl.minimum(count - (run << bits), 1 << bits), 0)
        key = mine + (run < own).to(tl.int64)
        for bit in range(bits, -1, -1):
            trial = before + (1 << bit)
            other = tl.load(keys + ((run << bits) + trial - 1), trial <= size)
            before = tl.where((trial <= size) & (other < key), trial, before)
        moves += before
    at = first + tl.arange(0, _TILE)
    place = at - (own % ways << bits) + tl.sum(moves.reshape(_WAYS, _TILE), 0)
    tl.store(merged + place, tl.load(values + at, at < count), at < count)
