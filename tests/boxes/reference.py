"""Boxes as shapely's polygons, and plain loops over them."""

import numpy as np
import shapely
import torch
from shapely import affinity


def put(device, *arrays):
    return [None if array is None else torch.tensor(np.asarray(array), device=device) for array in arrays]


def flat(*footprints, dtype=np.float32):
    """Boxes of height 1, from (x, y, length, width, yaw)."""
    return np.array([(x, y, 0, length, width, 1, yaw) for x, y, length, width, yaw in footprints], dtype).reshape(-1, 7)


def random_boxes(count, rng, spread=4.0, dtype=np.float32):
    centres, sizes = rng.uniform(-1, 1, (count, 3)) * (spread, spread, 1), rng.uniform(0.5, 4, (count, 3))
    return np.column_stack([centres, sizes, rng.uniform(-7, 7, count)]).astype(dtype)


def footprint(box):
    x, y, _, length, width, _, yaw = map(float, box)
    upright = shapely.box(-length / 2, -width / 2, length / 2, width / 2)
    return affinity.translate(affinity.rotate(upright, yaw, (0, 0), use_radians=True), x, y)


def overlap(a, b, mode="3d"):
    a, b = np.float64(a), np.float64(b)
    areas = shapely.area(shapely.intersection([[footprint(box)] for box in a], [footprint(box) for box in b]))
    tops = np.minimum.outer(a[:, 2] + a[:, 5] / 2, b[:, 2] + b[:, 5] / 2)
    bottoms = np.maximum.outer(a[:, 2] - a[:, 5] / 2, b[:, 2] - b[:, 5] / 2)
    return areas if mode == "bev" else areas * (tops - bottoms).clip(0)


def iou(a, b, mode="3d"):
    sizes = [np.float64(boxes)[:, 3 : 5 if mode == "bev" else 6].prod(1) for boxes in (a, b)]
    shared = overlap(a, b, mode)
    return shared / (np.add.outer(*sizes) - shared)


def nms(boxes, scores, threshold, batch=None, mode="bev"):
    removes, kept = iou(boxes, boxes, mode) > threshold, []
    for row in sorted(range(len(boxes)), key=lambda row: -scores[row]):
        if not any(removes[better, row] and (batch is None or batch[better] == batch[row]) for better in kept):
            kept.append(row)
    return kept


def inside(points, boxes, batch=None, box_batch=None):
    """(M, N): whether each box holds each point."""
    x, y, z = np.float64(points).T
    held = np.array([shapely.intersects_xy(footprint(box), x, y) & (abs(z - box[2]) <= box[5] / 2) for box in boxes])
    return held if batch is None else held & np.equal.outer(box_batch, batch)


def cell_members(points, boxes, grid, held):
    """The rows in each (box, x, y, z) cell that has any."""
    members = {}
    for box, row in np.argwhere(held):
        offset, size = np.float64(points[row]) - boxes[box, :3], boxes[box, 3:6]
        turned = complex(*offset[:2]) * np.exp(-1j * float(boxes[box, 6]))
        cell = np.floor((np.array([turned.real, turned.imag, offset[2]]) / size + 0.5) * grid)
        members.setdefault((box, *cell.clip(0, np.subtract(grid, 1)).astype(int)), []).append(row)
    return members
