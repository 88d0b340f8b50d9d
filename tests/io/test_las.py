import dataclasses
import multiprocessing
import os
import struct

import laspy
import numpy as np
import pyproj
import pytest

import voxloom as vl
from tests.io.helpers import las_settings, lists, saved, survey, written
from voxloom.cloud import crs, units

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("point_format", range(11))
def test_a_round_trip_changes_no_byte_of_any_record(tmp_path, point_format):
    source = survey(tmp_path / "a.las", point_format=point_format, version="1.2" if point_format < 4 else "1.4")
    cloud, original = vl.read(source), laspy.read(source)
    assert cloud.points.tolist() == original.xyz.tolist()
    for name, values in cloud.attributes.items():
        assert values.tolist() == np.asarray(original[name]).tolist(), name
    vl.write(copy := tmp_path / ("b.las" if point_format > 8 else "b.laz"), cloud)
    assert las_settings(copy) == las_settings(source)
    assert laspy.read(copy).points.array.tobytes() == original.points.array.tobytes()
    assert vl.read(copy).points.tolist() == cloud.points.tolist()


def test_waveform_fields_are_compressed_only_where_that_keeps_them(tmp_path):
    cloud = vl.read(survey(tmp_path / "a.las", point_format=9, version="1.4"))
    with pytest.raises(ValueError, match=r"Write \.las"):
        vl.write(tmp_path / "b.laz", cloud)
    cloud = cloud.select(cloud.attributes["scanner_channel"] == 2)
    vl.write(tmp_path / "b.laz", cloud)
    assert lists(vl.read(tmp_path / "b.laz")) == lists(cloud)


def test_moving_selecting_and_labelling_keep_the_header(tmp_path):
    source, shift = survey(tmp_path / "a.laz", point_format=7, version="1.4"), np.eye(4)
    shift[0, 3] = 12
    vl.write(
        tmp_path / "b.las", vl.read(source).transform(shift).select([5, 1]).with_attribute("label", np.int64([-1, 300]))
    )
    before, after = laspy.read(source), laspy.read(tmp_path / "b.las")
    assert las_settings(tmp_path / "b.las") == las_settings(source)
    assert (after.X.tolist(), after.label.tolist()) == ((before.X[[5, 1]] + 12000).tolist(), [-1, 300])
    assert after.header.mins.tolist() == after.xyz.min(0).tolist() and after.header.point_count == 2


@pytest.mark.parametrize(
    ("move", "word", "error"), [([3e6, 3e6], "new offsets", 1e-9), ([0, 4e6], "new offsets", 1e-9)]
)
def test_points_beyond_the_reach_of_the_header_are_kept(tmp_path, move, word, error):
    cloud = vl.read(survey(tmp_path / "a.las", count=2))
    cloud.points[:, 0] += move
    assert word in written(tmp_path / "b.las", cloud)
    np.testing.assert_allclose(laspy.read(tmp_path / "b.las").xyz, cloud.points, rtol=0, atol=error * 1.01)


def test_values_that_a_standard_field_cannot_hold_come_back(tmp_path):
    cloud = vl.read(survey(tmp_path / "a.las", count=2))
    values = {"intensity": np.float32([0.25, 0.5]), "user_data": np.int16([2, 300]), "depth": np.array([0.123, 1])}
    said = written(tmp_path / "b.las", dataclasses.replace(cloud, attributes={**cloud.attributes, **values}))
    assert "voxloom_intensity" in said
    back = vl.read(tmp_path / "b.las")
    assert back.attributes.keys() == cloud.attributes.keys()
    assert list(laspy.read(tmp_path / "b.las").user_data) == [2, 0]
    for name, wanted in values.items():
        np.testing.assert_array_equal(back.attributes[name], wanted, strict=True)


