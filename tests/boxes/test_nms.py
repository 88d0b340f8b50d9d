import numpy as np
import pytest
import torch

import voxloom as vl
from tests.boxes import reference
from tests.boxes.reference import flat, put, random_boxes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def kept(device, boxes, scores, threshold, batch=None, **options):
    boxes, scores, batch = put(device, boxes, np.float32(scores), batch)
    rows = vl.box_nms(boxes, scores, threshold, batch=batch, **options)
    assert rows.dtype == torch.int64 and rows.device == boxes.device
    return rows.tolist()


@pytest.mark.parametrize(("mode", "threshold", "labels"), [("bev", 0.1, 0), ("3d", 0.0, 3)])
def test_the_kept_rows_equal_a_greedy_loops(device, interpreted, monkeypatch, mode, threshold, labels):
    if interpreted:
        for name, value in (("ROUND", 64), ("STEP", 32), ("SHARES", 2)):
            monkeypatch.setattr(f"voxloom.boxes.cuda.nms.{name}", value)
    rng, count = np.random.default_rng(0), 90 if interpreted else 330
    boxes, scores = random_boxes(count, rng, 15), rng.integers(0, 50, count)
    batch = rng.integers(-1, labels, count, np.int32) if labels else None
    expected = reference.nms(boxes, scores, threshold, batch, mode)
    assert kept(device, boxes, scores, threshold, batch, mode=mode) == expected


def test_a_removed_box_removes_nothing(device):
    boxes = flat(*[(x, 0, 4, 2, 0) for x in (2, 0, 1)])
    assert kept(device, boxes, [0.7, 0.9, 0.8], 0.5) == [1, 0]
    assert kept(device, boxes, [0.7, 0.9, 0.8], 0.6) == [1, 2, 0]  # an IoU equal to the threshold
    assert kept(device, boxes, [0.7, 0.9, 0.8], 0.5, [0, 0, 1]) == [1, 2, 0]
    assert kept(device, flat(*[(x, 0, 4, 2, 0) for x in range(70)]), [0] * 70, 0.5) == list(range(0, 70, 2))


def test_borderline_scores_boxes_and_thresholds(device, interpreted):
    equal = flat(*[(1, 2, 4, 2, 0.3)] * (5 if interpreted else 200))
    assert kept(device, equal, [1] * len(equal), 0.99) == [0]
    assert kept(device, equal[:4], [np.nan, -np.inf, 0, np.inf], 1) == [3, 2, 1, 0]
    assert kept(device, equal[:0], [], 0.5) == []
    touching = flat((0, 0, 4, 2, 0), (4, 0, 4, 2, np.pi), (-3.9, 0, 4, 2, 0), (np.nan, 0, 4, 2, 0), (0, 0, 0, 2, 0))
    assert kept(device, touching, [0] * 5, 0) == [0, 1, 3, 4]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_very_many_boxes_need_no_table_of_all_pairs(place):
    rng = np.random.default_rng(1)
    sites = np.repeat(np.indices((400, 250)).reshape(2, -1).T * 10, 2, 0)  # twins, which overlap only each other
    boxes, scores = np.tile(flat((0, 0, 4, 2, 0)), (200_000, 1)), rng.permutation(200_000)
    boxes[:, :2], boxes[:, 6] = sites, rng.uniform(0, 7, 200_000)
    winners = scores.reshape(-1, 2).argmax(1) + np.arange(0, 200_000, 2)
    assert kept(place, boxes, scores, 0.2) == winners[np.argsort(-scores[winners])].tolist()


@pytest.mark.parametrize(
    ("scores", "threshold", "message"),
    [
        (2, 0.5, "scores has 2 rows"),
        (3, 50, "threshold is 50"),
        (3, np.nan, "threshold is nan"),
        (3, "a", "one number"),
    ],
)
def test_bad_arguments_are_explained(scores, threshold, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vl.box_nms(np.ones((3, 7)), np.ones(scores), threshold)
