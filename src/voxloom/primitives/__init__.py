"""Plans, and the primitives that apply them to features. The set is closed under differentiation."""

from voxloom.primitives.adjacency import CSR, Adjacency
from voxloom.primitives.convolution import Norm, conv, conv_weight
from voxloom.primitives.matmul import gather, sddmm, spmm
from voxloom.primitives.maxima import segment_max
from voxloom.primitives.taps import Taps

__all__ = ["CSR", "Adjacency", "Norm", "Taps", "conv", "conv_weight", "gather", "sddmm", "segment_max", "spmm"]
