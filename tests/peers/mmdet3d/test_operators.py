"""mmcv's own Python on voxloom's `mmcv._ext`, against shapely, dense convolution and plain indexing."""

import numpy as np
import pytest
import torch
from mmcv import ops
from torch.nn import functional
from torch.testing import assert_close

from tests.boxes import reference
from tests.boxes.reference import put, random_boxes

FOOTPRINT = [0, 1, 3, 4, 6]


def agree(ours, expected, *leaves):
    """In value, and in the gradient of each leaf."""
    assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradient = torch.randn_like(expected)
    assert_close(
        *(torch.autograd.grad(y, leaves, gradient, retain_graph=True) for y in (ours, expected)), atol=1e-4, rtol=1e-4
    )


def from_bottom(boxes):
    return boxes - np.eye(7, dtype=boxes.dtype)[2] * boxes[..., 5:6] / 2


def test_overlaps(device):
    a, b = (random_boxes(12, np.random.default_rng(seed), 2) for seed in range(2))
    x, y = put(device, a, b)
    flat, bev, shared = (x[:, FOOTPRINT], y[:, FOOTPRINT]), reference.iou(a, b, "bev"), reference.overlap(a, b, "bev")
    for found, expected in [
        (ops.boxes_overlap_bev(x, y), shared),
        (ops.boxes_iou3d(x, y), reference.iou(a, b)),
        (ops.box_iou_rotated(*flat), bev),
        (ops.box_iou_rotated(*flat, "iof"), shared / (a[:, 3:4] * a[:, 4:5])),
        (ops.box_iou_rotated(*flat, "iof", aligned=True), shared.diagonal() / (a[:, 3] * a[:, 4])),
        (ops.box_iou_rotated(flat[0][:0], flat[1]), bev[:0]),
        (ops.diff_iou_rotated_3d(x[None], y[None])[0], reference.iou(a, b).diagonal()),
        (ops.diff_iou_rotated_3d(x[None], x[None])[0], np.ones(12)),
    ]:
        np.testing.assert_allclose(found.cpu(), expected, atol=1e-4)


def test_suppression(device):
    rng = np.random.default_rng(0)
    boxes, scores = random_boxes(40, rng), rng.random(40, np.float32)
    upright = boxes * np.float32([1, 1, 1, 1, 1, 1, 0])
    x, s = put(device, boxes, scores)
    corners = torch.cat([x[:, :2] - x[:, 3:5] / 2, x[:, :2] + x[:, 3:5] / 2], 1)
    for kept, compared in [
        (ops.nms3d(x, s, 0.2), boxes),
        (ops.nms_rotated(x[:, FOOTPRINT], s, 0.2)[1], boxes),
        (ops.nms3d_normal(x, s, 0.2), upright),
        (ops.nms(corners, s, 0.2)[1], upright),
        (ops.nms(corners, s, 0.2, offset=1)[1], upright + np.float32([0, 0, 0, 1, 1, 0, 0])),
    ]:
        assert kept.tolist() == reference.nms(compared, scores, 0.2)


