import struct

import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import lists, saved, written

ENCODINGS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
every_encoding = pytest.mark.parametrize("encoding", ENCODINGS)
VERTEX = "element vertex 2\nproperty uchar blue\nproperty double z\nproperty short Scan angle\nproperty float32 x\n"
VERTEX += "property uchar red\nproperty int y\nproperty uint8 green\n"
VERTICES = [("BdhfBiB", 255, 0.1, -3, 1.5, 0, 2, 51), ("BdhfBiB", 0, 0.2, 4, 2.5, 255, -7, 0)]
FACE = "element face 2\nproperty list uchar int vertex_indices\nproperty ushort group\n"
TRIANGLES = [("B3iH", 3, 0, 1, 0, 9), ("B3iH", 3, 1, 0, 1, 9)]
POLYGONS = [("B3iH", 3, 0, 1, 0, 9), ("B4iH", 4, 1, 0, 1, 0, 9)]


def ply(encoding, elements, rows, newline="\n"):
    header = f"ply\nformat {encoding} 1.0\ncomment end_header is below\nobj_info none\n{elements}end_header\n"
    if encoding == "ascii":
        return (header + "".join(" ".join(map(str, row[1:])) + "\n\n" for row in rows)).replace("\n", newline).encode()
    body = b"".join(struct.pack(ENCODINGS[encoding] + layout, *values) for layout, *values in rows)
    return header.replace("\n", newline).encode() + body


@every_encoding
@pytest.mark.parametrize("faces", [TRIANGLES, POLYGONS, POLYGONS[::-1]])
@pytest.mark.parametrize(("faces_first", "newline"), [(False, "\n"), (True, "\r\n")])
def test_properties_in_any_order_and_faces_anywhere(tmp_path, encoding, faces, faces_first, newline):
    parts = (FACE + VERTEX, faces + VERTICES) if faces_first else (VERTEX + FACE, VERTICES + faces)
    cloud = vl.read(saved(tmp_path, "mesh.ply", ply(encoding, *parts, newline)))
    assert cloud.points.tolist() == [[1.5, 2, 0.1], [2.5, -7, 0.2]]
    np.testing.assert_allclose(cloud.colors, [[0, 0.2, 1], [1, 0, 0]])
    assert lists(cloud) == {"Scan angle": [-3, 4]} and cloud.attributes["Scan angle"].dtype == np.int16


@every_encoding
@pytest.mark.parametrize("faces", [TRIANGLES, POLYGONS])
def test_a_file_cut_short_in_its_faces_is_refused(tmp_path, encoding, faces):
    with pytest.raises(ValueError, match="promises 2 rows of 'face'"):
        vl.read(saved(tmp_path, "mesh.ply", ply(encoding, VERTEX + FACE, VERTICES + faces[:1])))


@every_encoding
def test_lists_on_vertices_are_attributes_unless_ragged(tmp_path, encoding):
    vertex = "element vertex 2\nproperty float x\nproperty list uchar short views\nproperty float y\nproperty float z\n"
    rows = [("fB2hff", 1, 2, 7, 8, 2, 3), ("fB2hff", 4, 2, 9, 10, 5, 6)]
    assert lists(vl.read(saved(tmp_path, "a.ply", ply(encoding, vertex, rows)))) == {"views": [[7, 8], [9, 10]]}
    with pytest.warns(UserWarning, match="'views'"):
        cloud = vl.read(saved(tmp_path, "b.ply", ply(encoding, vertex, [rows[0], ("fBff", 4, 0, 5, 6)])))
    assert cloud.points.tolist() == [[1, 2, 3], [4, 5, 6]]


@every_encoding
def test_more_points_than_the_header_counts_are_refused(tmp_path, encoding):
    with pytest.raises(ValueError, match="more data follows"):
        vl.read(saved(tmp_path, "a.ply", ply(encoding, VERTEX, VERTICES * 2)))


