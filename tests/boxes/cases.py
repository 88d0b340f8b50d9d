"""The box functions' entries for the suite that every framework takes: the arguments of each `Case`."""

import numpy as np

import voxloom as vl
from tests.boxes import reference
from voxloom.boxes import box_pool, sample_box_points

_random = np.random.default_rng(0)
BOXES, OTHERS = reference.random_boxes(5, _random, 1.5), reference.random_boxes(5, _random, 1.5)
POINTS, FEATURES, SCORES = (np.float32(_random.normal(size=shape)) for shape in ((30, 3), (30, 2), 5))


def lowest_reference(points, boxes):
    held = reference.inside(points, boxes)
    return (np.where(held.any(0), held.argmax(0), -1),)


def sample_reference(points, boxes):
    lists = map(np.flatnonzero, reference.inside(points, boxes))
    return (np.array([np.resize(rows if len(rows) else -1, 3) for rows in lists]),)


def pool_reference(features, points, boxes):
    pooled = np.zeros((len(boxes), 2, 2, 2, 2))
    for cell, rows in reference.cell_members(points, boxes, (2, 2, 2), reference.inside(points, boxes)).items():
        pooled[cell] = features[rows].max(0)
    return (pooled,)


BOX_CASES = {
    "box_iou": (lambda a, b: (vl.box_iou(a, b),), lambda a, b: (reference.iou(a, b),), (BOXES, OTHERS[:4])),
    "box_iou_aligned": (
        lambda a, b: (vl.box_iou(a, b, mode="bev", aligned=True),),
        lambda a, b: (reference.iou(a, b, "bev").diagonal(),),
        (BOXES, OTHERS),
    ),
    "box_nms": (
        lambda boxes, scores: (vl.box_nms(boxes, scores, 0.1),),
        lambda boxes, scores: (np.array(reference.nms(boxes, scores, 0.1)),),
        (),
        (BOXES, SCORES),
    ),
    "points_in_boxes": (lambda *arrays: (vl.points_in_boxes(*arrays),), lowest_reference, (), (POINTS, BOXES)),
    "sample_box_points": (lambda *arrays: (sample_box_points(*arrays, 3),), sample_reference, (), (POINTS, BOXES)),
    "box_pool": (lambda f, p, boxes: (box_pool(p, f, boxes, 2),), pool_reference, (FEATURES,), (POINTS, BOXES)),
}