def test_points_in_boxes(device):
    rng = np.random.default_rng(0)
    boxes, points = random_boxes(10, rng, 2).reshape(2, 5, 7), rng.uniform(-3, 3, (2, 80, 3)).astype(np.float32)
    held = np.stack([reference.inside(*item).T for item in zip(points, boxes)])
    arguments = put(device, points, from_bottom(boxes))
    assert ops.points_in_boxes_all(*arguments).tolist() == ops.points_in_boxes_cpu(*arguments).tolist() == held.tolist()
    assert ops.points_in_boxes_part(*arguments).tolist() == np.where(held.any(2), held.argmax(2), -1).tolist()
    top_bottom_and_sides = np.float32([[[0, 0, 1], [0, 0, 0], [2, 0, 0.5], [0, 1, 0.5], [1.9999, 0, 0.5]]])
    found = ops.points_in_boxes_part(*put(device, top_bottom_and_sides, np.float32([[[0] * 7, [0, 0, 0, 4, 2, 1, 0]]])))
    assert found.tolist() == [[1, 1, -1, -1, 1]]


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_pooling_in_boxes(device, mode):
    rng = np.random.default_rng(0)
    boxes, points = random_boxes(4, rng, 2), rng.uniform(-3, 3, (300, 3)).astype(np.float32)
    (p, rois), held = put(device, points, from_bottom(boxes)), reference.inside(points, boxes)
    features, expected = torch.randn(300, 2, device=device, requires_grad=True), p.new_zeros(4, 2, 3, 2, 2)
    for cell, rows in reference.cell_members(points, boxes, (2, 3, 2), held).items():
        expected[cell] = features[rows].amax(0) if mode == "max" else features[rows].mean(0)
    agree(ops.RoIAwarePool3d((2, 3, 2), mode=mode)(rois, p, features), expected, features)
    pooled, empty = ops.RoIPointPool3d(30)(p[None], features[None], rois[None])
    rows = np.stack([np.resize(np.flatnonzero(inside), 30) for inside in held])
    assert not empty.any() and torch.equal(pooled[0], torch.cat([p, features], 1)[rows])


def test_voxelising(device):
    points = torch.tensor([[1.5, 0, 0, 1], [0.5, 1, 0, 2], [9, 0, 0, 3], [1.2, 0, 0, 4], [1.1, 0, 0, 5]], device=device)
    voxels, coors, counts = ops.Voxelization([1, 1, 1], [0, 0, 0, 2, 2, 1], 2)(points)
    assert voxels[..., 3].tolist() == [[1, 4], [2, 0]] and counts.tolist() == [2, 1]
    assert coors.tolist() == [[0, 0, 1], [0, 1, 0]]
    coors = ops.Voxelization([1, 1, 1], [0, 0, 0, 2, 2, 1], -1)(points)
    assert coors.tolist() == [[0, 0, 1], [0, 1, 0], [-1, -1, -1], [0, 0, 1], [0, 0, 1]]
    x = torch.randn(5, 3, device=device, requires_grad=True)
    for average, merged in (True, x[[0, 3, 4]].mean(0)), (False, x[[0, 3, 4]].amax(0)):
        agree(ops.DynamicScatter(None, None, average)(x, coors)[0], torch.stack([merged, x[1]]), x)


def test_searches(device):
    points, centres = torch.rand(2, 50, 3, device=device), torch.rand(2, 7, 3, device=device)
    distances = (centres[:, :, None] - points[:, None]).norm(dim=3)
    nearest = distances.topk(3, largest=False)
    assert_close(ops.three_nn(centres, points), (nearest.values, nearest.indices.int()))
    assert ops.knn(3, points, centres).tolist() == nearest.indices.mT.tolist()
    first_two = (distances < 0.6).byte().argsort(dim=2, descending=True, stable=True)[..., :2]
    assert ops.ball_query(0, 0.6, 2, points, centres).tolist() == first_two.tolist()
    counts = [torch.tensor([size] * 2, device=device).int() for size in (50, 7)]
    stacked = ops.ball_query(0, 0.6, 2, points.flatten(0, 1), centres.flatten(0, 1), *counts)
    assert stacked.tolist() == first_two.flatten(0, 1).tolist()
    apart = torch.cdist(points, points)
    for chosen in ops.furthest_point_sample(points, 2), ops.furthest_point_sample_with_dist(apart, 2):
        assert chosen.tolist() == [[0, row] for row in apart[:, 0].argmax(1).tolist()]


def test_searches_among_wider_points(device, monkeypatch):
    monkeypatch.setattr("voxloom.compat.extensions.mmcv.knn._DISTANCES_AT_ONCE", 200)
    points, centres = torch.rand(2, 30, 5, device=device), torch.rand(2, 7, 5, device=device)
    distances, indices = (centres[:, :, None] - points[:, None]).norm(dim=3).sort()
    assert_close(ops.three_nn(centres, points), (distances[..., :3], indices[..., :3].int()))
    assert ops.knn(32, points.mT, centres.mT, True).tolist() == functional.pad(indices, (0, 2)).mT.tolist()


