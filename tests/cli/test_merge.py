"""`voxloom merge`."""

import csv
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import voxloom as vl
from tests.cli.helpers import refused, run
from tests.registration import scenes, sites
from voxloom.registration import many

SITE = sites.dunes(3)
WHOLE, COUNT = np.concatenate(SITE.scans), len(SITE.scans[0])
NUDGES = np.array([np.eye(4), scenes.pose((1, 0, 2), (0.2, 0, 0.1)), scenes.pose((0, -1, 1), (0, 0.1, -0.2))])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("scans")


def save(clouds, names="abcdef", suffix=".ply"):
    for name, cloud in zip(names, clouds):
        vl.write(f"scans/{name}{suffix}", cloud if isinstance(cloud, vl.PointCloud) else vl.PointCloud(cloud))


def merge(*arguments):
    return run("merge", *arguments, "--device", "cpu")


def links(path="site.links.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_scans_in_any_frames_become_one_cloud_with_every_attribute():
    site = SITE.scrambled()
    clouds = [vl.PointCloud(scan, attributes={"intensity": np.arange(COUNT, dtype=np.uint16)}) for scan in site.scans]
    save([clouds[0], clouds[1].with_attribute("echo", np.full(COUNT, 0.5)), clouds[2]])
    result = merge("scans", "-o", "site.laz", "--plot", "site.png")
    assert result.stdout.split()[:3] == ["Scan", "Points", "Links"]
    assert result.exit_code == 0 and "Placed 3 of 3 scans. Pairs tried: 3; used as links: 3." in result.stdout
    merged, report = vl.read("site.laz"), json.loads(Path("site.poses.json").read_text())
    assert_allclose(scenes.moved(site.poses[0], merged.points), WHOLE, atol=0.01)
    assert_array_equal(merged.attributes["scan"], np.repeat([0, 1, 2], COUNT))
    assert_array_equal(merged.attributes["intensity"], np.tile(np.arange(COUNT), 3))
    assert_array_equal(merged.attributes["echo"], np.repeat([np.nan, 0.5, np.nan], COUNT))
    assert site.errors(np.array([scan["pose"] for scan in report["scans"]]))[0].max() < 0.01
    assert [row["outcome"] for row in links()] == ["used"] * 3
    assert all(0 <= float(row["residual"]) < 0.005 and 0.001 < float(row["normal_distance"]) < 0.01 for row in links())
    with Image.open("site.png") as picture:
        assert picture.width > picture.height

    again = json.loads(merge("scans", "--init", "site.poses.json", "--json").stdout)
    assert all(scan["placed"] and np.abs(scan["shift"]).max() < 0.005 for scan in again["scans"])


def test_a_stranger_is_left_out_and_named():
    save([*SITE.scans[:2], sites.dunes(1, seed=1).scans[0]], ["a", "b", "stranger"])
    result = merge("scans", "-o", "site.ply")
    assert result.exit_code == 1 and "stranger.ply could not be placed" in result.stderr
    assert_allclose(vl.read("site.ply").points, WHOLE[: 2 * COUNT], atol=0.01)
    assert all(row["reason"] and not row["residual"] for row in links() if "stranger" in row["source"])


def test_nothing_is_written_if_no_scans_link():
    save([SITE.scans[0], sites.dunes(1, seed=1).scans[0]])
    assert "no two of the 2 scans" in refused("merge", "scans", "-o", "site.ply", "--device", "cpu")
    assert os.listdir() == ["scans"]


def test_a_dropped_link_is_named(monkeypatch):
    fits = []

    def misled(*clouds, **options):
        fits.append(vl.register(*clouds, **options))
        return replace(fits[0], T_target_source=scenes.pose((0, 0, 90)), overlap=0.2) if len(fits) == 1 else fits[-1]

    monkeypatch.setattr(many, "register", misled)
    save(SITE.scans)
    result = merge("scans", "-o", "site.ply", "--no-search")
    assert result.exit_code == 0 and "contradict" in result.stderr
    assert sorted(row["outcome"] for row in links()) == ["dropped", "used", "used"]
    assert_allclose(vl.read("site.ply").points, WHOLE, atol=0.01)


def test_heights_in_feet_and_withheld_points():
    """The withheld half of each scan floats above the rest, by a different height."""
    to_file, clouds = np.array([1, 1, 3937 / 1200]), []
    for number, (scan, nudge) in enumerate(zip(SITE.scans, NUDGES)):
        points = scenes.moved(nudge, np.r_[scan + np.array([0, 0, 0.05 * number]), scan]) + scenes.UTM
        withheld = (np.arange(2 * COUNT) < COUNT).astype(np.uint8)
        clouds.append(vl.PointCloud(points * to_file, attributes={"withheld": withheld}, crs="EPSG:26910+6360"))
    save(clouds, suffix=".las")
    assert "Lengths are in m." in merge("scans", "-o", "site.las").stdout
    merged = vl.read("site.las")
    assert merged.crs == vl.read("scans/a.las").crs and len(merged) == 6 * COUNT
    assert_allclose(merged.points[~merged.withheld()] / to_file - scenes.UTM, WHOLE, atol=0.01)


@pytest.mark.parametrize("rows", [4, 16])
def test_rough_poses_set_the_frame(rows):
    site = SITE.scrambled()
    save(site.scans)
    np.savetxt("scans/rough.txt", (NUDGES @ site.poses).reshape(-1, rows), "%.4f")
    assert merge("scans", "-o", "site.ply", "--init", "scans/rough.txt", "--max-points", 4000).exit_code == 0
    assert_allclose(vl.read("site.ply").points, WHOLE, atol=0.015)


def test_the_stations_of_one_file_are_its_scans():
    site = SITE.scrambled()
    with open("stations.ptx", "w") as file:
        for scan, pose in zip(site.scans, NUDGES @ site.poses):
            print(COUNT, 1, sep="\n", file=file)
            for table in (pose.T[[3, 0, 1, 2], :3], pose.T, np.c_[scan, np.full(COUNT, 0.5)]):
                np.savetxt(file, table, "%.9f")
    report = json.loads(merge("stations.ptx", "-o", "site.ply", "--json").stdout)
    assert_allclose([scan["pose"] for scan in report["scans"]], site.poses, atol=0.01)
    assert_allclose(vl.read("site.ply").points, WHOLE, atol=0.01)
    assert_array_equal(vl.read("site.ply").attributes["scan"], np.repeat([0, 1, 2], COUNT))


def test_outputs_are_not_replaced_unasked_and_neither_they_nor_poses_are_taken_for_scans():
    save(SITE.scans[:2])
    Path("scans/site.links.csv").write_text("mine")
    np.savetxt("scans/poses.txt", NUDGES[:2].reshape(-1, 4))
    assert "exists already" in refused("merge", "scans", "-o", "scans/site.ply")
    for _ in range(2):
        assert merge("scans", "-o", "scans/site.ply", "--overwrite").exit_code == 0
        assert len(vl.read("scans/site.ply")) == 2 * COUNT


def test_an_earlier_result_is_no_scan_beside_its_own():
    save(SITE.scans[:2])
    merge("scans", "-o", "scans/site.laz")
    for inputs in (["scans"], ["scans/a.ply", "scans/b.ply", "scans/site.laz"]):
        result = merge(*inputs, "-o", "again.ply", "--overwrite")
        assert result.stderr.count("scans/") == 1 and "site.laz was merged from these" in result.stderr
        assert_allclose(vl.read("again.ply").points, WHOLE[: 2 * COUNT], atol=0.01)

    os.remove("scans/site.poses.json")
    assert "site.laz: unlike other scans" in refused("merge", "scans")
    assert "Placed 3 of 3" in merge("scans", "scans/site.laz").stdout


def test_an_earlier_result_is_a_scan_beside_others():
    vl.write("a.ply", SITE.scans[0])
    vl.write("b.ply", SITE.scans[1])
    merge("a.ply", "b.ply", "-o", "scans/both.ply")
    save(SITE.scans[2:], "c")
    assert merge("scans", "-o", "site.ply").exit_code == 0
    assert_allclose(vl.read("site.ply").points, WHOLE, atol=0.01)


def test_a_scan_that_is_named_before_its_folder_comes_first_and_once():
    save(SITE.scans[:2])
    report = json.loads(merge(Path("scans/b.ply").absolute(), "scans", "--json").stdout)
    assert [Path(scan["name"]).name for scan in report["scans"]] == ["b.ply", "a.ply"]


def test_earlier_scan_numbers_are_kept_and_names_stay_text():
    numbered = vl.PointCloud(SITE.scans[0], attributes={"scan": np.full(COUNT, 7, np.uint8)})
    vl.write("=a.ply", numbered)
    vl.write("b.ply", replace(numbered, points=SITE.scans[1]))
    merge("=a.ply", "b.ply", "-o", "site.ply")
    attributes = vl.read("site.ply").attributes
    assert set(attributes["scan"]) == {7} and set(attributes["merged_scan"]) == {0, 1}
    assert links()[0]["target"] == "'=a.ply"


@pytest.mark.parametrize("first", ["map.las", "local.las"])
def test_the_site_has_a_coordinate_system_only_if_it_lies_in_it(first):
    vl.write("map.las", vl.PointCloud(SITE.scans[0] + scenes.UTM, crs="EPSG:26910"))
    vl.write("local.las", vl.PointCloud(SITE.scans[1]))
    assert merge(first, *{"map.las", "local.las"} - {first}, "-o", "site.las").exit_code == 0
    assert vl.read("site.las").crs == vl.read(first).crs


def test_bad_input_gets_one_line():
    save(SITE.scans[:2])
    np.savetxt("one.txt", np.eye(4))
    assert "two scans or more" in refused("merge", "scans/a.ply")
    assert "1 poses for 2 scans" in refused("merge", "scans", "--init", "one.txt")
    assert "absent.ply" in refused("merge", "scans", "absent.ply")
    assert "roll and pitch" in refused("merge", "scans", "--lock", "x", "--device", "cpu")


def test_a_scan_that_the_site_replaces_is_part_of_it():
    save(SITE.scans)
    assert merge("scans", "-o", "scans/c.ply", "--overwrite").exit_code == 0
    assert_allclose(vl.read("scans/c.ply").points, WHOLE, atol=0.01)