@pytest.mark.parametrize(
    ("kind", "values", "scale"),
    [
        ("ushort", (40000, 100, 0), 65535),
        ("ushort", (255, 100, 0), 255),
        ("float", (1.02, 0.25, 0), 1),
        ("float", (200, 127.5, 0.5), 255),
    ],
)
def test_colours_of_any_depth_are_written_in_8_bits_unless_asked(tmp_path, kind, values, scale):
    vertex = "element vertex 1\n" + "".join(f"property {kind} {name}\n" for name in (*"xyz", "red", "green", "blue"))
    cloud = vl.read(saved(tmp_path, "a.ply", ply("ascii", vertex, [("", 1, 2, 3, *values)])))
    np.testing.assert_allclose(cloud.colors, np.divide([values], scale), 1e-6)
    assert ("8 bits" in written(tmp_path / "b.ply", cloud)) == (scale != 255)
    assert (tmp_path / "b.ply").read_bytes()[-3:] == bytes(min(round(value * 255 / scale), 255) for value in values)
    assert not written(tmp_path / "b.ply", cloud, exact=True)
    np.testing.assert_allclose(vl.read(tmp_path / "b.ply").colors, cloud.colors, atol=(scale == 255) / 500)


@every_encoding
@pytest.mark.parametrize("faces", [TRIANGLES, POLYGONS])
def test_faces_stay_while_their_vertices_do(tmp_path, encoding, faces):
    mesh, copy = saved(tmp_path, "a.ply", ply(encoding, FACE + VERTEX, faces + VERTICES)), tmp_path / "b.ply"
    moved = vl.read(mesh).transform(np.diag([2, 2, 2, 1]))
    for given, ours, name in ((moved, "binary", "binary_little_endian"), (vl.read_chunks(mesh, 1), "text", "ascii")):
        assert "the faces" not in written(copy, given, encoding=ours)
        body = ply(name, "", faces).split(b"\nend_header\n")[1].replace(b"\n\n", b"\n" if ours == "text" else b"\n\n")
        assert copy.read_bytes().endswith(body) and f"{FACE}end_header".encode() in copy.read_bytes()
    chunks = list(vl.read_chunks(mesh, 1))
    for given in (moved.select([1, 0]), chunks[0], chunks[::-1], [moved, moved]):
        assert "the faces" in written(copy, given) and b"element face" not in copy.read_bytes()
    assert "the faces" in written(tmp_path / "b.pcd", moved)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"ply", b"solid", "not a PLY"),
        (b"double z", b"quad z", "'property quad z'"),
        (b"double z", b"double w", "x, y and z"),
        (b"double z", b"double x", "two columns are named 'x'"),
        (b"vertex 2", b"vertex -2", "no count"),
        (b"vertex 2", b"point 2", "no 'vertex'"),
        (b"255 0.1", b"256 0.1", "point 1 has 256.0 where its header promises uint8"),
        (b"0 0.2", b"0 x", "point 2 is '0 x"),
    ],
)
def test_damage_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        vl.read(saved(tmp_path, "a.ply", ply("ascii", VERTEX, VERTICES).replace(old, new, 1)))


def test_written_bytes_follow_the_format(tmp_path):
    cloud = vl.PointCloud(np.float32([[1, 2, 3]]), colors=np.array([[1, 0, 0.2]]), attributes={"k": np.int16([-2])})
    vl.write(tmp_path / "a.ply", cloud)
    properties = ("float x", "float y", "float z", "uchar red", "uchar green", "uchar blue", "short k")
    header = "ply\nformat binary_little_endian 1.0\nelement vertex 1\n" + "".join(f"property {p}\n" for p in properties)
    assert (tmp_path / "a.ply").read_bytes() == f"{header}end_header\n".encode() + struct.pack(
        "<3f3Bh", 1, 2, 3, 255, 0, 51, -2
    )


@every_encoding
def test_header_remarks_are_kept_or_named(tmp_path, encoding):
    clouds = [
        vl.read(saved(tmp_path, "a.ply", ply(encoding, f"comment {remark}\n{VERTEX}", VERTICES)))
        for remark in ("Licence: CC BY, Zürich", "TextureFile wall.png")
    ]
    assert "comments" not in written(tmp_path / "b.ply", [clouds[0].select([1]), clouds[1]])
    assert (tmp_path / "b.ply").read_bytes().split(b"\nelement")[0].decode().splitlines()[2:] == [
        "comment end_header is below",
        "obj_info none",
        "comment Licence: CC BY, Zürich",
        "comment TextureFile wall.png",
    ]
    assert "no place for the comments" in written(tmp_path / "b.pcd", clouds[0])
