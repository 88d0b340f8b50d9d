"""OpenPCDet's modules for boxes and grids, called as its Python calls them, against loops."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.boxes import reference
from tests.boxes.reference import flat, put, random_boxes
from voxloom.compat.extensions.openpcdet import (
    bev_pool_ext,
    ingroup_inds_cuda,
    iou3d_nms_cuda,
    roiaware_pool3d_cuda,
    roipoint_pool3d_cuda,
)

RNG = np.random.default_rng(0)
BOXES = random_boxes(12, RNG, 3)
BOXES[5, 0] = 50  # holds nothing
POINTS, FEATURES = np.float32(RNG.uniform(-3, 3, (200, 3))), np.float32(RNG.normal(size=(200, 4)))
HELD = reference.inside(POINTS, BOXES)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Not Triton's interpreter: the native operators' tests run the kernels there."""
    return request.param


def test_a_checkout_that_was_never_built_imports(tmp_path):
    names = ["bev_pool_ext", "ingroup_inds_cuda", "iou3d_nms_cuda", "pointnet2_batch_cuda", "pointnet2_stack_cuda"]
    names += ["roiaware_pool3d_cuda", "roipoint_pool3d_cuda"]
    (tmp_path / "pcdet").mkdir()
    (tmp_path / "pcdet/__init__.py").write_text(f"from .version import __version__\nfrom . import {', '.join(names)}")
    (tmp_path / "run.py").write_text("import pcdet; print(pcdet.__version__, pcdet.iou3d_nms_cuda.nms_gpu.__name__)")
    command = [sys.executable, "-m", "voxloom.compat", "openpcdet", str(tmp_path / "run.py")]
    assert subprocess.check_output(command, text=True).split() == ["0.6.0", "nms_gpu"]


@pytest.mark.parametrize(
    ("name", "function", "aligned"),
    [
        ("boxes_overlap_bev_gpu", reference.overlap, False),
        ("boxes_aligned_overlap_bev_gpu", reference.overlap, True),
        ("paired_boxes_overlap_bev_gpu", reference.overlap, True),
        ("boxes_iou_bev_gpu", reference.iou, False),
        ("boxes_iou_bev_cpu", reference.iou, False),
        ("boxes_aligned_iou_bev_cpu", reference.iou, True),
    ],
)
def test_overlaps_of_footprints(device, name, function, aligned):
    a, b, out = put(device, BOXES[:6], BOXES[6:], np.full((6, 1 if aligned else 6), np.nan, np.float32))
    getattr(iou3d_nms_cuda, name)(a.requires_grad_(), b, out)
    expected = function(BOXES[:6], BOXES[6:], "bev")
    assert not out.requires_grad
    assert_allclose(out.cpu(), expected.diagonal()[:, None] if aligned else expected, atol=1e-5)


@pytest.mark.parametrize(("name", "turn"), [("nms_gpu", 1), ("nms_normal_gpu", 0)])
def test_suppression_fills_a_list_on_the_host(device, name, turn):
    keep = torch.full((12,), -1)
    count = getattr(iou3d_nms_cuda, name)(*put(device, BOXES), keep, 0.1)
    assert keep[:count].tolist() == reference.nms(BOXES * (1, 1, 1, 1, 1, 1, turn), -np.arange(12), 0.1)


def test_points_in_boxes(device):
    boxes, points, out = put(device, BOXES.reshape(2, 6, 7), POINTS.reshape(2, 100, 3), np.zeros((2, 100), np.int32))
    roiaware_pool3d_cuda.points_in_boxes_gpu(boxes, points, out)
    items = HELD[:6, :100], HELD[6:, 100:]
    assert out.tolist() == [np.where(held.any(0), held.argmax(0), -1).tolist() for held in items]
    table = torch.full((12, 200), 7, dtype=torch.int32)
    roiaware_pool3d_cuda.points_in_boxes_cpu(torch.tensor(BOXES), torch.tensor(POINTS), table)
    assert (table.numpy() == reference.inside(POINTS, BOXES + np.array([0, 0, 0, 0.02, 0.02, 0, 0]))).all()


