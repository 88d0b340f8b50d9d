"""Raw float32 sweeps: KITTI's `.bin` has x, y, z and intensity, and nuScenes' `.pcd.bin` adds the ring."""

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io import records
from voxloom.io.fields import AXES, assemble, named
from voxloom.io.request import Source, Target
from voxloom.io.storage import holds

_COLUMNS = {".bin": (*AXES, "intensity"), ".pcd.bin": (*AXES, "intensity", "ring")}
_CURE = "name its columns with `columns` (--columns), such as x,y,z,intensity,ring for nuScenes"


def _has_rings(values: np.ndarray) -> bool:
    """Whether every fifth value is a small whole number, which in rows of four would be no coincidence."""
    if values.size < 500 or values.size % 5:
        return False
    rows = values.reshape(-1, 5)[:4096]
    return holds(rows[:, 4], "uint8") and not holds(rows[:, :3], "int32") and bool(rows[:, 4].any())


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
    if source.columns is None and len(names) == 4 and _has_rings(rows):
        raise ValueError(f"it seems to have five values per point, not KITTI's four. To settle it, {_CURE}.")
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
            name = next((name for name in rest if name.lower() in (wanted, f"scalar_{wanted}")), None)
            if name is not None and rest[name].ndim == 1 and rest[name].dtype.kind in "biuf":
                rows[:, at] = values = rest.pop(name)
                if values.dtype != np.float32:
                    target.lose("needs other types: {}", [f"{name!r} ({values.dtype.name}) is now float32"])
    target.drop(*(name for name in ("normals", "colors") if getattr(cloud, name) is not None), *map(repr, rest))
    target.path.write_bytes(rows.data)
