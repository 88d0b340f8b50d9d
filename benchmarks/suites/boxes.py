"""Rotated boxes: IoU, NMS and points in boxes. The boxes are generated, as a detector's proposals on a street scan."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import voxloom as vl
from benchmarks import plain_boxes, scenes
from benchmarks.harness import Row, compare

Rows = Iterator[Row]
IOU, NMS, THRESHOLDS = "IoU of 2,000 × 2,000 footprints", "NMS of 4,096 clustered boxes at IoU {}", (0.1, 0.7)


def _proposals(count: int, objects: int = 60, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and scores, scattered around cars, cyclists and pedestrians that stand on points of the scan."""
    street, random = scenes.street(), np.random.default_rng(0)
    near = street[np.hypot(*street[:, :2].T) < 50]
    sizes = np.array([(3.9, 1.6, 1.56), (3.9, 1.6, 1.56), (1.76, 0.6, 1.73), (0.8, 0.6, 1.73)])[np.arange(objects) % 4]
    truth = np.column_stack([near[vl.farthest_points(near, objects)], sizes, random.uniform(-np.pi, np.pi, objects)])
    truth[:, 2], random = -0.95, np.random.default_rng(seed + 1)
    noise = random.normal(0, 1, (count, 7)) * (0.3, 0.3, 0.1, 0.1, 0.05, 0.05, 0.15)
    return np.float32(truth[np.arange(count) % objects] + noise), np.float32(random.permutation(count) + 1) / count


def _clouds() -> Iterator[tuple[str, np.ndarray]]:
    street = scenes.street()
    for scene, points in ("street", street), ("shuffled street", scenes.shuffled(street)):
        yield f"Points in 200 boxes, {scene}: {len(points):,} points", points


def _same_values(ours: Any, theirs: Any, peer: str) -> None:
    assert (abs(ours - theirs) > 1e-3).sum() <= 1e-3 * (ours > 0).sum(), peer  # some peers trip on near-parallel edges


def _same_rows(ours: Any, theirs: Any, peer: str) -> None:
    assert len(set(ours.tolist()) ^ set(theirs.tolist())) <= 0.005 * len(ours), peer  # an IoU may lie on the threshold


def _same_boxes(ours: Any, theirs: Any, peer: str) -> None:
    assert (ours != theirs).sum() <= 3, peer  # a point may lie on a face


def _polygons(boxes: np.ndarray) -> np.ndarray:
    import shapely

    corners = boxes[:, 3:4] * (0.5, -0.5, -0.5, 0.5) + 1j * boxes[:, 4:5] * (0.5, 0.5, -0.5, -0.5)
    corners = corners * np.exp(1j * boxes[:, 6:]) + boxes[:, :1] + 1j * boxes[:, 1:2]
    return shapely.polygons(np.stack([corners.real, corners.imag], -1))


def _shapely_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    import shapely

    first, second, values = _polygons(a), _polygons(b), np.zeros((len(a), len(b)), np.float32)
    i, j = shapely.STRtree(second).query(first, "intersects")
    shared = shapely.area(shapely.intersection(first[i], second[j]))
    values[i, j] = shared / (a[i, 3] * a[i, 4] + b[j, 3] * b[j, 4] - shared)
    return values


def _tree_points(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Each box tests the points that a k-d tree finds within its corners' reach."""
    from scipy.spatial import KDTree

    tree, found = KDTree(points, 256, compact_nodes=False, balanced_tree=False), np.full(len(points), -1)
    lists = tree.query_ball_point(boxes[:, :3], np.linalg.norm(boxes[:, 3:6], axis=1) / 2)
    for row in reversed(range(len(boxes))):
        box, near = boxes[row], np.array(lists[row], int)
        cos, sin = np.cos(box[6]), np.sin(box[6])
        local = (points[near] - box[:3]) @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        found[near[(abs(local) <= box[3:6] / 2).all(1)]] = row
    return found


def _open3d_points(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    import open3d as o3d

    cloud, found = o3d.utility.Vector3dVector(np.float64(points)), np.full(len(points), -1)
    for row, box in reversed(list(enumerate(np.float64(boxes)))):
        turn = o3d.geometry.get_rotation_matrix_from_xyz((0, 0, box[6]))
        found[
            o3d.geometry.OrientedBoundingBox(box[:3], turn, box[3:6]).get_point_indices_within_bounding_box(cloud)
        ] = row
    return found


def cpu_iou() -> Rows:
    from open3d.ml.contrib import iou_bev_cpu

    a, b = _proposals(2000)[0], _proposals(2000, seed=1)[0]
    clockwise = [np.ascontiguousarray(boxes[:, [0, 1, 3, 4, 6]] * np.float32([1, 1, 1, 1, -1])) for boxes in (a, b)]
    peers = {"shapely": lambda: _shapely_iou(a, b), "Open3D": lambda: iou_bev_cpu(*clockwise)}
    yield compare(IOU, lambda: vl.box_iou(a, b, mode="bev"), peers, _same_values, target=5)


def cpu_nms() -> Rows:
    import cv2

    boxes, scores = _proposals(4096)
    rectangles = [((x, y), (length, width), np.degrees(yaw)) for x, y, _, length, width, _, yaw in boxes.tolist()]
    for limit in THRESHOLDS:
        peers = {"OpenCV": lambda limit=limit: cv2.dnn.NMSBoxesRotated(rectangles, scores, 0, limit)}
        yield compare(
            NMS.format(limit), lambda limit=limit: vl.box_nms(boxes, scores, limit), peers, _same_rows, target=5
        )


def cpu_points() -> Rows:
    boxes = _proposals(200, 200)[0]
    for name, points in _clouds():
        peers = {"SciPy": lambda p=points: _tree_points(p, boxes), "Open3D": lambda p=points: _open3d_points(p, boxes)}
        yield compare(name, lambda p=points: vl.points_in_boxes(p, boxes), peers, _same_boxes, target=5)


def _cuda_row(name: str, ours: Any, plain: Any, agree: Any, arrays: Any, *options: float) -> Row:
    arguments = *(torch.from_numpy(array).cuda() for array in arrays), *options
    peers = {"all pairs": lambda: plain(*arguments)}
    return compare(name, lambda: ours(*arguments), peers, agree, device="cuda", target=2)


def cuda_iou() -> Rows:
    pair = _proposals(2000)[0], _proposals(2000, seed=1)[0]
    yield _cuda_row(IOU, lambda a, b: vl.box_iou(a, b, mode="bev"), plain_boxes.iou, _same_values, pair)


def cuda_nms() -> Rows:
    for limit in THRESHOLDS:
        yield _cuda_row(NMS.format(limit), vl.box_nms, plain_boxes.nms, _same_rows, _proposals(4096), limit)


def cuda_points() -> Rows:
    boxes = _proposals(200, 200)[0]
    for name, points in _clouds():
        yield _cuda_row(name, vl.points_in_boxes, plain_boxes.points_in_boxes, _same_boxes, (points, boxes))