def test_margins_widen_the_footprint_only():
    box = torch.tensor(flat((0, 0, 4, 2, 0)))
    points = torch.tensor([[2.000005, 0, 0.5], [0, 1.00002, 0], [2.009, 0, 0], [2.011, 0, 0], [0, 0, 0.500005]])
    first, table = torch.zeros((2, 1, 5), dtype=torch.int32)
    roiaware_pool3d_cuda.points_in_boxes_gpu(box[None], points[None], first)
    roiaware_pool3d_cuda.points_in_boxes_cpu(box, points, table)
    assert (first.tolist(), table.tolist()) == ([[0, -1, -1, -1, -1]], [[1, 1, 1, 0, 0]])


@pytest.mark.parametrize("method", [0, 1], ids=["max", "mean"])
def test_roi_aware_pooling_keeps_one_point_less_than_its_table_holds(device, method):
    shape = (12, 2, 1, 2)
    seed = np.float32(np.random.default_rng(1).normal(size=(*shape, 4)))
    values, gradient, lists = np.zeros((*shape, 4)), np.zeros((200, 4)), np.zeros((*shape, 3), np.int32)
    for cell, rows in reference.cell_members(POINTS, BOXES, shape[1:], HELD).items():
        rows = np.array(rows[:2])
        lists[cell][: len(rows) + 1] = len(rows), *rows
        if method == 0:
            values[cell] = FEATURES[rows].max(0)
            gradient[rows[FEATURES[rows].argmax(0)], range(4)] += seed[cell]
        else:
            values[cell] = FEATURES[rows].mean(0)
            gradient[rows] += seed[cell] / len(rows)
    argmax, table, pooled, grad_in = put(device, np.int32(0 * seed), 0 * lists, 0 * seed, 0 * FEATURES)
    roiaware_pool3d_cuda.forward(*put(device, BOXES, POINTS, FEATURES), argmax, table, pooled, method)
    roiaware_pool3d_cuda.backward(table, argmax, *put(device, seed), grad_in, method)
    assert table.tolist() == lists.tolist()
    assert_allclose(pooled.cpu(), values, atol=1e-6)
    assert_allclose(grad_in.cpu(), gradient, atol=1e-6)


def test_roi_point_pooling_repeats_points_and_flags_empty_boxes(device):
    pooled, empty = put(device, np.zeros((2, 6, 5, 7), np.float32), np.zeros((2, 6), np.int32))
    arrays = POINTS.reshape(2, 100, 3), BOXES.reshape(2, 6, 7), FEATURES.reshape(2, 100, 4)
    roipoint_pool3d_cuda.forward(*put(device, *arrays), pooled, empty)
    for item, box in np.ndindex(2, 6):
        rows = [row for row in range(100 * item, 100 * item + 100) if HELD[6 * item + box, row]]
        expected = np.hstack([POINTS, FEATURES])[np.resize(rows, 5)] if rows else 0
        assert empty[item, box] == (not rows)
        assert_allclose(pooled[item, box].cpu(), expected)


def test_members_of_groups_are_numbered_in_order(device):
    groups, out = put(device, [5, 0, 5, 5, 2, 0], [-1] * 6)
    ingroup_inds_cuda.forward(groups, out)
    assert out.tolist() == [0, 0, 1, 2, 0, 1]


def test_bev_pooling(device):
    cells = np.int32([[0, 3, 1, 0], [0, 3, 1, 0], [1, 0, 0, 1], [2, 1, 1, 1], [2, 1, 1, 1]])
    x, coords, *runs = put(device, FEATURES[:5], cells, np.int32([2, 1, 2]), np.int32([0, 2, 3]))
    expected = np.zeros((2, 2, 3, 4, 4))
    for (h, w, d, b), row in zip(cells, FEATURES):
        expected[b, d, h, w] += row
    out = bev_pool_ext.bev_pool_forward(x, coords, *runs, 2, torch.tensor(2), 3, 4)
    assert_allclose(out.cpu(), expected, atol=1e-6)
    gradient = bev_pool_ext.bev_pool_backward(out, coords, *runs, 2, 2, 3, 4)
    assert_allclose(gradient.cpu(), [expected[b, d, h, w] for h, w, d, b in cells], atol=1e-6)
    with pytest.raises(ValueError, match="Drop the points outside"):
        bev_pool_ext.bev_pool_forward(x, coords, *runs, 2, 2, 3, 3)
