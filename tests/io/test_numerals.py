"""Rows of numbers, as text PLY and PCD files have them."""

import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import lists, saved
from voxloom.io import numerals

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("voxloom.io.lines.BLOCK", 2**15)


every_format = pytest.mark.parametrize("suffix", [".ply", ".pcd"])


def read(folder, suffix, body, count, size=4):
    properties = "".join(f"property float{8 * size} {axis}\n" for axis in "xyz")
    header = {
        ".ply": f"ply\nformat ascii 1.0\nelement vertex {count}\n{properties}end_header\n",
        ".pcd": f"FIELDS x y z\nSIZE {size} {size} {size}\nPOINTS {count}\nDATA ascii\n",
    }[suffix]
    return vl.read(saved(folder, f"a{suffix}", header + body)).points


def printed(points, spelling):
    return "".join(" ".join(map(spelling.format, row)) + "\n" for row in points.tolist())


@pytest.mark.parametrize("spelling", ["{!r}", "{:.18e}", "{:.30E}", "{:+.9g}"])
def test_numbers_have_the_bits_that_python_gives_them(tmp_path, spelling):
    random = np.random.default_rng(0)
    body = printed(random.normal(size=(3000, 3)) * 10.0 ** random.integers(-320, 300, (3000, 3)), spelling)
    body += f"{2**53 + 1} -0.0 .5\n"
    assert read(tmp_path, ".ply", body, 3001, 8).tobytes() == np.array(list(map(float, body.split()))).tobytes()


@every_format
@pytest.mark.parametrize("end", ["\n", " \r\n", "\r\r\n", "\n\n \n\t"])
def test_any_line_end_across_many_blocks(tmp_path, suffix, end):
    points = np.arange(30_000).reshape(-1, 3) / 4
    body = printed(points, "{}").replace("\n", end)
    for text in (body, body.rstrip()):
        np.testing.assert_array_equal(read(tmp_path, suffix, text, len(points)), points)
    with pytest.raises(ValueError, match="more data follows"):
        read(tmp_path, suffix, body, len(points) - 1)


@every_format
@pytest.mark.parametrize("rows", ["1 2\n3 4 5 6\n", "1 2 x\n1 2 3\n", "1 2 3 \0 4 5 6\n\0\n"])
def test_a_damaged_row_is_refused_by_its_number(tmp_path, suffix, rows):
    with pytest.raises(ValueError, match="point 20,001 is '1 2"):
        read(tmp_path, suffix, "1 2 3\n" * 20_000 + rows + "1.5 2.5 3.5\n", 20_003)


@every_format
def test_decimal_commas_and_windows_nans(tmp_path, suffix):
    points = read(tmp_path, suffix, "1,5 -2,25 3\n-1.#IND00 1.#QNAN -nan(ind)\n", 2)
    np.testing.assert_array_equal(points, [[1.5, -2.25, 3], [np.nan] * 3])


@every_format
def test_map_coordinates_declared_as_float32_keep_their_digits(tmp_path, suffix):
    points = read(tmp_path, suffix, "0 0 0\n" * 20_000 + "500000.123 4000000.456 100.5\n", 20_001)
    assert points[-1].tolist() == [500000.123, 4000000.456, 100.5] and not points[:-1].any()


@pytest.mark.parametrize("spelling", ["{!r}", "{:.1f}", "{:.2f}", "{:f}", "{:g}", "{:.9g}", "{:.15g}"])
def test_large_float32_coordinates_stay_float32(tmp_path, spelling):
    for points in (10 ** np.random.default_rng(0).uniform(4, 10, (20, 16, 3))).astype(np.float32):
        assert read(tmp_path, ".ply", printed(points, spelling), 16).dtype == np.float32
        vl.write(tmp_path / "b.ply", points, encoding="text")
        np.testing.assert_array_equal(vl.read(tmp_path / "b.ply").points, points, strict=True)


def test_integers_too_long_for_a_float_are_exact(tmp_path):
    header = "FIELDS x y z id\nSIZE 4 4 4 8\nTYPE F F F U\nCOUNT 1 1 1 2\nPOINTS 2\nDATA ascii\n"
    cloud = vl.read(saved(tmp_path, "a.pcd", header + f"1 2 3 {2**64 - 1} 7\n1 2 3 0 {2**53 + 1}\n"))
    assert lists(cloud) == {"id": [[2**64 - 1, 7], [0, 2**53 + 1]]}


def test_arrow_is_handed_none_of_pythons_memory(monkeypatch):
    """Its threads would take the GIL to free that, perhaps while the interpreter exits."""
    from pyarrow import csv

    data, read, seen = b"1 2 3\n", csv.read_csv, []

    def spy(source, *options):
        seen.append(source.read_buffer().address)
        source.seek(0)
        return read(source, *options)

    monkeypatch.setattr(csv, "read_csv", spy)
    assert [column.to_pylist() for column in numerals.parse(data, ["int64"] * 3)] == [[1], [2], [3]]
    assert seen != [np.frombuffer(data, np.uint8).ctypes.data]
