"""Device functions on int32 words, in arithmetic that Triton's interpreter also runs."""

import triton
import triton.language as tl


@triton.jit
def lowest_bit(word: tl.tensor) -> tl.tensor:
    return ((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def bit_count(word: tl.tensor) -> tl.tensor:
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return (word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24
