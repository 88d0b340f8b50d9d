"""`register_many`."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import voxloom as vl
from tests.registration import scenes, sites
from voxloom.registration import many

SITE = sites.dunes(2, 2)
STRANGER = sites.dunes(1, seed=1).scans[0]


def assert_right(site, result, rows=slice(None)):
    shifts, degrees = sites.Site(site.scans, site.poses).errors(result.poses[rows])
    assert result.placed[rows].all() and shifts.max() < 0.01 and degrees.max() < 0.1


def test_scans_in_random_frames_are_placed_in_the_first():
    site, steps = SITE.scrambled(), []
    result = vl.register_many(site.scans, callback=lambda *counts: steps.append(counts))
    assert_right(site, result)
    assert_array_equal(result.poses[0], np.eye(4))
    assert all(edge.source > edge.target and edge.used and edge.residual < 0.005 for edge in result.edges)
    assert steps[-1][0] == steps[-1][1] == len(steps) >= len(result.edges) == 6


@pytest.mark.parametrize("place", [0, 2])
def test_a_stranger_is_not_placed(place):
    site = sites.dunes(3).scrambled()
    result = vl.register_many([*site.scans[:place], STRANGER, *site.scans[place:]])
    assert_right(site, result, np.arange(4) != place)
    assert not result.placed[place] and not any(e.used for e in result.edges if place in (e.source, e.target))
    assert_array_equal(result.poses[[0, place]], [np.eye(4)] * 2)


@pytest.mark.parametrize(("site", "claim"), [(SITE, 1.0), (sites.dunes(3), 0.45)], ids=["several_loops", "one_loop"])
def test_a_false_link_is_dropped_and_reported_though_it_is_not_the_weakest(site, claim, monkeypatch):
    def misled(source, target, **options):
        fit = vl.register(source, target, **options)
        if [scan.pyramid().center.round().tolist() for scan in (source, target)] == [[3, 0, 0], [0, 0, 0]]:
            return replace(fit, T_target_source=scenes.pose((0, 0, 90)), overlap=claim)
        return fit

    monkeypatch.setattr(many, "register", misled)
    result = vl.register_many(map(vl.registration.PreparedCloud, site.scans))
    assert_right(site, result)
    [dropped] = [edge for edge in result.edges if not edge.used]
    assert (dropped.source, dropped.target, dropped.registration.status) == (1, 0, "converged")
    assert dropped.residual > 0.1


def test_a_part_of_the_site_that_repeats_misplaces_nothing():
    """One scan also holds a copy of the first one's far side, so that the two truly fit."""
    site = sites.dunes(5, 2, count=3000)
    twin = scenes.moved(scenes.pose((0, 0, 180), (15, 0, 0)), site.scans[0][site.scans[0][:, 0] < 0])
    site.scans[4], site.scans[9] = (scan[scan[:, 0] < 15] for scan in (site.scans[4], site.scans[9]))
    site.scans[4] = np.r_[site.scans[4], twin + np.random.default_rng(0).normal(0, 0.002, twin.shape)]
    result = vl.register_many(site.scans)
    assert_right(site, result)
    dropped = [(e.source, e.target) for e in result.edges if e.registration.status == "converged" and not e.used]
    assert (4, 0) in dropped and all(4 in pair for pair in dropped)


def test_rough_poses_are_refined_at_map_coordinates_without_a_search(monkeypatch):
    monkeypatch.delattr(many, "affinities")
    site = sites.Site([scan + scenes.UTM for scan in SITE.scans], SITE.poses).scrambled()
    nudges = [scenes.pose(shift=scenes.UTM) @ scenes.pose((k, 1, -k), (0.1, -0.1 * k, 0)) for k in range(4)]
    init = nudges @ scenes.pose(shift=-scenes.UTM)[None] @ site.poses
    init = np.concatenate([init, [scenes.pose(shift=(1, 2, 3))]])
    result = vl.register_many([*site.scans, np.zeros((0, 3))], init=init)
    assert_right(site, result, slice(4))
    assert not result.placed[4]
    assert_allclose(result.poses[4], np.linalg.inv(init[0]) @ init[4])


def test_poses_act_on_the_stored_coordinates_when_heights_are_in_feet():
    site, feet = sites.dunes(2).scrambled(), np.array([1, 1, 3937 / 1200])
    clouds = [vl.PointCloud(scan * feet, crs="EPSG:26910+6360") for scan in site.scans]
    result, expected = vl.register_many(clouds), scenes.moved(np.linalg.solve(*site.poses), site.scans[1]) * feet
    again = vl.register_many(clouds, init=result.poses)
    for pose in (result.poses[1], result.edges[0].registration.T_target_source, again.poses[1]):
        assert_allclose(clouds[1].transform(pose).points, expected, atol=0.02)


def test_levelled_scans_stay_level():
    site = sites.dunes(3).scrambled(levelled=True)
    result = vl.register_many(site.scans, lock=("roll", "pitch"))
    assert_right(site, result)
    assert_allclose(result.poses[:, 2, :3], [[0, 0, 1]] * 3, atol=1e-12)


def test_pairs_tried_grow_with_the_scans_and_not_with_their_square():
    site, order = sites.dunes(12, count=2500), np.random.default_rng(0).permutation(12)
    site = sites.Site([site.scans[at] for at in order], site.poses).scrambled()
    result = vl.register_many(site.scans)
    assert result.placed.all() and site.errors(result.poses)[0].max() < 0.1 and len(result.edges) < 45


def test_one_scan():
    result = vl.register_many([STRANGER])
    assert result.placed.tolist() == [True] and result.edges == ()
    assert_array_equal(result.poses, [np.eye(4)])


@pytest.mark.parametrize(
    ("clouds", "options", "error", "text"),
    [
        ([], {}, ValueError, "0 clouds"),
        (STRANGER, {}, TypeError, "list of clouds"),
        ([STRANGER, STRANGER[:, :2]], {}, ValueError, r"clouds\[1\]"),
        ([STRANGER] * 2, {"init": np.eye(4)}, ValueError, r"\(2, 4, 4\)"),
        ([STRANGER] * 2, {"init": [np.eye(4), np.diag([2, 2, 2, 1])]}, ValueError, r"init\[1\] scales"),
        ([STRANGER] * 2, {"lock": "x"}, ValueError, "roll and pitch"),
        ([STRANGER] * 2, {"lock": ("roll", "pitch"), "init": [np.eye(4), scenes.TILT]}, ValueError, "tilts"),
        ([STRANGER] * 2, {"search": "yes"}, ValueError, "search"),
    ],
)
def test_bad_arguments(clouds, options, error, text):
    with pytest.raises(error, match=text):
        vl.register_many(clouds, **options)


@pytest.mark.parametrize(("name", "shift", "degrees"), [("kitchen", 0.1, 4), ("kitti07", 0.2, 0.5)])
def test_real_scans_in_random_frames(data, name, shift, degrees):
    site = sites.recorded(data / "pairs" / name).scrambled()
    result = vl.register_many(site.scans)
    assert result.placed.all() and (np.max(site.errors(result.poses), 1) < (shift, degrees)).all()
