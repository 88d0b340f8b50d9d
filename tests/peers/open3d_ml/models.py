"""Runs Open3D-ML's models for inference and a training step, and saves what they compute: models.py FILE MODEL ...

It knows nothing of the drop-in, so it runs both on Open3D's own operators and under the launcher.
"""

import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import open3d
import open3d.ml.torch as ml3d
import torch

from tests.peers.street import CARS, scan

sys.modules["tensorflow"] = None  # TensorBoard would load it, and it crashes a process that then loads Triton

# Each model's config, and the sizes in it that are cut down to save time.
CONFIGS = {
    "KPConv": ("kpconv_semantickitti", {"min_in_points": 1500, "max_in_points": 1500, "first_features_dim": 32}),
    "SparseConvUnet": ("sparseconvunet_scannet", {"multiplier": 4, "voxel_size": 0.1}),
    "PointPillars": ("pointpillars_kitti", {"backbone": {"layer_nums": [1, 1, 1]}, "head": {"score_thr": 0}}),
    "PointRCNN": (
        "pointrcnn_kitti",
        {
            "npoints": 4096,
            "rpn": {"head": {"nms_pre": 400, "nms_post": 32, "nms_post_val": 8}},
            "rcnn": {"target_head": {"roi_per_image": 8}},
        },
    ),
    "PVCNN": ("pvcnn_s3dis", {"num_points": 1024, "voxel_resolution_multiplier": 0.5}),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIDAR_TO_CAMERA = np.float32([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def merged(options, changes):
    return options | {key: merged(options[key], new) if type(new) is dict else new for key, new in changes.items()}


def build(config, changes):
    options = open3d.ml.utils.Config.load_from_file(str(Path(open3d.__file__).parent / f"_ml3d/configs/{config}.yml"))
    return getattr(ml3d.models, options.model.name)(**merged(options.model.to_dict(), changes), device=DEVICE, seed=0)


def batch_for(model, rows):
    """The scan, through the model's own preprocessing."""
    calib = {"world_cam": LIDAR_TO_CAMERA, "cam_img": np.eye(4, dtype=np.float32)}
    box = ml3d.datasets.utils.BEVBox3D
    cars = [box([x, y, z + h / 2], [w, h, length], yaw, "Car", -1, **calib) for x, y, z, length, w, h, yaw in CARS]
    data = {"point": rows, "label": 1 + (rows[:, 2] > -1.4), "calib": calib, "bounding_boxes": cars}
    if model.cfg.name != "PointPillars":
        data |= {"point": rows[:, :3], "feat": rows[:, 3:] if model.cfg.name == "KPFCNN" else rows[:, 1:]}
    data = model.preprocess(data, {"split": "validation"})
    if model.cfg.name == "KPFCNN":  # the order of subsampled points is not defined, and decides which ones are drawn
        order = np.lexsort(data["point"].round(3).T)
        data |= {name: data[name][order] for name in ("point", "feat", "label")}
        data["search_tree"] = type(data["search_tree"])(data["point"])
        model.trans_point_sampler = ml3d.datasets.SemSegRandomSampler.get_point_sampler()
    samples = [{"data": model.transform(dict(data), {"split": "training"}), "attr": {}}]
    if model.cfg.name == "PVCNN":
        return ml3d.dataloaders.DefaultBatcher().collate_fn(samples * 2)
    return ml3d.dataloaders.ConcatBatcher(DEVICE, model.cfg.name).collate_fn(samples)


def detect(model, batch):
    batch.to(DEVICE)
    with torch.no_grad():
        boxes = model.inference_end(model.eval()(batch), batch)[0]
    return np.array([box.to_xyzwhlr() for box in boxes]), sum(model.get_loss(model.train()(batch), batch).values())


def label(model, batch):
    inputs, seen = batch["data"], []
    if model.cfg.name == "KPFCNN":  # it upsamples from the first point of a list that has no set order
        model.encoder_blocks[-1].register_forward_hook(lambda module, inputs, output: seen.append(output.mean(0)))
    if model.cfg.name == "SparseConvUnet":
        inputs.to(DEVICE)
    with torch.no_grad():
        seen.append(model.eval()(inputs))
    criterion = SimpleNamespace(weighted_CrossEntropyLoss=torch.nn.CrossEntropyLoss())
    return seen[0].cpu().numpy(), model.get_loss(criterion, model.train()(inputs), batch, DEVICE)[0]


def run(config, changes, rows):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    model = build(config, changes).to(DEVICE)
    model.device = DEVICE
    output, loss = (detect if model.cfg.name.startswith("Point") else label)(model, batch_for(model, rows))
    loss.backward()
    norms = [weight.grad.norm().item() for weight in model.parameters() if weight.grad is not None and weight.ndim > 1]
    torch.optim.Adam(model.parameters()).step()
    return {"output": output, "loss": loss.item(), "gradients": np.array(norms)}


if __name__ == "__main__":
    results = {name: run(*CONFIGS[name], scan(5000, reach=20)) for name in sys.argv[2:]}
    torch.save(results | {"operators": ml3d.ops.__name__}, sys.argv[1])
