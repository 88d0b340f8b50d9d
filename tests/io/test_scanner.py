import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import saved
from voxloom.io.scanner import scan


@pytest.mark.parametrize("spelling", ["{!r}", "{:.18e}", "{:.16E}", "{:+.9g}", "{:.3e}"])
def test_numbers_have_the_bits_that_python_gives_them(spelling):
    random = np.random.default_rng(0)
    values = random.normal(size=30_000) * 10.0 ** random.choice(np.r_[-170:15, 45:190], 30_000)
    words = [*map(spelling.format, values.tolist()), "0", "-0.0", "5.", ".5", "007", "9999999999999999999", "NaN"]
    assert scan(words, 1, None).tobytes() == np.array(list(map(float, words))).tobytes()


def test_a_number_halfway_between_two_floats_is_declined_and_its_neighbours_are_not():
    for halfway in (2**53 + 1, 2**62 + 512, 2**63 + 3 * 1024):
        assert scan([str(halfway)], 1, None) is None
        for near in (halfway - 1, halfway + 1):
            assert scan([str(near)], 1, None).item() == float(near)


@pytest.mark.parametrize("delimiter", [None, ",", "\t"])
def test_whatever_it_accepts_numpy_reads_the_same(delimiter):
    random, accepted = np.random.default_rng(1), 0
    pieces = ["1", "25", "0", "1", "25", *[delimiter or " "] * 4, *" \t,.-+e\né\0", "nan", "e-400", "1" * 20]
    for _ in range(20_000):
        line = "".join(pieces[at] for at in random.integers(len(pieces), size=random.integers(1, 7)))
        if (table := scan([line], 2, delimiter)) is not None:
            accepted += 1
            expected = np.loadtxt(list(filter(str.strip, line.split("\n"))), delimiter=delimiter, ndmin=2)
            np.testing.assert_array_equal(table, expected, repr(line), strict=True)
    assert accepted > 100


@pytest.mark.parametrize("suffix", [".csv", ".xyz", ".ply", ".pcd"])
def test_large_files_go_through_it(tmp_path, monkeypatch, suffix):
    points = np.random.default_rng(0).normal(4e6, 100, (1000, 3))
    vl.write(path := tmp_path / f"a{suffix}", points, encoding="text")
    monkeypatch.setattr("voxloom.io.records.LARGE", 0)
    monkeypatch.setattr("numpy.loadtxt", None)
    assert vl.read(path).points.tolist() == points.tolist()


def test_what_it_declines_is_read_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("voxloom.io.records.LARGE", 0)
    points = vl.read(saved(tmp_path, "a.csv", "1;2;3,5\n" * 300 + "inf;1e-320;3\n")).points
    assert points[-2:].tolist() == [[1, 2, 3.5], [np.inf, 1e-320, 3]]
