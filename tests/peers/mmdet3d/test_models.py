"""mmdetection3d's models, built from its own configs, where nothing was compiled."""

from pathlib import Path

import mmdet3d
import numpy as np
import pytest
import torch
from mmdet3d.registry import MODELS
from mmdet3d.structures import DepthInstance3DBoxes, Det3DDataSample, LiDARInstance3DBoxes, PointData
from mmdet3d.utils import register_all_modules
from mmengine import Config
from mmengine.optim import OptimWrapper
from mmengine.structures import InstanceData

from tests.boxes import reference
from tests.peers.street import CARS, scan

CONFIGS = Path(mmdet3d.__file__).parent / ".mim/configs"


def build(config, device):
    register_all_modules()
    return MODELS.build(Config.fromfile(CONFIGS / config).model).to(device)


def batch(points, kind=LiDARInstance3DBoxes, boxes=CARS):
    sample = Det3DDataSample(metainfo={"box_type_3d": kind})
    labels = torch.zeros(len(boxes), dtype=torch.int64)
    sample.gt_instances_3d = InstanceData(bboxes_3d=kind(boxes, box_dim=boxes.shape[1]), labels_3d=labels)
    sample.gt_pts_seg = PointData(pts_semantic_mask=torch.tensor(points[:, 2] > -1.4).long())
    return {"inputs": {"points": [torch.tensor(points)]}, "data_samples": [sample]}


def predict(model, data):
    with torch.no_grad():
        return model.eval().test_step(data)[0]


def assert_a_step_trains_every_layer(model, data):
    before = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.ndim > 1}
    losses = model.train().train_step(data, OptimWrapper(torch.optim.Adam(model.parameters(), 1e-4)))
    assert losses["loss"].isfinite() and all(weight.isfinite().all() for weight in model.parameters())
    untouched = [name for name, weight in before.items() if torch.equal(weight, model.get_parameter(name))]
    assert [name for name in untouched if "task_heads" not in name] == []  # CenterPoint's, for classes not present


@pytest.mark.parametrize(
    ("config", "columns", "threshold"),
    [
        ("pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-car.py", 4, 0.01),
        ("second/second_hv_secfpn_8xb6-80e_kitti-3d-car.py", 4, 0.01),
        ("centerpoint/centerpoint_voxel01_second_secfpn_8xb4-cyclic-20e_nus-3d.py", 5, 0.2),
    ],
    ids=["PointPillars", "SECOND", "CenterPoint"],
)
def test_voxel_detectors(device, config, columns, threshold):
    model = build(config, device)
    points, with_speeds = np.pad(scan(8000), [(0, 0), (0, columns - 4)]), np.pad(CARS, [(0, 0), (0, 2 * (columns - 4))])
    assert_a_step_trains_every_layer(model, batch(points, boxes=with_speeds))
    found = predict(model, batch(points)).pred_instances_3d
    boxes = found.bboxes_3d.tensor[found.labels_3d == found.labels_3d.mode().values, :7].cpu().numpy()
    assert len(boxes) > 1 and np.triu(reference.iou(boxes, boxes, "bev"), 1).max() <= threshold + 1e-4


def test_votenet(device):
    model, points = build("votenet/votenet_8xb16_sunrgbd-3d.py", device), scan(4000, reach=18)
    assert_a_step_trains_every_layer(model, batch(points, DepthInstance3DBoxes))
    boxes = predict(model, batch(points, DepthInstance3DBoxes)).pred_instances_3d.bboxes_3d
    centred = torch.cat([boxes.gravity_center, boxes.tensor[:, 3:]], 1).cpu().numpy()
    assert len(boxes) and reference.inside(points[:, :3], centred).sum(1).min() > 5  # it drops emptier boxes


def test_pointnet2(device):
    model = build("pointnet2/pointnet2_ssg_2xb16-cosine-200e_scannet-seg-xyz-only.py", device)
    points = scan(4000, reach=10)[:, :3] / np.float32([10, 10, 1])  # shrunk, so that few windows slide over it
    assert_a_step_trains_every_layer(model, batch(points))
    labels = predict(model, batch(points)).pred_pts_seg.pts_semantic_mask
    assert labels.shape == (len(points),) and labels.min() >= 0 and labels.max() < 20
