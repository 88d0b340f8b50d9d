"""Stands in for `mmcv._ext`, the compiled operators beneath mmcv 2.x: those for point clouds and boxes.

mmcv's own Python allocates most results and passes them in to be filled, along with sizes, which are ignored.
"""

from voxloom.compat._unsupported import others_unsupported
from voxloom.compat.extensions.mmcv.boxes import *  # noqa: F403
from voxloom.compat.extensions.mmcv.knn import *  # noqa: F403
from voxloom.compat.extensions.mmcv.losses import *  # noqa: F403
from voxloom.compat.extensions.mmcv.points import *  # noqa: F403
from voxloom.compat.extensions.mmcv.points_in_boxes import *  # noqa: F403
from voxloom.compat.extensions.mmcv.sparse import *  # noqa: F403
from voxloom.compat.extensions.mmcv.voxels import *  # noqa: F403

__getattr__ = others_unsupported("mmcv._ext")


def get_compiler_version() -> str:
    return "none: voxloom's drop-in"


get_compiling_cuda_version = get_compiler_version
