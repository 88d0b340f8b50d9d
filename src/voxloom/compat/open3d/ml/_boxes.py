"""Open3D-ML's operators on boxes, for arrays of any framework.

Its angles turn clockwise. In three dimensions it uses a camera's axes: y points down, and is that of a box's bottom.
"""

from typing import NamedTuple

from voxloom.boxes import box_iou, box_nms, sample_box_points
from voxloom.frameworks import Array, Framework, Op, Spec, common_framework
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import as_integer, check_array
from voxloom.neighbors.items import item_clouds
from voxloom.primitives import gather
from voxloom.runtime.buffers import arange, cast, namespace
from voxloom.runtime.dispatch import Buffer


class RoiPoolResult(NamedTuple):
    features: Array
    flags: Array

    @property
    def feats(self) -> Array:
        """The name in TensorFlow."""
        return self.features


def _columns(caller: str, name: str, boxes: Array, count: int) -> tuple[Framework, list[Array]]:
    framework = common_framework(caller, **{name: boxes})
    check_array(caller, name, framework, boxes, ("N", count), FLOAT_TYPES)
    return framework, [boxes[:, column : column + 1] for column in range(count)]


def _footprints(framework: Framework, x: Array, y: Array, length: Array, width: Array, angle: Array) -> Array:
    return framework.concat([x, y, x * 0, length, width, x * 0 + 1, -angle], 1)


def nms(boxes: Array, scores: Array, nms_overlap_thresh: float) -> Array:
    """The int64 rows that are kept, best first, of (x_min, y_min, x_max, y_max, angle), turned about their centres."""
    framework, (left, bottom, right, top, angle) = _columns("nms", "boxes", boxes, 5)
    footprints = _footprints(framework, (left + right) / 2, (bottom + top) / 2, right - left, top - bottom, angle)
    common_framework("nms", boxes=boxes, scores=scores)
    return box_nms(footprints, framework.reshape(scores, (-1,)), nms_overlap_thresh)


def iou_bev(boxes_a: Array, boxes_b: Array) -> Array:
    """The (N, M) IoU of footprints (x, z, x_size, z_size, angle)."""
    sides = [_columns("iou_bev", name, boxes, 5) for name, boxes in (("boxes_a", boxes_a), ("boxes_b", boxes_b))]
    a, b = (_footprints(framework, *columns) for framework, columns in sides)
    return box_iou(a, b, mode="bev")


def iou_3d(boxes_a: Array, boxes_b: Array) -> Array:
    """The (N, M) IoU of boxes (x, y, z, x_size, y_size, z_size, angle)."""

    def upright(name: str, boxes: Array) -> Array:
        framework, (x, y, z, length, height, width, angle) = _columns("iou_3d", name, boxes, 7)
        return framework.concat([x, z, y - height / 2, length, width, height, -angle], 1)

    return box_iou(upright("boxes_a", boxes_a), upright("boxes_b", boxes_b))


def roi_pool(xyz: Array, boxes3d: Array, pts_feature: Array, sampled_pts_num: int) -> RoiPoolResult:
    """Take the first points of `xyz` (B, N, 3) in each of `boxes3d` (B, M, 7), repeating them if there are too few.

    Boxes are (x, y, z, height, width, length, angle), and `pts_feature` is (B, N, C).

    Returns:
        Positions followed by features, (B, M, sampled_pts_num, 3 + C), without gradient; and (B, M) int32 flags, which
        are 1 for an empty box, whose rows are 0.
    """
    caller = "roi_pool"
    framework = common_framework(caller, xyz=xyz, boxes3d=boxes3d, pts_feature=pts_feature)
    (points,) = item_clouds(caller, xyz=xyz)
    check_array(caller, "boxes3d", framework, boxes3d, ("B", "M", 7), FLOAT_TYPES)
    check_array(caller, "pts_feature", framework, pts_feature, ("B", "N", "C"), FLOAT_TYPES)
    boxes, features = (framework.astype(array, framework.dtype(points)) for array in (boxes3d, pts_feature))
    count = as_integer(caller, "sampled_pts_num", sampled_pts_num, 1)
    return RoiPoolResult(*_roi_pool(points, boxes, features, count=count))


def _roi_pool_forward(points: Buffer, boxes: Buffer, features: Buffer, *, count: int) -> tuple[Buffer, Buffer]:
    if len(boxes) != len(points) or features.shape[:2] != points.shape[:2]:
        raise ValueError(
            f"roi_pool: xyz, boxes3d and pts_feature have shapes {tuple(points.shape)}, {tuple(boxes.shape)} and "
            f"{tuple(features.shape)}. Pass as many items of each, and features for every point."
        )
    xp, (items, size, _), regions = namespace(points), points.shape, boxes.shape[1]
    x, y, z, height, width, length, angle = boxes.reshape(-1, 7).T
    upright = xp.stack([x, z, y - height / 2, length, width, height, -angle], 1)
    batch, box_batch = (arange(items * rows, points) // max(rows, 1) for rows in (size, regions))
    rows = sample_box_points(points.reshape(-1, 3)[:, [0, 2, 1]], upright, count, batch=batch, box_batch=box_batch)
    table = xp.concatenate([points, features], axis=2).reshape(items * size, 3 + features.shape[2])
    pooled = gather(table, cast(rows, "int32").reshape(-1)).reshape(items, regions, count, table.shape[1])
    return pooled, cast(rows[:, 0] < 0, "int32").reshape(items, regions)


def _roi_pool_shapes(points: Spec, boxes: Spec, features: Spec, *, count: int) -> tuple[Spec, Spec]:
    channels = None if features.shape[2] is None else 3 + features.shape[2]
    return Spec((*boxes.shape[:2], count, channels), points.dtype), Spec(boxes.shape[:2], "int32")


_roi_pool = Op("open3d_roi_pool", _roi_pool_forward, _roi_pool_shapes)
