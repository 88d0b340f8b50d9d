"""Reads 4 x 4 poses, as `voxloom register` and `voxloom merge` save them or as people write them down."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from voxloom.io import npy
from voxloom.io.reading import read


def _from_json(path: Path) -> np.ndarray:
    saved = json.loads(path.read_bytes())
    return np.array([scan["pose"] for scan in saved["scans"]] if "scans" in saved else saved["T_target_source"])


def _from_table(path: Path, width: int) -> np.ndarray:
    table = read(path, format="txt", columns=["x", "y", "z", *(f"value_{at}" for at in range(3, width))])
    return np.column_stack([table.points, *table.attributes.values()])


def read_poses(path: Path) -> np.ndarray:
    """Return (n, 4, 4) from a `.npy` array, a command's JSON, or a table with four rows or one for each pose."""
    for reader in (npy.mapped, _from_json, lambda path: _from_table(path, 4), lambda path: _from_table(path, 16)):
        with suppress(KeyError, TypeError, ValueError):
            return reader(path).astype(float).reshape(-1, 4, 4)
    raise ValueError(f"{path}: this is not a pose. Write each as four rows of four numbers, or save --json's output.")
