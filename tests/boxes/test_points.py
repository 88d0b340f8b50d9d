from math import inf, nan, pi

import numpy as np
import pytest
import torch

import voxloom as vl
from tests.boxes import reference
from tests.boxes.reference import flat, put, random_boxes
from voxloom.boxes import box_points, box_pool, sample_box_points

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture(params=["one cloud", "three clouds"])
def scene(request, device, interpreted, monkeypatch):
    """NumPy points and boxes, which box holds which point, and the tensors and labels to call with."""
    if interpreted:
        monkeypatch.setattr("voxloom.boxes.cuda.points.CHUNK", 256)
    rng, (size, count) = np.random.default_rng(0), (300, 35) if interpreted else (5000, 300)
    spread = count**0.5
    points, boxes = np.float32(rng.uniform(-1, 1, (size, 3)) * (spread, spread, 2)), random_boxes(count, rng, spread)
    labels = (
        (rng.integers(-1, 2, size, np.int8), rng.integers(-1, 2, count)) if "three" in request.param else (None, None)
    )
    options = dict(zip(("batch", "box_batch"), put(device, *labels)))
    return points, boxes, reference.inside(points, boxes, *labels), put(device, points, boxes), options


def test_points_are_found_as_shapely_finds_them(scene):
    *_, held, tensors, options = scene
    assert vl.points_in_boxes(*tensors, **options).tolist() == np.where(held.any(0), held.argmax(0), -1).tolist()
    found, lists = box_points(*tensors, **options), [np.flatnonzero(row) for row in held]
    assert found.indices.tolist() == np.concatenate(lists).tolist()
    assert found.splits.tolist() == [0, *held.sum(1).cumsum()]
    expected = [np.resize(rows if len(rows) else -1, 9).tolist() for rows in lists]
    assert sample_box_points(*tensors, 9, **options).tolist() == expected


@pytest.mark.parametrize(("reduce", "most"), [("max", None), ("mean", 2)])
def test_pooling_equals_a_loop_over_cells(scene, reduce, most):
    points, boxes, held, (p, b), options = scene
    grid, boxes, held, b = (2, 3, 1), boxes[:8], held[:8], b[:8]
    options["box_batch"] = None if options["batch"] is None else options["box_batch"][:8]
    features = torch.tensor(np.random.default_rng(1).normal(size=(len(points), 3)), device=p.device, requires_grad=True)
    expected = features.new_zeros((8, *grid, 3))
    for cell, rows in reference.cell_members(points, boxes, grid, held).items():
        expected[cell] = features[rows[:most]].amax(0) if reduce == "max" else features[rows[:most]].mean(0)
    pooled = box_pool(p, features, b, grid, reduce=reduce, max_points=most, **options)
    torch.testing.assert_close(pooled, expected)
    torch.testing.assert_close(*[torch.autograd.grad(y.square().sum(), features) for y in (pooled, expected)])


def test_faces_are_inside_and_what_is_not_finite_is_skipped(device):
    boxes = flat((0, 0, inf, 2, 0), (0, 0, 9, -1, 0), (0, 0, 9, 9, nan), (0, 0, 4, 2, pi / 2))
    points = np.float32([[1, 2, 0.5], [-1, 2, -0.5], [0, 0, 0], [1.001, 0, 0], [0, 0, 0.501], [nan, 0, 0], [0, inf, 0]])
    assert vl.points_in_boxes(*put(device, points, boxes)).tolist() == [3, 3, 3, -1, -1, -1, -1]
    far = np.array([[5e5 + 1.5, 4e6 + 1, 0], [5e5 + 1.5, 4e6 - 1, 0]]), flat((5e5, 4e6, 4, 2, pi / 6))
    assert vl.points_in_boxes(*put(device, *far)).tolist() == [0, -1]


@pytest.mark.parametrize(("size", "count"), [(0, 2), (3, 0), (3, 2)])
def test_nothing_in_any_box(device, size, count):
    points, boxes = put(device, np.full((size, 3), 9, np.float32), np.ones((count, 7), np.float32))
    assert vl.points_in_boxes(points, boxes).tolist() == [-1] * size
    assert box_points(points, boxes).splits.tolist() == [0] * (count + 1)
    assert sample_box_points(points, boxes, 2).tolist() == [[-1, -1]] * count
    assert torch.equal(box_pool(points, points, boxes, 2), points.new_zeros((count, 2, 2, 2, 3)))


def test_bad_arguments_are_explained():
    points, boxes = np.ones((4, 3)), np.ones((2, 7))
    with pytest.raises(ValueError, match="the points have a batch, but the boxes have none"):
        vl.points_in_boxes(points, boxes, batch=np.zeros(4, int))
    with pytest.raises(ValueError, match="box_batch has 4 rows"):
        vl.points_in_boxes(points, boxes, batch=np.zeros(4, int), box_batch=np.zeros(4, int))
    with pytest.raises(ValueError, match="features has 2 rows"):
        box_pool(points, boxes, boxes, 2)
    with pytest.raises(ValueError, match="16,000,000,000 entries"):
        box_pool(points, points, boxes, 2000)
