"""Files read and written piece by piece."""

import dataclasses
import tracemalloc

import laspy
import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import KINDS, assert_reads_alike_in_chunks, assert_same, saved, survey, written

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_kind = pytest.mark.parametrize(("suffix", "encoding"), KINDS)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for name, size in {"scans._LEAST_ROWS": 5, "lines.BLOCK": 300, "text.rows._BLOCK": 300}.items():
        monkeypatch.setattr(f"voxloom.io.{name}", size)


def growing(count=30):
    """A cloud whose first rows would suggest narrower types, darker colours and another scale than its last."""
    rows = np.arange(count)
    late = rows >= count - 3
    attributes = {"intensity": np.where(late, 70000, rows), "id": rows << 40 * late, "code": np.where(late, "a", "1")}
    points = np.random.default_rng(0).random((count, 3)) * np.where(late, 900, 1)[:, None]
    return vl.PointCloud(points, colors=np.where(late[:, None], [0.9, 0.5, 0.1], 0.002), attributes=attributes)


@every_kind
@pytest.mark.parametrize("count", [0, 30])
def test_chunks_are_the_rows_of_a_whole_read(tmp_path, suffix, encoding, count):
    vl.write(path := tmp_path / f"a{suffix}", growing(count), encoding=encoding)
    assert len(assert_reads_alike_in_chunks(path)) == count


@every_kind
def test_a_file_does_not_depend_on_how_its_cloud_was_cut(tmp_path, suffix, encoding):
    cloud, path, done = growing(), tmp_path / f"a{suffix}", []
    said, whole, data = written(path, cloud, encoding=encoding), vl.read(path), path.read_bytes()
    for rows in (1, 7):
        chunks = (cloud.select(slice(start, start + rows)) for start in range(0, 40, rows))
        assert written(path, chunks, encoding=encoding, progress=done.append) == said
        assert_same(vl.read(path), whole)
        assert suffix == ".e57" or path.read_bytes() == data  # each E57 has identifiers of its own
    assert sum(done) == 60 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "x,y,z,a,b,c,,\n" + "1,2,3,4,05,,,\n" * 90 + "1,2,3,4.5,TREE,7,,\n"),
        ("a.txt", "x y z r g b\n" + "1 2 3 1 0 1\n" * 90 + "1,5 2 3 60000 0 0\n"),
        ("a.xyz", "1.5 2 3 200 0 10 4\n" * 90 + "1 2 3 0 0 0 0.5\n"),
        ("b.xyz", "1.5 2 3 0 0 1\n" * 90 + "1 2 3 0.6 0.8 0\n"),
        ("a.pcd", "FIELDS x y z\nPOINTS 91\nDATA ascii\n" + "0.1 2 3\n" * 90 + "4000000.456 2 3\n"),
    ],
    ids=lambda value: value[:5],
)
def test_what_only_the_last_row_shows_holds_for_the_first_chunk(tmp_path, name, text):
    assert len(assert_reads_alike_in_chunks(saved(tmp_path, name, text), [7])) == 91


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_survey_streams_through_unchanged(tmp_path, suffix):
    source = survey(tmp_path / f"a{suffix}", point_format=7, version="1.4", count=40)
    vl.write(tmp_path / "whole.laz", assert_reads_alike_in_chunks(source, [7]))
    assert not written(tmp_path / "b.laz", vl.read_chunks(source, 7))
    assert (tmp_path / "b.laz").read_bytes() == (tmp_path / "whole.laz").read_bytes()
    assert laspy.read(tmp_path / "b.laz").points.array.tobytes() == laspy.read(source).points.array.tobytes()


def test_clouds_with_other_fields_are_written_as_their_concatenation(tmp_path):
    clouds = [vl.PointCloud(np.float32([[1, 2, 3]]), attributes={"a": np.uint8([5])}), growing(4)]
    assert "only some of the clouds" in written(tmp_path / "a.npy", iter(clouds))
    vl.write(tmp_path / "b.npy", vl.PointCloud.concatenate(clouds))
    assert (tmp_path / "a.npy").read_bytes() == (tmp_path / "b.npy").read_bytes()
    with pytest.raises(ValueError, match="zone 11N"):
        vl.write(tmp_path / "a.las", (dataclasses.replace(growing(), crs=f"EPSG:{code}") for code in (26910, 26911)))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError("mine")])
def test_an_iterable_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, error):
    def chunks():
        yield growing()
        raise error

    path = saved(tmp_path, "a.laz", "old")
    with pytest.raises(type(error)) as caught:
        vl.write(path, chunks())
    assert caught.value is error and list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".laz", ".npy", ".bin"])
def test_memory_follows_the_chunk(tmp_path, suffix):
    points = np.random.default_rng(0).random((2000, 3), np.float32)
    vl.write(path := tmp_path / f"a{suffix}", [points] * 60)
    tracemalloc.start()
    vl.write(tmp_path / f"b{suffix}", vl.read_chunks(path, len(points)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 45 * points.nbytes and len(vl.read(tmp_path / f"b{suffix}")) == 120_000


def test_mistakes_show_at_the_call(tmp_path):
    with pytest.raises(FileNotFoundError):
        vl.read_chunks(tmp_path / "absent.ply")
    vl.write(path := tmp_path / "a.ply", iter([]))
    assert len(vl.read(path)) == 0
    for rows in (0, 1.5, None):
        with pytest.raises((TypeError, ValueError), match="rows is"):
            vl.read_chunks(path, rows)
    with pytest.raises(TypeError, match="not an array"):
        vl.write(path, [[1.0, 2, 3]])
