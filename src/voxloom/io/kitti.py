"""Raw float32 sweeps: KITTI's `.bin` has x, y, z and intensity, and nuScenes' `.pcd.bin` adds the ring."""

import re

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.cloud.names import find_attribute
from voxloom.io import records
from voxloom.io.fields import AXES, assemble, named
from voxloom.io.request import Source, Target
from voxloom.io.storage import holds

_COLUMNS = {".bin": (*AXES, "intensity"), ".pcd.bin": (*AXES, "intensity", "ring")}
_CURE = "name its columns with `columns` (--columns), such as x,y,z,intensity,ring for nuScenes"


def _check_sweep(rows: np.ndarray, source: Source) -> None:
    """Nothing in such a file says what it holds, so look for signs that it is not what its name says."""
    sample = rows[:4096]
    huge = abs(sample[:, :3][np.isfinite(sample[:, :3])]) > 1e12
    if huge.sum() > 0.05 * huge.size or re.fullmatch(rb"[\t-\r -~]{48,}", sample.tobytes()):
        raise ValueError(
            "its bytes make no sense as float32 coordinates, so it is damaged, or holds float64, text or another "
            f"format. Save it as .npy or .ply; or if it is float32 after all, {_CURE}."
        )
    if rows.shape[1] != 4 or rows.size < 500:
        return
    # In rows of four, it would be no coincidence if every fifth value were a small whole number.
    fives = rows.reshape(-1, 5)[:4096] if rows.size % 5 == 0 else np.zeros((0, 5))
    if fives[:, 4].any() and holds(fives[:, 4], "uint8") and not holds(fives[:, :3], "int32"):
        raise ValueError(f"it seems to have five values per point, not KITTI's four. To settle it, {_CURE}.")
    if rows.size % 3 == 0 and (sample[:, 3] < 0).any() and (sample[:, 3] > 0).any():
        source.notes.append(
            "its fourth values take both signs, unlike intensities. Unless it has KITTI's four values per point, the "
            "points are wrong: name its columns with `columns` (--columns), such as x,y,z."
        )


def read(source: Source) -> PointCloud:
    names = source.columns or _COLUMNS[source.suffix]
    with source.path.open("rb") as file:
        count, spare = divmod(records.bytes_left(file), 4 * len(names))
        if spare:
            raise ValueError(
                f"its size is no multiple of {4 * len(names)} bytes, the float32 {', '.join(names)} of one point. "
                f"If it is not cut short, {_CURE}."
            )
        rows = records.read_binary(file, np.dtype(("<f4", (len(names),))), count)
    if source.columns is None:
        _check_sweep(rows, source)
    return assemble(named(zip(names, rows.T)))


def write(target: Target, cloud: PointCloud) -> None:
    names, rest = _COLUMNS[target.suffix], dict(cloud.attributes)
    rows = np.zeros((len(cloud), len(names)), "<f4")
    with np.errstate(all="ignore"):
        rows[:, :3] = cloud.points
        if not holds(cloud.points, "float32"):
            worst = np.nanmax(abs(rows[:, :3] - cloud.points))
            target.lose("is float32, which moves {}", [f"the points by up to {worst:.2g}"])
        for at, wanted in enumerate(names[3:], 3):
            if (name := find_attribute(rest, wanted)) is not None:
                rows[:, at] = values = rest.pop(name)
                if values.dtype != np.float32:
                    target.lose("needs other types: {}", [f"{name!r} ({values.dtype.name}) is now float32"])
    target.drop(*(name for name in ("normals", "colors") if getattr(cloud, name) is not None), *map(repr, rest))
    target.path.write_bytes(rows.data)