def test_a_cloud_from_elsewhere_fills_the_standard_fields(tmp_path):
    points = np.array([[1.0, 2, 3], [np.nan, 0, 0], [4, 5, 6]])
    attributes = {"scalar_Classification": np.float32([2, 0, 6])}
    cloud = vl.PointCloud(points, colors=np.eye(3), attributes=attributes, crs="EPSG:26910")
    assert "1 point(s) with NaN" in written(tmp_path / "a.las", cloud)
    las = laspy.read(tmp_path / "a.las")
    assert (list(las.classification), list(las.red), list(las.return_number)) == ([2, 6], [65535, 0], [1, 1])
    assert las.header.parse_crs().to_epsg() == 26910 and las.header.global_encoding.wkt


def test_eight_bit_colours_in_las_are_recognised_and_stay_so(tmp_path):
    las = laspy.read(survey(tmp_path / "a.las", count=1))
    las.red, las.green, las.blue = [255], [51], [0]
    las.write(tmp_path / "a.las")
    cloud = vl.read(tmp_path / "a.las")
    np.testing.assert_allclose(cloud.colors, [[1, 0.2, 0]])
    vl.write(tmp_path / "b.las", cloud)
    assert list(laspy.read(tmp_path / "b.las").green) == [51]


def test_text_has_no_more_decimals_than_the_scales(tmp_path):
    cloud = vl.read(survey(tmp_path / "a.las"))
    written(tmp_path / "a.csv", cloud)
    cells = np.loadtxt(tmp_path / "a.csv", str, delimiter=",", skiprows=1, usecols=(0, 1, 2))
    assert max(len(cell.partition(".")[2]) for cell in cells.flat) == 3
    np.testing.assert_allclose(cells.astype(float), cloud.points, rtol=0, atol=1e-9)


def test_other_formats_name_what_they_lose(tmp_path):
    said = written(tmp_path / "a.pcd", vl.read(survey(tmp_path / "a.las")))
    assert all(words in said for words in ("coordinate system", "scales, offsets", "colours to 8 bits", "'echo shape'"))


@pytest.mark.parametrize("version", ["1.2", "1.4"])
@pytest.mark.parametrize("code", ["EPSG:32633", "EPSG:26910+5703", None])
def test_another_coordinate_system_replaces_the_old(tmp_path, version, code):
    cloud = vl.read(survey(tmp_path / "a.las", version=version))
    vl.write(tmp_path / "b.las", dataclasses.replace(cloud, crs=code))
    assert laspy.read(tmp_path / "b.las").header.parse_crs() == (code and pyproj.CRS(code))


def test_a_projection_of_the_files_own_is_not_taken_for_its_geographic_base(tmp_path):
    las = laspy.read(survey(tmp_path / "a.las", crs="EPSG:4269"))
    las.vlrs.get("GeoKeyDirectoryVlr")[0].geo_keys[0].value_offset = 1  # the model is projected
    las.vlrs.get("GeoAsciiParamsVlr")[0].strings = ["Quarry grid|"]
    las.write(tmp_path / "a.las")
    cloud = vl.read(tmp_path / "a.las")
    assert cloud.crs == "user-defined: Quarry grid" and not units.in_degrees(cloud)
    vl.write(tmp_path / "b.las", cloud)
    assert las_settings(tmp_path / "b.las") == las_settings(tmp_path / "a.las")


def test_old_versions_and_text_beyond_ascii_can_be_written_again(tmp_path):
    data = bytearray(survey(tmp_path / "a.las", point_format=1).read_bytes().replace(b"field notes", b"f\xe9eld notes"))
    data[25], data[26:30] = 0, "\xc5se ".encode("latin-1")
    (tmp_path / "a.las").write_bytes(data)
    vl.write(tmp_path / "b.las", vl.read(tmp_path / "a.las"))
    assert laspy.read(tmp_path / "b.las").xyz.tolist() == laspy.read(tmp_path / "a.las").xyz.tolist()


