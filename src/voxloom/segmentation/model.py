"""A trained labeller, and how it works through a cloud."""

import copy
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from voxloom.frameworks.checks import as_integer
from voxloom.neighbors import interpolate
from voxloom.segmentation.features import MARGIN
from voxloom.segmentation.inputs import gather_inputs
from voxloom.segmentation.model_file import Settings, damaged, read_model, write_model
from voxloom.segmentation.network import Network
from voxloom.segmentation.scan import Scan, as_cloud, converted, unit_of
from voxloom.segmentation.spacing import check_voxel_size
from voxloom.segmentation.tiles import cut_tiles

_TILE_POINTS = 1_000_000
_MOST_SCORES = 1 << 25  # values in an array with a column for each class


def as_device(caller: str, device: Any) -> torch.device:
    """Return a device that works; by default the GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError):
        raise ValueError(
            f"{caller}: PyTorch cannot compute on the device {device!r}. Pass 'cpu', or leave it out."
        ) from None
    return torch.device(device)


class Model:
    """A network that labels points, with its settings. Get one from `train` or `Model.load`."""

    _settings: Settings
    _network: Network

    def __init__(self) -> None:
        raise TypeError("Model: there is no empty model. Get one from `train` or `Model.load`.")

    @classmethod
    def _of(cls, settings: Settings, network: Network) -> "Model":
        model = object.__new__(cls)
        model._settings, model._network = settings, network.cpu().eval()
        return model

    def __repr__(self) -> str:
        return f"Model(classes={self.classes}, voxel_size={self.voxel_size}, inputs={self.inputs})"

    @property
    def classes(self) -> tuple[int, ...]:
        """The class codes that it gives, as they were in the training labels."""
        return self._settings.classes

    @property
    def voxel_size(self) -> float:
        """The edge of its voxels, in the unit of the first training scan."""
        return self._settings.voxel_size

    @property
    def inputs(self) -> tuple[str, ...]:
        """What it reads besides shape, out of "color", "intensity" and "returns"."""
        return self._settings.inputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. Every later release will read it."""
        write_model(path, self._settings, self._network.state_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Model":
        """Read a model file. No code in it is ever run.

        Raises:
            ValueError: If the file is damaged, is not a voxloom model, or has a later format than this release's.
        """
        settings, weights = read_model(path)
        with torch.device("meta"):
            network = Network(settings)
        found, wanted = ({k: (v.shape, v.dtype) for k, v in state.items()} for state in (weights, network.state_dict()))
        if found != wanted:
            raise damaged(path, "its weights do not fit its settings")
        if not all(value.isfinite().all() for value in weights.values()):
            raise damaged(path, "some weights are not finite")
        if any((value < 0).any() for name, value in weights.items() if name.endswith(".running_var")):
            raise damaged(path, "some variances are negative")
        network.load_state_dict(weights, assign=True)
        return cls._of(settings, network)

    def predict(
        self, cloud: Any, *, views: int = 4, device: Any = None, callback: Callable[[int, int], object] | None = None
    ) -> np.ndarray:
        """Label every point. A large cloud goes through the network in overlapping tiles.

        Args:
            cloud: A `PointCloud` or (N, 3) points, with z up, anywhere. Its unit must be that of the
                training scans, unless both it and they name a coordinate system.
            views: How many turned and shifted copies of the cloud to average, up to 16. One is fastest.
            device: The PyTorch device to work on; by default the GPU if there is one.
            callback: Called after each tile, with the number of points in it and in the cloud.

        Returns:
            (N,) class codes in NumPy, int32 unless they need int64. A point that is not finite gets 0.
        """
        views = as_integer("predict", "views", views, 1, 16)
        cloud, device, classes = (
            as_cloud("predict", cloud),
            as_device("predict", device),
            np.array(self.classes, np.int64),
        )
        labels = np.zeros(len(cloud), np.int32 if (classes.astype(np.int32) == classes).all() else np.int64)
        if not np.isfinite(cloud.points).all(1).any():
            return labels
        size = converted(self.voxel_size, self._settings.unit, cloud)
        check_voxel_size(size, cloud.points, unit_of(cloud))
        scan = Scan(cloud.points, size, gather_inputs(cloud, self.inputs))
        if missing := [name for name in self.inputs if name not in scan.inputs]:
            warnings.warn(
                f"the model learnt from {', '.join(missing)}, which this cloud lacks, so expect more mistakes.",
                stacklevel=2,
            )
        network = copy.deepcopy(self._network).to(device)
        most = _MOST_SCORES // max(len(classes), 32)
        with torch.no_grad():
            for rows, asked in cut_tiles(
                scan.points, cloud.points, MARGIN * size, min(_TILE_POINTS, 8 * most // views)
            ):
                scored = [self._score(network, scan, rows, device, view) for view in range(views)]
                for part in np.split(asked, range(most, len(asked), most)):
                    shares: Any = sum(
                        interpolate(*voxels, scan.local(cloud.points[part], rows, device, view))
                        for view, voxels in enumerate(scored)
                    )
                    labels[part] = classes[shares.argmax(1).cpu().numpy()]
                if callback is not None:
                    callback(len(asked), len(cloud))
        return labels

    def _score(
        self, network: Network, scan: Scan, rows: np.ndarray, device: torch.device, view: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean point of each voxel in one view of a tile, and its probability of each class."""
        points = scan.local(scan.points[rows], rows, device, view)
        logits, voxels = network(points, network.standardized(scan.features(rows, points, self.inputs)))
        return voxels.points, logits.softmax(1)
