from math import inf, nan, pi

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import voxloom as vl
from tests.boxes import reference
from tests.boxes.reference import flat, put, random_boxes
from voxloom.boxes import box_overlap

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
CAR = (12.3, -4.7, 4.6, 1.9, 0.83)
HARD = [
    (CAR, CAR, 1),
    (CAR, (12.3, -4.7, 4.6, 1.9, 0.83 + pi), 1),
    (CAR, (12.3, -4.7, 1.9, 4.6, 0.83 + pi / 2), 1),
    ((0, 0, 4, 2, 0.7), (0, 0, 4.1, 2, 0.7), 0.975610),
    ((1000, 800, 12, 48, 0.96), (1016, 812, 11, 43, 0.98), 0),
    ((0, 0, 4, 2, 0), (4, 1, 4, 2, 0), 0),
    ((0, 0, 4, 2, pi / 2), (2, 1, 4, 2, -pi / 2), 0),
    ((0, 0, 2, 2, 0), (0, 0, 2, 2, pi / 4), 0.707107),
    ((0, 0, 1e-6, 2000, 1.8), (0, 0, 1e-6, 2000, 1.8), 1),
    ((0, 0, 4, 2, pi / 6), (1, 1, 4, 2, 0), 0.302012),
    ((0, 0, 4, 2, -pi / 6), (1, 1, 4, 2, 0), 0.193858),
    ((0, 0, 4e-3, 2e-3, pi / 6), (1e-3, 1e-3, 4e-3, 2e-3, 0), 0.302012),
]
UNSOUND = [
    (0, 0, 0, 2, 0.3),
    (0, 0, -4, 2, 0),
    (0, 0, -4, -2, 0),
    (nan, 0, 4, 2, 0),
    (0, 0, inf, 2, 0),
    (0, 0, 4, 2, inf),
]


@pytest.mark.parametrize(("mode", "dtype", "tolerance"), [("3d", np.float32, 2e-6), ("bev", np.float64, 1e-12)])
def test_overlaps_equal_shapelys(device, interpreted, mode, dtype, tolerance):
    rng = np.random.default_rng(0)
    count, spread = (40, 15) if interpreted else (300, 6)
    a, b = random_boxes(40, rng, spread, dtype), random_boxes(count, rng, spread, dtype)
    (first, second), expected = put(device, a, b), reference.iou(a, b, mode)
    found = vl.box_iou(first, second, mode=mode).cpu().numpy()
    assert found.dtype == dtype and ((found == 0) == (expected == 0)).all()
    assert_allclose(found, expected, atol=tolerance)
    assert_allclose(box_overlap(first, second, mode=mode).cpu(), reference.overlap(a, b, mode), atol=20 * tolerance)
    assert_allclose(vl.box_iou(first, second[:40], mode=mode, aligned=True).cpu(), expected.diagonal(), atol=tolerance)


def test_boxes_on_a_lattice_share_edges_and_corners(device):
    rng = np.random.default_rng(1)
    boxes = np.column_stack(
        [rng.integers(0, 3, (30, 3)), rng.integers(1, 5, (30, 3)), rng.integers(-4, 5, 30) * pi / 4]
    )
    expected = reference.iou(boxes, boxes + rng.normal(0, 1e-8, boxes.shape))  # shapely trips on edges that coincide
    pairs = np.float32(boxes)[np.indices((30, 30)).reshape(2, -1)]
    assert_allclose(vl.box_iou(*put(device, *pairs), aligned=True).cpu(), expected.ravel(), atol=3e-6)


