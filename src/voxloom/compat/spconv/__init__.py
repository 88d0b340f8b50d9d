"""Stands in for spconv 2.x. The layers are in `pytorch`, and the NumPy voxelisers in `utils`."""

from voxloom.compat.spconv import constants
from voxloom.compat.spconv.core import ConvAlgo

__version__ = "2.3.8"  # the release that is mirrored: callers compare it, and parse what follows "2."
SPCONV_VERSION_NUMBERS = [2, 3, 8]

__all__ = ["SPCONV_VERSION_NUMBERS", "ConvAlgo", "constants"]
