"""NumPy's `.npy` files: (N, 3) points, perhaps with more columns, or one named record per point."""

import math
import tokenize
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io import records
from voxloom.io.fields import assemble, customary_names, given_names, named
from voxloom.io.request import Source, Target
from voxloom.io.storage import NUMBERS, attribute_columns, color_columns, geometry_columns


def mapped(path: Path) -> np.ndarray:
    """Map an array into memory, which checks its header against the file's size, and never unpickles."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of overflow, given an absurd shape
            return np.asarray(np.lib.format.open_memmap(path, "r", max_header_size=records.MAX_HEADER))
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"it is cut short, damaged, or no plain NumPy array ({str(error)[:200]}).") from None


def read(source: Source) -> PointCloud:
    array = mapped(source.path)
    count = math.prod(array.shape[:1])
    records.check_count(count, count)
    if array.dtype.names and array.ndim == 1:
        parts = records.split_fields(array)
        columns = given_names(source.columns or array.dtype.names, parts)
        return assemble(columns, color_scale=65535 if "red" in columns and columns["red"].dtype == np.uint16 else 255)
    if array.ndim != 2 or not 3 <= array.shape[1] <= 1024 or array.dtype.kind not in "iuf":
        raise ValueError(
            f"it holds {array.dtype} of shape {array.shape}. Save the points as numbers of shape (N, 3), "
            "with any attributes as further columns."
        )
    parts = list(array.T)
    if source.columns:
        return assemble(given_names(source.columns, parts))
    return assemble(named(zip(customary_names(parts, source.notes), parts)))


def write(target: Target, cloud: PointCloud) -> None:
    array = cloud.points
    if cloud.attributes or cloud.normals is not None or cloud.colors is not None:
        columns = geometry_columns(cloud) | color_columns(target, cloud, cloud.metadata.get("color_scale", 1))
        attributes = [
            (name, np.array(values.tolist(), str).reshape(values.shape) if values.dtype.kind == "T" else values)
            for name, values in cloud.attributes.items()
        ]
        types = (*NUMBERS, "bool", "float16", "complex64", "complex128", "str")
        columns |= attribute_columns(target, attributes, columns, types=types, widest=records.MAX_VALUES, clean=str)
        array = np.empty(len(cloud), [(name, values.dtype, values.shape[1:]) for name, values in columns.items()])
        for name, values in columns.items():
            array[name] = values
    with target.path.open("wb") as file:
        # Given a real file, NumPy writes past Python, and then cannot say that the disk is full.
        np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
