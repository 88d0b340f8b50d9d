"""A trained labeller."""

import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxloom.frameworks.checks import as_integer
from voxloom.processing.progress import Report
from voxloom.segmentation.labelling import Labeller
from voxloom.segmentation.model_file import LENGTHS, Settings, damaged, read_model, write_model
from voxloom.segmentation.network import Network
from voxloom.segmentation.scan import as_cloud


def check_length(caller: str, name: str, value: Any) -> None:
    """Refuse what is neither None nor a length that a model file could hold."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and LENGTHS[0] <= value <= LENGTHS[1]):
        raise ValueError(f"{caller}: {name} is {value!r}. Pass a length from 1e-12 to 1e12, or leave it out.")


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
        self,
        cloud: Any,
        *,
        views: int = 4,
        scale: float | None = None,
        device: Any = None,
        callback: Callable[[int, int], object] | None = None,
    ) -> np.ndarray:
        """Label every point. A large cloud goes through the network in overlapping tiles.

        Args:
            cloud: A `PointCloud` or (N, 3) points, with z up, anywhere.
            views: How many turned and shifted copies of the cloud to average, up to 16. One is fastest.
            scale: The length of the cloud's unit in that of the training scans, such as 0.001 for millimetres
                under a model in metres. By default their coordinate systems tell, and else it is 1.
            device: The PyTorch device to work on; by default the GPU if there is one.
            callback: Called as the work goes on, with the number of points newly done and the number in all.

        Returns:
            (N,) class codes in NumPy, int32 unless they need int64. A point that is withheld or not finite gets 0.

        Raises:
            ValueError: If the cloud is in degrees, or nothing states its scale and its density is far from the model's.
        """
        told = 0

        def report(stage: str, done: int, total: Any) -> None:
            nonlocal told
            if callback is not None and stage == "labelling" and done > told:
                callback(done - told, total)
                told = done

        [prediction] = labeller(self, views, scale, device, None, report).label([as_cloud("predict", cloud)])
        return prediction.labels


def labeller(
    model: Model, views: int, scale: float | None, device: Any, folder: Path | None, report: Report
) -> Labeller:
    """Check the options of `Model.predict`, and return what applies the model to a cloud in chunks."""
    views = as_integer("predict", "views", views, 1, 16)
    check_length("predict", "scale", scale)
    return Labeller(model._settings, model._network, views, scale, as_device("predict", device), folder, report)