def test_a_copc_index_is_dropped_with_a_warning(tmp_path):
    las = laspy.read(survey(tmp_path / "a.laz", point_format=6, version="1.4"))
    las.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    las.evlrs.append(laspy.VLR("copc", 1000, "", bytes(32)))
    las.write(tmp_path / "a.copc.laz")
    assert "COPC" in written(tmp_path / "b.laz", vl.read(tmp_path / "a.copc.laz"))
    assert las_settings(tmp_path / "b.laz") == las_settings(tmp_path / "a.laz")


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(
    ("position", "layout", "value"),
    [(247, "<Q", 400), (247, "<Q", 2**30), (100, "<I", 2**31), (243, "<I", 2**31), (96, "<I", 2**31), (131, "<d", 0)],
)
def test_counts_that_the_file_cannot_back_are_refused(tmp_path, suffix, position, layout, value):
    data = bytearray(survey(path := tmp_path / f"a{suffix}", point_format=6, version="1.4").read_bytes())
    struct.pack_into(layout, data, position, value)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="cut short or damaged"):
        vl.read(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_reads_laz_after_its_parent_has(tmp_path):
    vl.write(path := tmp_path / "a.laz", np.random.default_rng(0).random((120_000, 3)))
    count = len(vl.read(path))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert len(pool.apply_async(vl.read, [path]).get(60)) == count == 120_000


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("EPSG:26910", pyproj.CRS("EPSG:26910").to_wkt("WKT1_ESRI"), True),
        ("EPSG:26910", "EPSG:26910+5703", True),
        ("EPSG:26910+6360", "EPSG:26910+5703", False),
        ("EPSG:26910", "EPSG:26911", False),
        ("EPSG:2903", "EPSG:2826", False),
        ("user-defined: A", "user-defined: A", True),
        ("user-defined: A", "EPSG:26910", False),
    ],
    ids=lambda value: str(value)[:16],
)
def test_coordinate_systems_are_compared_by_meaning(first, second, same):
    assert crs.same_system(first, second) is same


def test_degrees_are_recognised_with_or_without_a_coordinate_system():
    unit = np.random.default_rng(0).random((100, 3))
    assert units.in_degrees(vl.PointCloud(unit, crs="EPSG:4326"))
    assert units.in_degrees(vl.PointCloud(unit * (0.002, 0.002, 20) + (-123.07, 44.05, 120)))
    for size, place in [((1, 1, 1), 40), ((0.01, 0.01, 5), 0), ((0, 0, 5), 40), ((0.01, 0.01, 5), 5e5)]:
        assert not units.in_degrees(vl.PointCloud(unit * size + place))


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(("point_format", "position"), [(3, 107), (6, 247)])
@pytest.mark.parametrize("count", [0, 290])
def test_points_that_the_header_does_not_count_are_never_left_out(tmp_path, suffix, point_format, position, count):
    path = survey(tmp_path / f"a{suffix}", point_format=point_format, version="1.4" if point_format > 5 else "1.2")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, position, count)
    with pytest.raises(ValueError, match=f"counts {count} points, but more follow"):
        vl.read(saved(tmp_path, path.name, data))


