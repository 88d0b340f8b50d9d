"""Thinning in chunks, against a plain loop over the voxels."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import voxloom as vl
from tests.io.helpers import lists
from voxloom.processing import spill, voxels
from voxloom.processing.thinning import thin
from voxloom.runtime.buffers import TEXT

pytestmark = pytest.mark.filterwarnings("error")

SITE = np.array([6e5, 5e6, 300])
CATEGORIES = ("classification", "scalar_Label", "code", "serial", "flag")


def survey(count=1200):
    """Points in no order, a quarter of them in one voxel, with every kind of column and gaps in most."""
    random = np.random.default_rng(0)
    points = random.uniform(-3, 3, (count, 3)) * np.where(random.random((count, 1)) < 0.25, 0.01, 1) + SITE + 0.5
    points[5] = np.nan
    attributes = {
        "intensity": random.choice([-1, 3, 40, 500], count).astype(np.int16),
        "reflectance": np.where(random.random(count) < 0.3, np.nan, random.random(count)),
        "classification": random.choice([2, 6, 9, 255], count).astype(np.uint8),
        "scalar_Label": random.choice([-0.0, 0, 7, np.nan], count).astype(np.float32),
        "code": random.choice(["", "kerb", "a rather long word for a tree"], count).astype(TEXT),
        "serial": random.permutation(count).astype(np.uint64) + 2**63,
        "flag": random.random(count) < 0.5,
        "depth": np.r_[random.integers(0, 3, count - 1), 0.5],  # only its last value shows it to be no category
        "gps_time": np.arange(count, dtype=float),
        "withheld": np.r_[random.random(count - 1) < 0.1, 0].astype(np.uint8),
    }
    attributes["classification_confidence"] = np.where(random.random(count) < 0.3, np.nan, random.random(count))
    no_data = {"intensity": -1, "classification": 255}
    colors, normals = random.random((2, count, 3), np.float32)
    return vl.PointCloud(points, colors=colors, normals=normals, attributes=attributes, metadata={"no_data": no_data})


def members(cloud):
    """The rows in each voxel of size 1, in order of voxel, and the one nearest to its centre."""
    found = defaultdict(list)
    for row, point in enumerate(cloud.points):
        if np.isfinite(point).all() and not cloud.attributes["withheld"][row]:
            found[tuple(np.floor(point))].append(row)
    for cell, rows in sorted(found.items()):
        yield rows, rows[np.linalg.norm(cloud.points[rows] - cell - 0.5, axis=1).argmin()]


def thinned(cloud, size=1, rows=10**6, **options):
    chunks = (cloud.select(slice(start, start + rows)) for start in range(0, len(cloud), rows))
    return vl.PointCloud.concatenate(thin(chunks, size, **options).chunks)


@pytest.fixture
def little_memory(monkeypatch):
    """Room for about five voxels, so that rows are spilled twice over, and for few votes."""
    monkeypatch.setattr(voxels, "_VOXEL_BYTES", 1000)
    monkeypatch.setattr(voxels, "_PAIRS", 400)
    for name, value in {"_HELD_BYTES": 0, "_PAGE_ROWS": 2, "_PAGES": 1}.items():
        monkeypatch.setattr(spill, name, value)


def test_each_column_merges_as_what_it_is():
    cloud = survey()
    result, voxel_rows = thinned(cloud), list(members(cloud))
    assert len(result) == len(voxel_rows)
    for at, (rows, nearest) in enumerate(voxel_rows):
        assert_allclose(result.points[at], cloud.points[rows].mean(0), rtol=0, atol=1e-7)
        assert_allclose(result.colors[at], cloud.colors[rows].mean(0), atol=1e-6)
        normal = cloud.normals[rows].sum(0)
        assert_allclose(result.normals[at], normal / np.linalg.norm(normal), atol=1e-6)
        for name, values in cloud.attributes.items():
            known = [value for value in values[rows].tolist() if value == value and value != cloud.no_data.get(name)]
            found, expected = result.attributes[name][at], values[nearest]
            if name == "classification_confidence":
                codes, kept = cloud.attributes["classification"][rows], result.attributes["classification"][at]
                shares = values[rows][(codes == kept) & (codes != 255) & ~np.isnan(values[rows])]
                assert found == pytest.approx(shares.mean() if len(shares) else np.nan, nan_ok=True)
                continue
            if known and name == "reflectance":
                assert found == pytest.approx(np.mean(known))
                continue
            if known and name == "intensity":
                expected = np.rint(np.mean(known))
            elif known and name in CATEGORIES:
                expected = min(Counter(known).items(), key=lambda vote: (-vote[1], vote[0]))[0]
            assert_array_equal(found, expected, err_msg=name)
    assert [values.dtype for values in result.attributes.values()] == [v.dtype for v in cloud.attributes.values()]


@pytest.mark.parametrize("keep_original", [False, True])
def test_neither_chunks_nor_spilling_change_a_bit(request, tmp_path, keep_original):
    cloud = survey()
    whole = thinned(cloud, keep_original=keep_original)
    results = [thinned(cloud, rows=7, keep_original=keep_original)]
    request.getfixturevalue("little_memory")
    results.append(thinned(cloud, rows=500, keep_original=keep_original, folder=tmp_path))
    for result in results:
        for name in ("points", "colors", "normals"):
            assert_array_equal(getattr(result, name), getattr(whole, name), strict=True)
        for name, values in whole.attributes.items():
            assert_array_equal(result.attributes[name], values, strict=True)


def test_kept_records_are_the_nearest_in_the_order_of_the_file(tmp_path, little_memory):
    cloud = survey()
    kept = thinned(cloud, rows=100, keep_original=True, folder=tmp_path)
    rows = sorted(nearest for _, nearest in members(cloud))
    assert kept.attributes["gps_time"].tolist() == rows
    assert_array_equal(kept.points, cloud.points[rows])


@pytest.mark.parametrize("crs", ["EPSG:26910+8228", "EPSG:2992+5703"], ids=["heights in feet", "plane in feet"])
def test_voxels_are_cubes_whatever_the_unit_of_height(crs):
    ratio = 0.3048 if crs.endswith("8228") else 1 / 0.3048
    cloud = vl.PointCloud(np.random.default_rng(0).uniform(0, 3, (500, 3)))
    mixed = replace(cloud, points=cloud.points / (1, 1, ratio), crs=crs)
    for keep_original in (False, True):
        points = thinned(mixed, keep_original=keep_original).points * (1, 1, ratio)
        assert len(points) == 27
        assert_allclose(points, thinned(cloud, keep_original=keep_original).points)


@pytest.mark.parametrize(("codes", "merged"), [([2, 9, 9], 9), ([2.5, 9, 9.5], 7)])
def test_a_column_whose_name_is_a_guess_is_averaged_only_if_it_cannot_be_codes(codes, merged):
    attributes = {"intensity": np.array(codes, float)}
    cloud = vl.PointCloud(np.zeros((3, 3)), attributes=attributes, metadata={"guessed": ("intensity",)})
    assert thinned(cloud, rows=1).attributes["intensity"].tolist() == [merged]


@pytest.mark.parametrize("name", ["label", "scalar_Label", "original_classification"])
@pytest.mark.parametrize("shares", [np.float32([0.125, 0.5, 1]), np.uint8([10, 50, 100])])
def test_a_confidence_is_that_of_the_label_that_is_kept(name, shares):
    points, confidence = np.array([[0.5] * 3, [0.1] * 3, [0.9] * 3]), f"{name}_confidence"[:31]
    cloud = vl.PointCloud(points, attributes={confidence: shares, name: np.array([2, 6, 6])})
    assert lists(thinned(cloud, rows=1)) == {confidence: [shares[1:].mean()], name: [6]}
    assert lists(thinned(cloud, keep_original=True)) == {confidence: [shares[0]], name: [2]}


def test_normals_agree_in_sign_and_unknown_ones_are_left_out():
    normals = np.array([[np.nan, 0, 0], [0, 0.6, -0.8], [0, 0.6, 0.8], [0, 0, 0]])
    points = np.array([[0.1] * 3, [0.2] * 3, [0.5] * 3, [4] * 3])
    assert_allclose(thinned(vl.PointCloud(points, normals=normals)).normals, [[0, 0, 1], [0, 0, 0]])


def test_voxels_far_apart_on_every_axis_are_sorted():
    points = np.array([[1e12, -1e12, 5], [-1e12, 1e12, 1e12], [1e12, -1e12, -1e12]])
    assert_array_equal(thinned(vl.PointCloud(points), 0.001).points, points[[1, 2, 0]])


def test_a_cloud_with_only_withheld_points_is_refused():
    with pytest.raises(ValueError, match="withheld"):
        thinned(vl.PointCloud(np.eye(3), attributes={"withheld": np.ones(3, np.uint8)}))
