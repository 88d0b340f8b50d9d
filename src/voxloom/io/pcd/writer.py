"""Writes PCD."""

import math

import numpy as np

from voxloom.io import numerals, records
from voxloom.io.clouds import Clouds
from voxloom.io.fields import AXES
from voxloom.io.pcd.reader import ENCODINGS, KEYWORDS, MAX_COMPRESSED, NO_VIEWPOINT, PACKED, SIZES
from voxloom.io.request import Target
from voxloom.io.storage import Fields, attribute_fields, attributes_of, color_fields, float32_error, vector_fields


def _geometry(target: Target, clouds: Clouds) -> Fields:
    """PCL's point types are float32, and Open3D loads a binary float64 field as zeros."""
    narrow = None if target.exact or target.encoding == "text" else np.float32
    normals = vector_fields(clouds, "normals", ("normal_x", "normal_y", "normal_z"), narrow)
    if narrow and (error := float32_error(clouds)) and error > min(1e-5, 1e-6 * np.ptp(clouds.bounds, axis=0).max()):
        cure = "which Open3D and PCL cannot read. For them, shift the points to lie near the origin, or write .ply"
        target.lose(f"needs float64 for {{}}, {cure}", ["these coordinates"])
        narrow = None
    return vector_fields(clouds, "points", AXES, narrow) | normals


def _stored_fields(target: Target, clouds: Clouds) -> Fields:
    fields, attributes = _geometry(target, clouds), attributes_of(clouds)
    if colors := color_fields(target, clouds, 255):
        alpha = clouds.head.attributes.get("alpha")
        has_alpha = alpha is not None and alpha.dtype == np.uint8 and alpha.ndim == 1
        fourth = attributes.pop("alpha") if has_alpha else lambda cloud: np.zeros(len(cloud), np.uint8)
        channels = [*reversed(colors.values()), fourth]
        dtype = "<u4" if has_alpha or target.encoding == "text" else "<f4"  # the types that PCL itself uses
        fields[PACKED[has_alpha]] = lambda cloud: np.stack([part(cloud) for part in channels], 1).view(dtype)[:, 0]
    taken = [*fields, *colors, *PACKED, *map(str.upper, PACKED)]
    return fields | attribute_fields(target, clouds, attributes, taken, widest=records.MAX_VALUES)


def _compress(clouds: Clouds, fields: Fields) -> bytes:
    import lzf

    empty = [field(clouds.head) for field in fields.values()]
    size = clouds.count * sum(values.itemsize * math.prod(values.shape[1:]) for values in empty)
    if size > MAX_COMPRESSED:
        raise ValueError(f"the cloud takes {size:,} bytes, and the limit is {MAX_COMPRESSED:,}. Write it as binary.")
    blocks = list(clouds.columns(fields))
    parts = (block[name] for name in fields for block in blocks)
    data = b"".join(values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes() for values in parts)
    stored = lzf.compress(data, size + size // 16 + 64) if size else b""
    return SIZES.pack(len(stored), size) + stored


def write(target: Target, clouds: Clouds) -> None:
    fields, metadata = _stored_fields(target, clouds), clouds.head.metadata
    empty = [field(clouds.head) for field in fields.values()]
    width, height = metadata.get("grid", (0, 1))
    if width * height != clouds.count:
        width, height = clouds.count, 1
    lines = [
        ["0.7"],
        fields,
        [values.itemsize for values in empty],
        [values.dtype.kind.upper() for values in empty],
        [math.prod(values.shape[1:]) for values in empty],
        [width],
        [height],
        map(float, metadata["viewpoint"]) if "viewpoint" in metadata else NO_VIEWPOINT,
        [clouds.count],
        [ENCODINGS[target.encoding]],
    ]
    with target.path.open("wb") as file:
        file.write(b"# .PCD v0.7\n")
        file.writelines(f"{keyword} {' '.join(map(str, line))}\n".encode() for keyword, line in zip(KEYWORDS, lines))
        if target.encoding == "compressed":
            file.write(_compress(clouds, fields))
            return
        for columns in clouds.columns(fields):
            (numerals.write_rows if target.encoding == "text" else records.write_binary)(file, columns)
