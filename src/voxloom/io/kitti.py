"""Raw float32 sweeps: KITTI's `.bin` has x, y, z and intensity, and nuScenes' `.pcd.bin` adds the ring."""

import re
from collections.abc import Iterator

import numpy as np

from voxloom.cloud.names import find_attribute
from voxloom.io import records
from voxloom.io.clouds import Clouds
from voxloom.io.fields import AXES, named
from voxloom.io.request import Columns, Source, Table, Target
from voxloom.io.storage import as_type, attribute, float32_error, holds, vector_fields

_COLUMNS = {".bin": (*AXES, "intensity"), ".pcd.bin": (*AXES, "intensity", "ring")}
_CURE = "name its columns with `columns` (--columns), such as x,y,z, or x,y,z,intensity,ring for nuScenes"
_WIDTHS = range(3, 13)
_SAMPLE = 8192  # values
_TOLERANCE = 1e-4


def _explained(ranks: np.ndarray, width: int) -> float:
    """Return the share of the variance that a value's column explains, in rows of this width."""
    rows = ranks[: len(ranks) - len(ranks) % width].reshape(-1, width)
    return float(rows.mean(0).var() / max(rows.var(), 1e-9))


def _check_sweep(values: np.ndarray, width: int, total: int) -> None:
    """Nothing in such a file says what it holds, so look for signs that it is not what its name says."""
    rows = values[: len(values) - len(values) % width].reshape(-1, width)
    huge = abs(rows[:, :3][np.isfinite(rows[:, :3])]) > 1e12
    if huge.sum() > 0.05 * huge.size or re.fullmatch(rb"[\t-\r -~]{48,}", values.tobytes()):
        raise ValueError(
            "its bytes make no sense as float32 coordinates, so it is damaged, or holds float64, text or another "
            f"format. Save it as .npy or .ply; or if it is float32 after all, {_CURE}."
        )
    if len(values) < 100:
        return
    # The columns of the true layout differ in their signs and sizes. Those of a wrong one are mixtures, and alike.
    views = [np.unique(view, return_inverse=True)[1] for view in (values, abs(values))]
    shares = {other: np.array([_explained(ranks, other) for ranks in views]) for other in _WIDTHS}
    chance = 40 / len(values)
    # A multiple of the true width explains a little more wherever rows alternate, as with two returns per pulse.
    gains = {other: (shares[other] - shares[width]).max() - 0.1 * (other % width == 0) for other in _WIDTHS}
    likely = [other for other in _WIDTHS if gains[other] > max(chance, 0.01) and total % other == 0]
    if total % 3 == 0 and shares[width].max() < chance / 2 and rows[:, 3].min() < 0:  # no intensities
        likely.append(3)
    if likely:
        other = max(likely, key=lambda other: gains[other] - chance * other / 12)
        raise ValueError(f"it seems to have {other} values per point, not {width}. To settle it, {_CURE}.")


def tables(source: Source) -> list[Table]:
    names = source.columns or _COLUMNS[source.suffix]
    count, spare = divmod(source.path.stat().st_size, 4 * len(names))
    if spare:
        raise ValueError(
            f"its size is no multiple of {4 * len(names)} bytes, the float32 {', '.join(names)} of one point. "
            f"If it is not cut short, {_CURE}."
        )
    if source.columns is None:
        _check_sweep(np.fromfile(source.path, "<f4", _SAMPLE), len(names), count * len(names))

    def blocks(rows: int | None) -> Iterator[Columns]:
        for block in records.read_binary(source.path, 0, np.dtype(("<f4", (len(names),))), count, rows):
            yield named(zip(names, block.T))

    return [Table(count, blocks)]


def write(target: Target, clouds: Clouds) -> None:
    head, fields = clouds.head, vector_fields(clouds, "points", AXES, np.float32)
    error = float32_error(clouds)
    if error > _TOLERANCE or (error and clouds.in_degrees()):
        raise ValueError(
            f"this format is float32, which would move the points by up to {error:.2g}. Write .ply, .las or .npy, "
            "or shift the points to lie near the origin."
        )
    rest = dict(head.attributes)
    for wanted in _COLUMNS[target.suffix][3:]:
        if (name := find_attribute(rest, wanted)) is None:
            fields[wanted] = lambda cloud: np.zeros(len(cloud), np.float32)
            continue
        dtype = rest.pop(name).dtype
        if dtype.kind != "f" and not all(holds(values, "float32") for values in clouds.values(attribute(name))):
            raise ValueError(f"this format is float32, which cannot hold the values of {name!r}. Write .npy instead.")
        if dtype != np.float32:
            target.lose("needs other types: {}", [f"{name!r} ({dtype.name}) is now float32"])
        fields[wanted] = as_type(attribute(name), np.float32)
    target.drop(*(name for name in ("normals", "colors") if getattr(head, name) is not None), *map(repr, rest))
    with target.path.open("wb") as file:
        for columns in clouds.columns(fields):
            records.write_binary(file, columns)