def test_hard_pairs(device):
    a, b, expected = zip(*HARD)
    for pair in ((a, b), (b, a)):
        found = vl.box_iou(*put(device, flat(*pair[0]), flat(*pair[1])), aligned=True).cpu().numpy()
        assert_allclose(found, expected, rtol=1e-5)
        assert found.max() <= 1
    needle = flat((0, 0, 1e-6, 2000, 1.8), (1, 1, 300, 300, 0.1))
    assert all(0 <= value <= 1e-6 for value in vl.box_iou(*put(device, needle, needle[::-1].copy()), aligned=True))
    far = flat((5e5, 4e6, 4, 2, pi / 6), (5e5 + 1, 4e6 + 1, 4, 2, 0), dtype=np.float64)
    assert vl.box_iou(*put(device, far, far))[0, 1].item() == pytest.approx(0.302012, abs=1e-6)


def test_unsound_boxes_overlap_nothing_and_have_no_gradient(device):
    a, b = (boxes.requires_grad_() for boxes in put(device, flat(*UNSOUND), flat((0, 0, 4, 2, 0), *UNSOUND)))
    values = vl.box_iou(a, b)
    assert not any(array.any() for array in (values, *torch.autograd.grad(values.sum(), (a, b))))


def test_footprints_ignore_z_and_height(device):
    a, b = put(device, np.float32([[0, 0, nan, 4, 2, 0, 0]]), np.float32([[1, 0, 9, 4, 2, -1, 0]]))
    value = vl.box_iou(a.requires_grad_(), b, mode="bev")
    assert value.item() == pytest.approx(0.6)
    assert torch.autograd.grad(value, a)[0][0, [0, 2, 5]].tolist() == pytest.approx([0.32, 0, 0])


@pytest.mark.parametrize("function", [vl.box_iou, box_overlap])
@pytest.mark.parametrize(("mode", "aligned"), [("3d", False), ("bev", False), ("3d", True)])
def test_derivatives_equal_differences(function, mode, aligned):
    rng = np.random.default_rng(2)
    pair = [torch.tensor(random_boxes(4, rng, 1.5, np.float64), requires_grad=True) for _ in range(2)]

    def call(a, b):
        return function(a, b, mode=mode, aligned=aligned)

    assert torch.autograd.gradcheck(call, pair, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, pair, fast_mode=True)


def test_a_matrix_has_the_gradients_of_its_pairs(device):
    rng = np.random.default_rng(4)
    a, b = (boxes.requires_grad_() for boxes in put(device, random_boxes(5, rng), random_boxes(7, rng)))
    rows, columns, seed = put(device, *np.indices((5, 7)), np.float32(rng.integers(-1, 3, (5, 7))))
    pairs = vl.box_iou(a[rows.ravel()], b[columns.ravel()], aligned=True).view(5, 7)
    torch.testing.assert_close(*[torch.autograd.grad(values, (a, b), seed) for values in (vl.box_iou(a, b), pairs)])


def test_equal_boxes_are_a_stationary_point(device):
    a, b = put(device, *[random_boxes(20, np.random.default_rng(3))] * 2)
    (gradient,) = torch.autograd.grad(vl.box_iou(a.requires_grad_(), b, aligned=True).sum(), a)
    assert gradient.abs().max() < 1e-5


def test_types_and_empty_sets(device):
    (boxes,) = put(device, flat((0, 0, 4, 2, 0), (1, 0, 4, 2, 0)))
    assert vl.box_iou(boxes.half(), boxes.half()).dtype == torch.float16
    assert vl.box_iou(boxes, boxes.double()).dtype == torch.float64
    assert vl.box_iou(boxes[:0], boxes).shape == (0, 2) and vl.box_iou(boxes, boxes[:0]).shape == (2, 0)


def test_bad_arguments_are_explained():
    boxes = np.ones((50_000, 7))
    with pytest.raises(ValueError, match=r"shape \(2, 5\)"):
        vl.box_iou(boxes[:2, :5], boxes)
    with pytest.raises(ValueError, match="b has 3 rows, but a has 2"):
        vl.box_iou(boxes[:2], boxes[:3], aligned=True)
    with pytest.raises(ValueError, match="mode is '2d'"):
        vl.box_iou(boxes, boxes, mode="2d")
    with pytest.raises(ValueError, match="50,000 by 50,000 boxes"):
        vl.box_iou(boxes, boxes)
