"""The names of spconv's algorithms. Layers accept any of them, and run the same kernels."""

from enum import Enum


class ConvAlgo(Enum):
    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
