"""Rotated boxes: their overlap, non-maximum suppression, and the points that they hold.

Boxes are (N, 7): the centre x, y, z; the size along the box's own x, y, z; yaw in radians, anticlockwise about z.
"""

from voxloom.boxes.nms import box_nms
from voxloom.boxes.overlap import box_iou, box_overlap
from voxloom.boxes.points import BoxPoints, box_points, points_in_boxes, sample_box_points
from voxloom.boxes.pooling import box_pool

__all__ = [
    "BoxPoints",
    "box_iou",
    "box_nms",
    "box_overlap",
    "box_points",
    "box_pool",
    "points_in_boxes",
    "sample_box_points",
]
