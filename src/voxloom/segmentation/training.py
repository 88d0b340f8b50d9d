"""Fits a model to labelled scans."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from voxloom.cloud import PointCloud, units
from voxloom.frameworks.checks import as_integer
from voxloom.segmentation.crops import Crops
from voxloom.segmentation.inputs import WIDTHS, gather_inputs
from voxloom.segmentation.labels import MAX_CLASSES, count_codes, labels_of
from voxloom.segmentation.model import Model, as_device, check_length
from voxloom.segmentation.model_file import Settings
from voxloom.segmentation.network import Network
from voxloom.segmentation.scan import Scan, as_cloud, converted
from voxloom.segmentation.spacing import choose_voxel_size

_CHANNELS = (16, 32, 48, 64)
_CROPS, _CROP_VOXELS = 2, 6000  # per step
_STEPS, _STEP_POINTS = 600, 100_000
_RATE, _DECAY, _WARMUP = 0.01, 0.05, 0.15
_BALANCE = 0.25


@torch.inference_mode(False)  # which also turns gradients on
def train(
    clouds: Iterable[PointCloud] | PointCloud,
    *,
    voxel_size: float | None = None,
    steps: int | None = None,
    shape_only: bool = False,
    seed: int = 0,
    device: Any = None,
    callback: Callable[[int, int, float], object] | None = None,
) -> Model:
    """Train a small `SparseUNet` to label points like those given.

    Args:
        clouds: One or more clouds with z up, each with whole numbers in a `label` or `classification`
            attribute, where 0 means unlabelled. They are read once, in order, so a generator will do.
            Withheld points are left out.
        voxel_size: A voxel's edge, in the unit of the first cloud's x and y. By default it suits its density.
        steps: Training steps, each on two crops of the clouds. By default more for more labels.
        shape_only: Ignore colour, intensity and returns, which are otherwise used if every cloud has them.
        seed: The same seed gives the same model on one machine.
        device: The PyTorch device to work on; by default the GPU if there is one.
        callback: Called after each step with its number from 1, the number of steps, and the loss.

    Raises:
        ValueError: If a cloud has no labelled point, or there are more than 256 classes.
    """
    check_length("train", "voxel_size", voxel_size)
    steps = None if steps is None else as_integer("train", "steps", steps, 1)
    seed, device = as_integer("train", "seed", seed, 0, 2**63 - 1), as_device("train", device)
    scans, settings, counts = _survey([clouds] if isinstance(clouds, PointCloud) else clouds, voxel_size, shape_only)
    steps = steps or round(_STEPS * min(max(math.sqrt(counts.sum() / _STEP_POINTS), 1), 10))
    crops = Crops(scans, settings, seed, device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Network(settings).to(device)
    network.calibrate(crops.sample())
    optimizer = torch.optim.AdamW(network.parameters(), _RATE, weight_decay=_DECAY, fused=True)
    # Rare classes count for more, though far from enough to make up for their rarity.
    weights = torch.tensor((counts / counts.max() + 1e-3) ** -_BALANCE, dtype=torch.float32, device=device)
    for step in range(steps):
        share = (step + 0.5) / steps
        optimizer.param_groups[0]["lr"] = _RATE * min(share / _WARMUP, 1) * (1 + math.cos(math.pi * share)) / 2
        points, features, targets = zip(*(crops.draw(_CROP_VOXELS, network.standardized) for _ in range(_CROPS)))
        batch = torch.cat([torch.full_like(part, number) for number, part in enumerate(targets)])
        logits, voxels = network(torch.cat(points), torch.cat(features), batch)
        loss = _loss(logits, voxels.inverse, torch.cat(targets), weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if callback is not None:
            callback(step + 1, steps, loss.item())
    return Model._of(settings, network)


def _loss(logits: torch.Tensor, inverse: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Cross-entropy against the shares of the labels in each voxel, so that dense places count no more than sparse."""
    voxels, classes = logits.shape
    counts = torch.bincount(inverse * (classes + 1) + targets + 1, minlength=voxels * (classes + 1))
    counts = counts.view(voxels, classes + 1)[:, 1:]
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1) * weights
    return -(shares * logits.log_softmax(1)).sum() / shares.sum()


def _survey(
    clouds: Iterable[PointCloud], voxel_size: float | None, shape_only: bool
) -> tuple[list[Scan], Settings, np.ndarray]:
    """Thin each cloud, and return them with the settings that suit them and the number of points in each class."""
    scans: list[Scan] = []
    unit, counts = None, Counter[int]()
    for number, given in enumerate(clouds):
        if not isinstance(given, PointCloud):
            raise TypeError(f"train: cloud {number} is of type {type(given).__name__}. Pass PointClouds with labels.")
        cloud = as_cloud("train", given)
        if (withheld := cloud.withheld()).any():
            cloud = cloud.select(~withheld)
        labels, stretch = labels_of(f"train: cloud {number}", cloud), units.axis_scale(cloud)
        if not labels[np.isfinite(cloud.points).all(1)].any():
            raise ValueError(f"train: cloud {number} has no finite point with a label other than 0. Leave it out.")
        points, unit = cloud.points if stretch[2] == 1 else cloud.points * stretch, unit or units.metres_per_unit(cloud)
        voxel_size = float(voxel_size or choose_voxel_size(points, unit))
        inputs = gather_inputs(cloud, () if shape_only else [*(scans[-1].inputs if scans else WIDTHS)])
        scans.append(Scan.labelled(points, converted(voxel_size, unit, cloud), inputs, labels))
        counts.update(count_codes(labels[labels != 0]))
        if len(counts) > MAX_CLASSES:
            raise ValueError(
                f"train: the labels have {len(counts):,} different values, and the limit is {MAX_CLASSES}. "
                "Give each point's class, not the number of its object."
            )
    if voxel_size is None or not scans:
        raise ValueError("train: there are no clouds. Pass at least one.")
    if len(counts) > 1 and all(np.ptp(scan.points, axis=0).max() < scan.size for scan in scans):
        raise ValueError(
            f"train: no cloud is wider than one voxel of size {voxel_size:g}, so the classes cannot be told apart. "
            "Pass a smaller voxel size, in the clouds' own unit."
        )
    classes = tuple(sorted(counts))
    settings = Settings(voxel_size, unit, classes, tuple(scans[-1].inputs), _CHANNELS)
    return scans, settings, np.array([counts[code] for code in classes])
