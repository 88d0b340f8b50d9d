"""What programs import from the compiled part of MinkowskiEngine: the key and the enumerations."""

# ruff: noqa: F401, F403
from voxloom.compat._unsupported import others_unsupported
from voxloom.compat.MinkowskiEngine import CoordinateMapKey, is_cuda_available
from voxloom.compat.MinkowskiEngine._modes import *

__getattr__ = others_unsupported("MinkowskiEngineBackend._C")