def test_a_wrong_byte_in_compressed_points_is_noticed(tmp_path):
    vl.write(tmp_path / "a.laz", np.random.default_rng(0).random((2000, 3)))
    data = (tmp_path / "a.laz").read_bytes()
    for at in range(len(data) // 4, len(data) * 3 // 4, 500):
        path = saved(tmp_path, "b.laz", data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            vl.read(path)


@pytest.mark.parametrize("factors", [(1e-3, 1e-3, 1e-3), (1, 1, 0.01), (0.6, 0.6, 0.6)])
def test_points_in_another_unit_get_a_scale_that_suits_them(tmp_path, factors):
    cloud = vl.read(survey(tmp_path / "a.las")).transform(np.diag([*factors, 1]))
    written(tmp_path / "b.las", cloud)
    assert (abs(laspy.read(tmp_path / "b.las").xyz - cloud.points) <= 1e-4 * np.array(factors)).all()


def test_moved_points_keep_the_surveys_scale_unless_asked(tmp_path):
    cloud = vl.read(survey(tmp_path / "a.las"))
    cloud.points[:] += 0.0004
    for exact, error in ((False, 4e-4), (True, 0)):
        vl.write(tmp_path / "b.las", cloud, exact=exact)
        np.testing.assert_allclose(abs(laspy.read(tmp_path / "b.las").xyz - cloud.points), error, atol=1e-6)


def test_points_that_are_replaced_or_joined_by_finer_ones_get_a_finer_scale(tmp_path):
    cloud = vl.read(survey(tmp_path / "a.las"))
    finer = dataclasses.replace(cloud, points=cloud.points + 0.0004, metadata={})
    for given in (dataclasses.replace(cloud, points=cloud.points / 1000), vl.PointCloud.concatenate([cloud, finer])):
        written(tmp_path / "b.las", given)
        np.testing.assert_allclose(laspy.read(tmp_path / "b.las").xyz, given.points, rtol=0, atol=1e-6)


def test_a_stray_point_does_not_coarsen_the_others(tmp_path):
    with pytest.raises(ValueError, match=r"coarse scales.*stray"):
        vl.write(tmp_path / "a.las", np.array([[0.123, 0, 0], [4e9, 0, 0]]))


def test_degrees_keep_centimetres_across_a_continent(tmp_path):
    points = np.array([[-123.12345678, 25.12345678, 10], [-70.87654321, 48.87654321, 20]])
    written(tmp_path / "a.las", vl.PointCloud(points, crs="EPSG:4326"))
    np.testing.assert_allclose(laspy.read(tmp_path / "a.las").xyz, points, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("name", "value"), [("classification", 40), ("return_number", 9)])
@pytest.mark.parametrize(("old", "new"), [(0, 6), (3, 7), (4, 9)])
def test_values_beyond_an_old_point_format_get_a_new_one(tmp_path, name, value, old, new):
    cloud = vl.read(survey(tmp_path / "a.las", point_format=old, version="1.3", count=2))
    cloud = cloud.with_attribute(name, np.uint8([2, value]))
    assert f"point format {new} for {name!r}" in written(tmp_path / "b.las", cloud)
    las, back = laspy.read(tmp_path / "b.las"), vl.read(tmp_path / "b.las")
    assert (
        list(las[name]) == [2, value] and las.header.global_encoding.wkt and las.header.parse_crs().to_epsg() == 26910
    )
    np.testing.assert_allclose(las.scan_angle * 0.006, cloud.attributes["scan_angle_rank"], atol=0.003)
    assert lists(cloud).items() <= lists(back).items() and back.no_data == cloud.no_data


@pytest.mark.parametrize("classes", [[2, 300], [-1, 2], [2, 2.5]])
def test_classes_that_no_point_format_holds_are_refused(tmp_path, classes):
    with pytest.raises(ValueError, match="classes 0 to 255"):
        vl.write(tmp_path / "a.las", vl.PointCloud(np.eye(3)[:2], attributes={"classification": np.array(classes)}))


@pytest.mark.parametrize(("time", "standard"), [(5000.0, False), (3e8, True), (-2e8, True)])
def test_the_header_says_which_kind_of_gps_time_it_holds(tmp_path, time, standard):
    vl.write(tmp_path / "a.las", vl.PointCloud(np.eye(3), attributes={"gps_time": np.full(3, time)}))
    assert laspy.read(tmp_path / "a.las").header.global_encoding.gps_time_type == standard


def test_no_data_follows_its_attribute_or_is_named(tmp_path):
    las = laspy.read(survey(tmp_path / "a.las", count=2))
    las.points.array["depth"] = [-1, 4]
    las.write(tmp_path / "a.las")
    cloud = vl.read(tmp_path / "a.las")
    assert cloud.missing("depth").tolist() == [True, False]
    cloud.attributes["depth"][1] = 0.123  # off the field's own steps
    vl.write(tmp_path / "b.las", cloud)
    assert vl.read(tmp_path / "b.las").missing("depth").tolist() == [True, False]
    assert "2.95 in 'depth' means no data" in written(tmp_path / "b.ply", cloud)


@pytest.mark.parametrize(
    ("records", "names"),
    [
        ([[("a", 3), ("b", 1), ("gone", 9)]], ["a", "b"]),
        ([[("a", 3)], [("b", 1)]], ["a", "b"]),
        ([[("a", 3)], [("a", 3)]], ["a", "ExtraBytes"]),
        ([[("a", 3), ("a", 1)]], ["a", "extra_a"]),
        ([[("intensity", 3), ("", 1)]], ["extra_intensity", "extra_"]),
        ([[("a", 3), ("b", 77)]], ["a", "ExtraBytes"]),
    ],
)
def test_odd_descriptions_of_extra_bytes(tmp_path, records, names):
    las = laspy.create(point_format=6)
    las.add_extra_dims([laspy.ExtraBytesParams("p", "u2"), laspy.ExtraBytesParams("q", "u1")])
    las.x, las.p, las.q = [1.0, 2.0], [300, 301], [7, 8]
    described = (
        b"".join(struct.pack("2xBx32s156x", code, name.encode()) for name, code in fields) for fields in records
    )
    las.vlrs[:] = [laspy.VLR("LASF_Spec", 4, record_data=data) for data in described]
    las.write(tmp_path / "a.las")
    vl.write(tmp_path / "b.laz", vl.read(tmp_path / "a.las"))
    for name in ("a.las", "b.laz"):
        assert list(lists(vl.read(tmp_path / name)).items())[-2:] == list(zip(names, ([300, 301], [7, 8])))


US_FOOT = 1200 / 3937


@pytest.mark.parametrize(
    ("keys", "lengths"),
    [
        ({3072: 26910, 3076: 9001, 4099: 9001}, (1, None)),
        ({3072: 26910, 3076: 9002}, (0.3048, None)),
        ({3072: 26910, 4099: 9003}, (1, US_FOOT)),
        ({3072: 26910, 4096: 5703, 4099: 9003}, (1, US_FOOT)),
        ({3072: 2227, 4096: 5103, 4099: 9001}, (US_FOOT, 1)),
        ({3072: 32767, 3076: 9003, 4099: 9001}, (US_FOOT, 1)),
    ],
)
def test_units_in_geotiff_keys_win_over_those_of_the_codes(tmp_path, keys, lengths):
    las = laspy.read(survey(tmp_path / "a.las", crs=None))
    table = [[1, 1, 0, len(keys) + 1], [1024, 0, 1, 1], *([key, 0, 1, value] for key, value in keys.items())]
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, record_data=np.array(table, "<u2").tobytes()))
    las.write(tmp_path / "a.las")
    cloud = vl.read(tmp_path / "a.las")
    vl.write(tmp_path / "b.las", dataclasses.replace(cloud, metadata={}))
    for system in (cloud.crs, vl.read(tmp_path / "b.las").crs):
        assert crs.unit_lengths(system) == pytest.approx(lengths)


