"""Train a sparse U-Net to label points, and apply it to clouds of any size."""

try:
    import safetensors as _safetensors  # noqa: F401
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f'voxloom.segmentation needs {error.name}, which is not installed. Run: pip install "voxloom[torch]"'
    ) from error

from voxloom.segmentation.metrics import Score, evaluate
from voxloom.segmentation.model import Model
from voxloom.segmentation.training import train

__all__ = ["Model", "Score", "evaluate", "train"]
