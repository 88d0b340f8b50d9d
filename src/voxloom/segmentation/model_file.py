"""The model file: a network's weights in safetensors, with its settings in the header."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

import voxloom
from voxloom.runtime.atomic import atomic_path
from voxloom.segmentation.inputs import WIDTHS
from voxloom.segmentation.labels import MAX_CLASSES

FORMAT_VERSION = 1
LENGTHS = (1e-12, 1e12)
"""The range of a voxel size and of a unit."""
_MOST_LEVELS = 7  # the coarsest grid must repeat within `features.PERIOD`
_KEY = "voxloom.segmentation"


@dataclass(frozen=True)
class Settings:
    """All that is needed, beside the weights, to use a model.

    Attributes:
        voxel_size: The edge of the network's voxels, in the unit of the training scans.
        unit: That unit in metres, or None if none of them named a coordinate system.
        classes: The class code of each of the network's outputs.
        inputs: What it reads besides shape, out of "color", "intensity" and "returns".
        channels: The width of each level of the U-Net.
    """

    voxel_size: float
    unit: float | None
    classes: tuple[int, ...]
    inputs: tuple[str, ...]
    channels: tuple[int, ...]


def _is_length(value: Any) -> bool:
    return type(value) in (int, float) and LENGTHS[0] <= value <= LENGTHS[1]


def _is_list(value: Any, least: int, most: int, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and least <= len(value) <= most and all(map(fits, value))


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "voxel_size": _is_length,
    "unit": lambda value: value is None or _is_length(value),
    "classes": lambda value: (
        _is_list(value, 1, MAX_CLASSES, lambda code: type(code) is int and code != 0 and -(2**63) <= code < 2**63)
        and value == sorted(set(value))
    ),
    "inputs": lambda value: isinstance(value, list) and value == [name for name in WIDTHS if name in value],
    "channels": lambda value: _is_list(value, 1, _MOST_LEVELS, lambda width: type(width) is int and 0 < width <= 4096),
}


def _checksum(settings: Any, weights: Mapping[str, torch.Tensor]) -> int:
    total = zlib.crc32(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(weights):
        total = zlib.crc32(weights[name].reshape(-1).view(torch.uint8).numpy().tobytes(), total)
    return total


def write_model(path: str | os.PathLike[str], settings: Settings, weights: Mapping[str, torch.Tensor]) -> None:
    """Write a model file, whole or not at all."""
    tensors = {name: value.detach().cpu().contiguous() for name, value in weights.items()}
    header = {
        "format_version": FORMAT_VERSION,
        "written_by": f"voxloom {voxloom.__version__}",
        "settings": asdict(settings),
        "crc32": _checksum(asdict(settings), tensors),
    }
    with atomic_path(path) as scratch:
        # One key, since safetensors writes several in no fixed order, and equal models should be equal files.
        scratch.write_bytes(safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))


def read_model(path: str | os.PathLike[str]) -> tuple[Settings, dict[str, torch.Tensor]]:
    """Read a model file, and refuse one that is damaged, foreign or of a later format."""
    Path(path).open("rb").close()  # for an error that names the file and the cause
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            header = _parse_header(path, file.metadata() or {})
            settings = _parse_settings(path, header.get("settings"))
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path}: it is no safetensors file, or is cut short or damaged ({error}). "
            "Pass a model that `voxloom train` wrote."
        ) from None
    if header.get("crc32") != _checksum(header["settings"], weights):
        raise damaged(path, "its contents do not match their checksum")
    return settings, weights


def _parse_settings(path: str | os.PathLike[str], settings: Any) -> Settings:
    for name, fits in _CHECKS.items():
        if not (isinstance(settings, dict) and name in settings and fits(settings[name])):
            raise damaged(path, f"its setting {name!r} is missing or out of range")
    values: list[Any] = [tuple(value) if isinstance(value, list) else value for value in map(settings.get, _CHECKS)]
    return Settings(*values)


def _parse_header(path: str | os.PathLike[str], metadata: Mapping[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise ValueError(f"{path}: this safetensors file is no voxloom model. Pass one that `voxloom train` wrote.")
    try:
        header = json.loads(metadata[_KEY])
    except (ValueError, RecursionError):
        raise damaged(path, "its settings are not valid JSON") from None
    version = header.get("format_version") if isinstance(header, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(path, "it states no format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path}: its format version is {version}, and voxloom {voxloom.__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade with: pip install --upgrade voxloom"
        )
    return header


def damaged(path: str | os.PathLike[str], evidence: str) -> ValueError:
    return ValueError(f"{path}: this model is damaged: {evidence}. Copy it afresh, or train it again.")
