import numpy as np
import pytest

import voxloom as vl
from tests.neighbors import reference
from tests.neighbors.reference import KINDS, cloud, on_x, put, sample_in_rounds


@pytest.mark.parametrize("kind", KINDS)
def test_samples_equal_brute_force(device, interpreted, kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for size, count in [(40, 6)] if interpreted else [(9, 3), (130, 60), (1100, 100), (17_000, 300), (40_000, 300)]:
        points = cloud(kind, size, rng, np.float64 if kind == "holes" else np.float32)
        (p,) = put(device, points)
        assert vl.farthest_points(p, count).tolist() == reference.farthest(points, count)
        start = int(np.flatnonzero(np.isfinite(points).all(1))[-1])
        assert vl.farthest_points(p, count, start=start).tolist() == reference.farthest(points, count, start)


@pytest.mark.parametrize("kind", ["lattice", "holes"])
@pytest.mark.parametrize("started", [False, True])
def test_each_cloud_is_sampled_alone(device, interpreted, monkeypatch, kind, started):
    if interpreted and started:
        sample_in_rounds(monkeypatch)
    rng, (size, count) = np.random.default_rng(0), (70, 4) if interpreted else (9000, 150)
    points, batch = cloud(kind, size, rng), rng.integers(-1, 3, size)
    last = [int(np.flatnonzero(np.isfinite(points).all(1) & (batch == b))[-1]) for b in range(3)]
    p, labels = put(device, points, batch)
    expected = [reference.farthest(points, count, last[b] if started else None, batch == b) for b in range(3)]
    assert vl.farthest_points(p, count, batch=labels, start=last if started else None).tolist() == expected


@pytest.mark.parametrize("started", [False, True])
def test_each_cloud_may_have_its_own_count(device, started):
    rng, counts = np.random.default_rng(1), [1, 9, 0, 3]
    points, batch = cloud("holes", 90, rng), rng.integers(-1, 4, 90)
    last = [int(np.flatnonzero(np.isfinite(points).all(1) & (batch == b))[-1]) for b in range(4)]
    samples = [reference.farthest(points, 9, last[b] if started else None, batch == b)[: counts[b]] for b in range(4)]
    p, labels, array = put(device, points, batch, np.int32(counts))
    found = vl.farthest_points(p, array if started else counts, batch=labels, start=last if started else None)
    assert found.tolist() == [row for sample in samples for row in sample]


@pytest.mark.parametrize("kind", ["lattice", "holes"])
def test_rounds_of_candidates_take_the_same_samples(device, interpreted, monkeypatch, kind):
    """Up to the last point, and with so few lanes that each holds several."""
    sample_in_rounds(monkeypatch)
    points = cloud(kind, 14 if interpreted else 700, np.random.default_rng(0))
    count = int(np.isfinite(points).all(1).sum())
    assert vl.farthest_points(*put(device, points), count).tolist() == reference.farthest(points, count)
    with pytest.raises(ValueError, match="finite points"):
        vl.farthest_points(*put(device, on_x([0, np.nan, 1])), 3)


def test_no_row_repeats_and_none_is_missing(device):
    assert vl.farthest_points(*put(device, on_x([0, 0, 1, 5])), 4).tolist() == [0, 3, 2, 1]
    assert vl.farthest_points(*put(device, on_x([np.nan, 0, 0, 1])), 3).tolist() == [1, 3, 2]
    assert vl.farthest_points(*put(device, on_x([3e38, -3e38, 0])), 3).tolist() == [0, 1, 2]
    assert vl.farthest_points(*put(device, on_x([])), 0).shape == (0,)


@pytest.mark.parametrize(
    ("values", "count", "batch", "start", "message"),
    [
        ([0, 0, 1, 5], 5, None, None, "count is 5, but the cloud has 4"),
        ([0, np.nan, 1], 3, None, None, "the cloud has 2 finite"),
        ([np.nan], 1, None, None, "the cloud has 0 finite"),
        ([0, 1, 2, 3], 2, [0, 0, 0, 1], None, "cloud 1 has 1 finite"),
        ([0, 1, 2, 3], 1, [0, 0, 2, 2], None, "cloud 1 has 0 finite"),
        ([0, 1], 1, [0, 2**40], None, "without gaps"),
        ([0, 1], 0, [0, 2**63 - 1], None, "without gaps"),
        ([0, 1], 1, None, 2, "start is 2"),
        ([0, np.nan], 1, None, 1, "start is 1"),
        ([0, 1], 1, [0, 1], [0, 0], "start is 0 for cloud 1"),
        ([0, 1], 1, [0, 1], 0, "1 rows for 2 clouds"),
        ([0, 1], -1, None, None, "count is -1"),
        ([0, 1, np.nan], [1, 2], [0, 1, 1], None, "count is 2, but cloud 1 has 1 finite"),
        ([0, 1], [1], [0, 1], None, "1 entries, but there is a cloud 1"),
        ([0, 1], [1, -1], [0, 1], None, "count is -1"),
    ],
)
def test_bad_arguments_are_explained(device, values, count, batch, start, message):
    points, labels = put(device, on_x(values), batch)
    with pytest.raises(ValueError, match=message):
        vl.farthest_points(points, count, batch=labels, start=start)