def test_real_surveys(data):
    assert units.axis_scale(vl.read(data / "aerial/autzen-bmx-2023.las"))[2] == pytest.approx(US_FOOT)
    with laspy.open(path := data / "aerial/one_stream.laz") as file:
        np.testing.assert_allclose(vl.read(path).points.max(0), file.header.maxs)


@pytest.mark.parametrize("point_format", [1, 3])
def test_a_survey_without_colours_takes_them_at_full_depth(tmp_path, point_format):
    blank = laspy.create(point_format=point_format)
    blank.x = blank.y = blank.z = np.arange(2.0)
    blank.write(tmp_path / "a.las")
    cloud = vl.read(tmp_path / "a.las")
    vl.write(tmp_path / "b.las", cloud)
    assert not laspy.read(tmp_path / "b.las").header.vlrs
    vl.write(tmp_path / "b.ply", vl.PointCloud(np.eye(3), colors=np.eye(3)))
    painted, joined = dataclasses.replace(cloud, colors=np.ones((2, 3))), [cloud, vl.read(tmp_path / "b.ply")]
    for given in (painted, joined) if point_format == 1 else (painted,):
        written(tmp_path / "b.las", given)
        assert laspy.read(tmp_path / "b.las").red.max() == 65535


def test_joining_two_kinds_of_gps_time_is_named(tmp_path):
    las = laspy.read(survey(tmp_path / "week.las"))
    las.header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    las.write(tmp_path / "standard.las")
    week, standard = vl.read(tmp_path / "week.las"), vl.read(tmp_path / "standard.las")
    assert "seconds of the week" in written(tmp_path / "a.las", [week, standard])
    assert not written(tmp_path / "a.las", [week, week])
