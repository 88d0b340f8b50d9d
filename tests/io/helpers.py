"""Clouds and files that the tests of several formats share."""

import warnings
from importlib.util import find_spec

import numpy as np

import voxloom as vl
from voxloom.runtime.buffers import TEXT

KINDS = [
    *[(".ply", "binary"), (".ply", "text"), (".pcd", "binary"), (".pcd", "text"), (".pcd", "compressed")],
    *[(suffix, None) for suffix in (".las", ".laz", ".xyz", ".pts", ".csv", ".tsv", ".npy", ".bin", ".pcd.bin")],
    *[(".e57", None)] * bool(find_spec("pye57")),
]


def written(path, cloud, **options):
    """Write a cloud, and return all the warnings as one string."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vl.write(path, cloud, **options)
    return "\n".join(str(warning.message) for warning in caught)


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def lists(cloud):
    return {name: values.tolist() for name, values in cloud.attributes.items()}


def survey(path, *, point_format=3, version="1.2", crs="EPSG:26910", count=300):
    """Write a LAS or LAZ file with laspy alone: every field filled, with extra fields and records."""
    import laspy
    import pyproj

    random = np.random.default_rng(point_format)
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.array([0.001, 0.002, 0.01]), np.array([500_000.0, 4_000_000, -7])
    header.file_source_id = 77
    if crs:
        header.add_crs(pyproj.CRS(crs))
    header.vlrs.append(laspy.VLR("crew", 7, "field notes", b"\0\1\2"))
    scaled = laspy.ExtraBytesParams("depth", "i2", "below water", scales=[0.05], offsets=[3.0], no_data=[-1])
    header.add_extra_dims([scaled, laspy.ExtraBytesParams("echo shape", "3u2")])
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(count, header=header))
    rows = las.points.array
    for name in rows.dtype.names:
        low, high = (0, 5000) if name in "XYZ" else (0, 256 ** min(rows[name].itemsize, 2))
        rows[name] = random.integers(low, high, rows[name].shape)
    if version == "1.4":
        las.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("crew", 8, "more notes", b"after the points")])
    las.write(path)
    return path


def las_settings(path):
    """What a LAS file says besides its points, as laspy reads it."""
    import laspy

    header = laspy.read(path).header
    records = [
        (record.user_id, record.record_id, record.record_data_bytes())
        for record in (*header.vlrs, *(header.evlrs or ()))
        if record.user_id != "LASF_Spec"
    ]
    extras = [
        (item.name, item.description, item.data_type, str((item.scale, item.offset, item.no_data)))
        for item in header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
        if item.name != b"label"
    ]
    scaling = (header.scales.tolist(), header.offsets.tolist())
    return str(header.version), header.point_format.id, header.file_source_id, scaling, sorted(records), extras


def assert_same(found, wanted):
    """Two clouds have the same arrays, of the same types, in the same coordinate system."""
    assert (list(found.attributes), found.crs, found.no_data) == (list(wanted.attributes), wanted.crs, wanted.no_data)
    for part in ("points", "normals", "colors"):
        np.testing.assert_array_equal(getattr(found, part), getattr(wanted, part), part, strict=True)
    for name, values in wanted.attributes.items():
        fixed_width = values.dtype.kind == TEXT.kind == "U"  # before NumPy 2, that of the longest word at hand
        np.testing.assert_array_equal(found.attributes[name], values, name, strict=not fixed_width)


def assert_reads_alike_in_chunks(path, sizes=(1, 7, 10**6), **options):
    whole = vl.read(path, **options)
    for rows in sizes:
        chunks = list(vl.read_chunks(path, rows, **options))
        starts = range(0, len(whole) or 1, rows)
        assert len(chunks) == len(starts)
        for start, chunk in zip(starts, chunks):
            assert_same(chunk, whole.select(slice(start, start + rows)))
    return whole
