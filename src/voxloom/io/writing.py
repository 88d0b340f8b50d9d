"""`write`, which picks a format's module by the file's extension."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

from voxloom.cloud import PointCloud
from voxloom.frameworks.checks import check_choice
from voxloom.io.clouds import Clouds, gathered
from voxloom.io.formats import FORMATS, suffix_of
from voxloom.io.request import Target, naming
from voxloom.runtime.atomic import atomic_path

_EXTRAS = {
    "crs": "the coordinate system",
    "degrees": "the fact that x and y are longitude and latitude",
    "las": "the LAS header (scales, offsets, point format and records)",
    "grid": "the width and height of the organised cloud",
    "viewpoint": "the viewpoint",
    "mesh": "the faces of the mesh",
    "comments": "the comments of the PLY header",
    "stations": "the names and poses of the stations",
}


def _name_losses(target: Target, clouds: Clouds, keeps: tuple[str, ...]) -> None:
    """Note what travels beside the points and will not be in the file."""
    head = clouds.head
    present = {**head.metadata, "crs": head.crs, **({"degrees": None} if head.crs else {})}
    target.drop(*(text for key, text in _EXTRAS.items() if present.get(key) is not None and key not in keeps))
    if "no_data" not in keeps:
        target.drop(*(f"the fact that {value} in {name!r} means no data" for name, value in head.no_data.items()))


def write(
    path: str | os.PathLike[str],
    cloud: PointCloud | Iterable[PointCloud],
    *,
    format: str | None = None,
    encoding: str | None = None,
    exact: bool = False,
    progress: Callable[[int], object] | None = None,
) -> None:
    """Write a cloud in any format that `read` takes, but for PTX. The file appears whole or not at all.

    A field that the format lacks is named in a warning. Values that it would spoil are refused.

    Args:
        path: The file, which is replaced if it exists. Its extension gives the format.
        cloud: A cloud of any framework, on any device, or just its (N, 3) points. Or an iterable of clouds,
            which gives the file that their concatenation would, while holding one of them at a time.
        format: An extension to go by instead, such as "csv".
        encoding: For PLY and PCD, "binary" (the default) or "text"; for PCD also "compressed".
        exact: Keep full precision where other programs need less: float64 in PCD, colours beyond 8 bits in PLY,
            and a finer scale for points that have left the grid of their LAS header.
        progress: Called with the number of points in each block that goes into the file.

    >>> import pathlib, tempfile
    >>> import numpy as np
    >>> import voxloom as vl
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "cloud.ply")
    ...     vl.write(path, vl.PointCloud(np.array([[500000.123, 4000000.456, 100.789]])))
    ...     vl.read(path).points.tolist()
    [[500000.123, 4000000.456, 100.789]]
    """
    path = Path(path)
    suffix = suffix_of(path, format, writing=True)
    module, encodings, keeps, _ = FORMATS[suffix]
    encoding = encodings[0] if encoding is None else encoding
    check_choice(str(path), "encoding", encoding, encodings)
    writer = import_module(f"voxloom.io.{module}")
    with atomic_path(path) as scratch, tempfile.TemporaryFile(dir=path.resolve().parent, prefix=".voxloom-") as spool:
        target = Target(scratch, suffix, encoding, exact)
        clouds = gathered(cloud, spool, progress)
        _name_losses(target, clouds, keeps)
        with naming(path):
            writer.write(target, clouds)
        # Before the rename, so that a warning raised as an error leaves no file.
        if lost := clouds.head.metadata.get("lost"):
            warnings.warn(f"{path}: it is written without {', '.join(sorted(lost))}.", stacklevel=2)
        for how, things in target.losses.items():
            warnings.warn(f"{path}: this format {how.format(', '.join(things))}.", stacklevel=2)
