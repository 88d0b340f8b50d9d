"""Plans, and the primitives that apply them to features. The set is closed under differentiation."""

from voxloom.primitives.convolution import Norm, conv, conv_weight
from voxloom.primitives.edges import Edges
from voxloom.primitives.extremes import maximum
from voxloom.primitives.mixing import edge_dot, gather, mix
from voxloom.primitives.taps import Taps

__all__ = ["Edges", "Norm", "Taps", "conv", "conv_weight", "edge_dot", "gather", "maximum", "mix"]