def test_gathers(device):
    features, weight = torch.randn(2, 4, 9, device=device, requires_grad=True), torch.rand(2, 5, 3, device=device)
    indices = torch.randint(9, (2, 5, 3), device=device).int()
    grouped = torch.stack([item[:, rows] for item, rows in zip(features, indices)])
    agree(ops.grouping_operation(features, indices), grouped, features)
    agree(ops.gather_points(features, indices[..., 0].contiguous()), grouped[..., 0], features)
    agree(ops.three_interpolate(features, indices, weight), (grouped * weight[:, None]).sum(3), features)
    counts = [torch.tensor([size] * 2, device=device).int() for size in (9, 5)]
    stacked = ops.grouping_operation(features.mT.flatten(0, 1), indices.flatten(0, 1), *counts)
    agree(stacked, grouped.transpose(1, 2).flatten(0, 1), features)


def test_assigning_scores(device):
    shapes = (2, 5, 3, 4), (2, 9, 4, 6), (2, 9, 4, 6)
    scores, points, centres = leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    indices, items = torch.randint(9, (2, 5, 3), device=device), torch.arange(2, device=device)[:, None, None]
    indices[0, 1, 2] = -1
    differences = (points[items, indices] - centres[items, indices[..., :1]]) * (indices >= 0)[..., None, None]
    expected = torch.einsum("bnkm,bnkmo->bonk", scores, differences)
    agree(ops.assign_score_withk(scores, points, centres, indices), expected, *leaves)


def test_losses(device):
    logits, target = torch.randn(9, 3, device=device, requires_grad=True), torch.randint(4, (9,), device=device)
    wanted, p = functional.one_hot(target, 4)[:, :3].float(), logits.sigmoid()
    scale = wanted * 0.25 * (1 - p) ** 2 + (1 - wanted) * 0.75 * p**2
    expected = scale * functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    agree(ops.sigmoid_focal_loss(logits, target, 2.0, 0.25, None, "none"), expected, logits)
    a, b = (torch.randn(2, size, 2, device=device, requires_grad=True) for size in (5, 7))
    squared = (a[:, :, None] - b[:, None]).square().sum(3)
    agree(torch.cat(ops.chamfer_distance(a, b)[:2], 1), torch.cat([squared.amin(2), squared.amin(1)], 1), a, b)


def test_sparse_layers_equal_dense_ones(device):
    occupied = torch.rand(2, 1, 6, 7, 8, device=device) < 0.3
    indices = occupied[:, 0].nonzero().int()[torch.randperm(occupied.sum())]
    features = torch.randn(len(indices), 3, device=device, requires_grad=True)
    x = ops.SparseConvTensor(features, indices, [6, 7, 8], 2)

    def check(layer, source, dense, axes=None, **window):
        y, weights = layer.to(device)(source), list(layer.parameters())
        with torch.backends.cudnn.flags(enabled=False):
            expected = dense(source.dense(), *(weight.permute(*axes, 0, 1, 2) for weight in weights), **window)
            agree(y.features, expected.movedim(1, 4)[y.indices.unbind(1)], features, *weights)
        return y, expected

    check(ops.SubMConv3d(3, 4, 3, bias=False), x, functional.conv3d, (4, 3), padding=1)
    window = {"stride": 2, "padding": 1}
    down = ops.SparseConv3d(3, 4, 3, bias=False, indice_key="down", **window)
    coarse, expected = check(down, x, functional.conv3d, (4, 3), **window)
    assert len(coarse.indices) == expected.any(1).sum()
    up = functional.conv_transpose3d
    check(ops.SparseInverseConv3d(4, 2, 3, "down", False), coarse, up, (3, 4), output_padding=(1, 0, 1), **window)
    check(ops.SparseConvTranspose3d(3, 2, 3, bias=False, **window), x, up, (3, 4), **window)
    check(ops.SparseMaxPool3d(2, 2), x, lambda dense: functional.max_pool3d(dense, 2).relu())


def test_an_image_operator_imports_and_says_what_it_is():
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.roi_align_forward"):
        ops.roi_align(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5), 2)
