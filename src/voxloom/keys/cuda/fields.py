"""`keys.layout` as device functions, which work out the fields from a box that only the device need know."""

import triton
import triton.language as tl


@triton.jit
def bit_length(value: tl.tensor) -> tl.tensor:
    """The int32 number of bits that an integer below 2**53 takes; 0 unless it is positive."""
    exponent = (value.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32)
    return tl.maximum(exponent - 1022, 0)


@triton.jit
def field_bits(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The bits of a column that runs from `low` to `high`."""
    return bit_length(high.to(tl.int64) - low)


@triton.jit
def push_field(key: tl.tensor, value: tl.tensor, low: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """An int64 key with the next column added. Start from zeros and the batch."""
    return key << bits.to(tl.int64) | value.to(tl.int64) - low


@triton.jit
def pop_field(key: tl.tensor, low: tl.tensor, bits: tl.tensor) -> tl.tuple:
    """An int64 key without its last column, and that column's value."""
    rest = key >> bits.to(tl.int64)
    return rest, key - (rest << bits.to(tl.int64)) + low


@triton.jit
def pack_rows(sites: tl.tensor, low: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The (rows, 1) keys of a tile of (batch, *coords). `low` and `bits` have an entry per column."""
    column = tl.arange(0, sites.shape[1])
    shift = tl.sum(tl.where(column[:, None] > column[None, :], bits[:, None], 0), 0)  # Triton 3.6 fails on a cumsum
    return tl.sum(sites.to(tl.int64) - low[None, :] << shift.to(tl.int64)[None, :], 1, keep_dims=True)
