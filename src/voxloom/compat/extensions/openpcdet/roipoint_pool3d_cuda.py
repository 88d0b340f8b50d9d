"""A fixed number of points from each box."""

from functools import partial

from voxloom.compat.extensions._roi_pooling import roipoint_forward
from voxloom.compat.extensions.openpcdet.roiaware_pool3d_cuda import GPU_MARGIN

forward = partial(roipoint_forward, margin=GPU_MARGIN)
