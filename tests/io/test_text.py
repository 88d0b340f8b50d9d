import csv
import re

import numpy as np
import pytest

import voxloom as vl
from tests.io.helpers import assert_reads_alike_in_chunks, lists, saved, written
from voxloom.cloud import units

pytestmark = pytest.mark.filterwarnings("error")
POINTS = [[289814.15, 4320978.61, -0.5], [289814.64, 4320978.8, 1170.25]]
ROWS = "289814.15,4320978.61,-0.5,7\n289814.64,4320978.8,1170.25,1200\n"
HEADER = "x,y,z,intensity\n"


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("voxloom.io.text.rows._BLOCK", 2**15)


def respelled(text, delimiter, decimal="."):
    return text.translate({ord(","): delimiter, ord("."): decimal})


def quoted(text):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines())


# Each takes a header and rows, and gives them as some program or person saves them.
HABITS = {
    "clean": lambda header, rows: header + rows,
    "no header": lambda header, rows: rows,
    "byte order mark": lambda header, rows: "\ufeff" + header + rows,
    "CRLF": lambda header, rows: (header + rows).replace("\n", "\r\n"),
    "CR": lambda header, rows: (header + rows).replace("\n", "\r"),
    "no last line end": lambda header, rows: header + rows.rstrip(),
    "blank lines": lambda header, rows: ("\n" + header + rows).replace("\n", "\n \n\n"),
    "empty rows": lambda header, rows: ",,,\n" + header + ",,,\n" + rows + ",,,\n",
    "padded": lambda header, rows: (header + rows).replace(",", " , "),
    "trailing delimiter": lambda header, rows: (header + rows).replace("\n", ",\n"),
    "upper case": lambda header, rows: header.upper() + rows,
    "quoted header": lambda header, rows: quoted(header) + rows,
    "all quoted": lambda header, rows: quoted(header + rows),
    "CloudCompare": lambda header, rows: "//X,Y,Z,Intensity\n" + f"{rows.count(chr(10))}\n" + rows,
    "commented header": lambda header, rows: "# x y z intensity\n" + rows,
    "title": lambda header, rows: "Bridge survey 12 03 2024\n\n" + header + rows,
    "title and no header": lambda header, rows: "Bridge survey of 2024 by crew 4\n" + rows,
    "date as a title": lambda header, rows: "2024,03,12\n" + header + rows,
    "long title": lambda header, rows: "Remark on the survey\n" * 250 + header + rows,
    "many empty rows": lambda header, rows: header + ",,,\n" * 250 + rows,
    "ParaView": lambda header, rows: '"Points:0","Points:1","Points:2","intensity"\n' + rows,
    "ArcGIS": lambda header, rows: "POINT_X,POINT_Y,POINT_Z,intensity\n" + rows,
    "title with axes": lambda header, rows: "All of x y z in metres\n" + header + rows,
    "block of facts": lambda header, rows: "Offset,1000,2000,0\n" + header + rows,
    "units": lambda header, rows: "Easting (m),Northing (m),Elevation [m],intensity\n" + rows,
    "row of units": lambda header, rows: header + "m,m,m,dB\n" + rows,
    "dashes for units": lambda header, rows: header + "-,-,-,-\n" + rows,
    "comments": lambda header, rows: "# made 1 2 3\n" + header + rows + "# 1,2,3,4\n// end\n",
}
DIALECTS = [(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", "."), ("  \t", ","), ("|", ".")]


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("copies", [1, 150], ids=["short", "past the sample"])
def test_files_as_people_save_them_read_like_a_clean_one(tmp_path, habit, copies):
    for dialect in DIALECTS:
        cloud = vl.read(saved(tmp_path, "a.CSV", respelled(HABITS[habit](HEADER, ROWS * copies), *dialect)))
        assert cloud.points.tolist() == POINTS * copies, dialect
        assert lists(cloud) == {"intensity": [7, 1200] * copies} and cloud.attributes["intensity"].dtype == np.int64


@pytest.mark.parametrize(
    "row",
    [
        '"1234,5","-2,5","3,0"',
        '"1,234.5",-2.5,3',
        "1.234,5;-2,5;3",
        "1 234,5\t−2,5\t3",
        "1\u00a0234,5 -2,5 3",
        "1 234.5,-2.5,3",
        "1'234.5;-2.5;+3.",
        "1.2345E+03 -.25e1 3",
    ],
)
def test_numbers_in_other_spellings(tmp_path, row):
    assert vl.read(saved(tmp_path, "a.txt", f"{row}\n" * 300)).points.tolist() == [[1234.5, -2.5, 3]] * 300


@pytest.mark.parametrize(
    ("text", "option", "value", "first"),
    [
        ("1,234\t2,345\t3,456\n", "decimal", ",", [1.234, 2.345, 3.456]),
        ("1,234\t2,345\t3,456\n", "decimal", ".", [1234, 2345, 3456]),
        ("1,5,2,5,3,5\n", "decimal", ".", [1, 5, 2]),
        ("1,20.5,10.5,3.5\n2,21.5,11.5,3.5\n", "columns", "id,y,x,z", [10.5, 20.5, 3.5]),
        ("9,20.5,10.5,3.5\n2,21.5,11.5,3.5\n", "columns", "id,y,x,z", [10.5, 20.5, 3.5]),
        (",0,1,2\n0,1.5,2.5,3.5\n1,4.5,5.5,6.5\n", "columns", "_,x,y,z", [1.5, 2.5, 3.5]),
        ("P1,20.5,10.5,3.5\n", "columns", "id,y,x,z", [10.5, 20.5, 3.5]),
        ("Nr;Hoch;Rechts;Höhe\n1;20,5;10,5;3,5\n", "columns", "_,y,x,z", [10.5, 20.5, 3.5]),
        ("x,y,intensity\n1,2,3\n", "columns", "x,y,z", [1, 2, 3]),
        ("Y X Z Scalar field Other field\n1 2 3 4 5\n", "columns", "y,x,z,a,b", [2, 1, 3]),
        ("Northing,Easting,Ground\n1,2,3\n", "columns", "y,x,z", [2, 1, 3]),
        ("1.234;2,345;3,456\n", "decimal", ",", [1234, 2.345, 3.456]),
        ("1:2:3\n", "delimiter", ":", [1, 2, 3]),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, text, option, value, first):
    path = saved(tmp_path, "a.txt", text)
    with pytest.raises(ValueError, match=f"a.txt: .*--{option}"):
        vl.read(path)
    assert vl.read(path, **{option: value}).points[0].tolist() == first


@pytest.mark.parametrize("before", [0, 1, 300])
@pytest.mark.parametrize("header", ["", HEADER])
@pytest.mark.parametrize("row", ["1.5,2.5", "1.5,2.5,3.5", "1.5,2.5,3.5,4,5", "1.5,oops,3.5,4", "#REF!,2.5,3.5,4"])
def test_a_damaged_row_is_refused_by_its_line(tmp_path, before, header, row):
    path = saved(tmp_path, "a.csv", header + ROWS * before + row + "\n" + ROWS * 2)
    with pytest.raises(ValueError, match=f"line {bool(header) + 2 * before + 1} has"):
        vl.read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(range(256)), "binary"),
        ("ncols 3\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 2\n1 2 3\n", "raster"),
        ("3\n1 2 3\n4 5 6\n", "promises 3 points"),
        ("x;y;z\n1.5;2.5;3.5\n1,5;2.5;3.5\n", "--decimal"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2 has 6 value"),
        ("id,x,y,z\n1,1,1,1\n2,1,1,1\nTotal,2,2,2\n", "'Total'"),
        ("x,y,z,a,a\n1,2,3,4,5\n", "two columns"),
        ('x,y,z,note\n1,2,3,"open\n4,5,6,next\n', "line 2 opens a quotation"),
        ("1 2\n3 4\n", "three numbers"),
        ("Dear reader,\nhello.\n", "three numbers"),
    ],
)
def test_what_is_no_table_of_points_is_explained(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        vl.read(saved(tmp_path, "a.csv", content))


def test_columns_are_found_by_name_and_keep_their_kind(tmp_path):
    text = 'Point,Northing,Easting,Z,Code,Time,Depth\n007,2,1,3,"Kerb, top",1700000000123456789,\n#8,5,4,n/a,,2,0.5\n'
    cloud = vl.read(saved(tmp_path, "a.csv", text))
    np.testing.assert_array_equal(cloud.points, [[1, 2, 3], [4, 5, np.nan]])
    np.testing.assert_array_equal(cloud.attributes.pop("Depth"), [np.nan, 0.5])
    assert lists(cloud) == {"Point": ["007", "#8"], "Code": ["Kerb, top", ""], "Time": [1700000000123456789, 2]}


def test_gaps_between_tabs_shift_no_value_into_another_column(tmp_path):
    text = "x\ty\tz\ta\tb\n1\t2\t3\t\t7\n4\t5\t6\t8\t\n"
    np.testing.assert_equal(lists(vl.read(saved(tmp_path, "a.txt", text))), {"a": [np.nan, 8], "b": [7, np.nan]})
    with pytest.raises(ValueError, match="--delimiter"):
        vl.read(saved(tmp_path, "a.txt", text.rstrip()))


def test_words_above_points_separated_by_spaces(tmp_path):
    cloud = vl.read(saved(tmp_path, "a.asc", "//Y X Z Point Source ID\n1 2 3 4\n"))
    assert cloud.points.tolist() == [[2, 1, 3]] and lists(cloud) == {"Point Source ID": [4]}
    assert vl.read(saved(tmp_path, "a.xyz", "# x y z in metres\n1 2 3\n")).points.tolist() == [[1, 2, 3]]
    with pytest.warns(UserWarning, match="taken as a title"):
        assert vl.read(saved(tmp_path, "a.xyz", "Tile 12 7\n1 2 3\n")).points.tolist() == [[1, 2, 3]]


def test_a_column_may_change_its_kind_far_into_the_file(tmp_path):
    path = saved(tmp_path, "a.csv", "x,y,z,a,b,c\n" + "1,2,3,4,5,6\n" * 400 + "1,2,3,4.5,TREE,9007199254740993\n")
    with pytest.warns(UserWarning, match="line 402 has 'TREE' in column 5"):
        found = lists(vl.read(path))
    assert found == {"a": [4] * 400 + [4.5], "b": ["5"] * 400 + ["TREE"], "c": [6] * 400 + [2**53 + 1]}
    path = saved(tmp_path, "a.csv", "x,y,z,code\n" + "1,2,3,120\n" * 400 + "1,2,3,007\n")
    assert lists(vl.read(path)) == {"code": ["120"] * 400 + ["007"]}


@pytest.mark.parametrize(
    ("name", "extra", "meaning"),
    [
        ("a.xyz", "255 51 0", "colors"),
        ("a.xyz", "0.6 -0.8 0", "normals"),
        ("a.xyz", "-900 255 51 0", "intensity colors"),
        ("a.xyz", "255 51 0 0.5", "intensity colors"),
        ("a.xyz", "255 51 0 0.6 -0.8 0", "colors normals"),
        ("a.pts", "9 255 51 0", "intensity colors"),
        ("a.xyzrgb", "1 0.2 0", "colors"),
    ],
)
def test_columns_without_names_get_their_customary_meaning(tmp_path, name, extra, meaning):
    cloud = vl.read(saved(tmp_path, name, f"1.5 2.5 3.5 {extra}\n"))
    assert list(cloud.attributes) == ["intensity"] * ("intensity" in meaning)
    for part, wanted in (("colors", [[1, 0.2, 0]]), ("normals", [[0.6, -0.8, 0]])):
        assert np.allclose(getattr(cloud, part), wanted) if part in meaning else getattr(cloud, part) is None


def test_columns_of_open_meaning_are_kept_and_reported(tmp_path):
    with pytest.warns(UserWarning, match="--columns"):
        cloud = vl.read(saved(tmp_path, "a.xyz", "1.5 2.5 3.5 9 255 51 0\n"))
    assert lists(cloud) == {"column_4": [9], "column_5": [255], "column_6": [51], "column_7": [0]}


def test_zeros_and_ones_are_not_taken_for_colours_out_of_255(tmp_path):
    assert vl.read(saved(tmp_path, "a.xyzrgb", "1.5 2.5 3.5 0 0 1\n")).colors.tolist() == [[0, 0, 1]]
    with pytest.warns(UserWarning, match="--columns"):
        assert vl.read(saved(tmp_path, "a.xyz", "1.5 2.5 3.5 0 0 1\n")).colors is None


def test_the_column_numbers_that_pandas_writes_are_no_point(tmp_path):
    assert vl.read(saved(tmp_path, "a.csv", "0,1,2\n1.5,2.5,3.5\n")).points.tolist() == [[1.5, 2.5, 3.5]]
    assert len(vl.read(saved(tmp_path, "a.csv", "0,1,2\n3,4,5\n"))) == 2


@pytest.mark.parametrize("start", ["0;0;0\n", "nan;nan;nan\n"])
def test_a_decimal_comma_may_first_appear_far_into_the_file(tmp_path, start):
    cloud = vl.read(saved(tmp_path, "a.csv", start * 30_000 + "1,500;2,500;3,500\n"))
    assert cloud.points[-1].tolist() == [1.5, 2.5, 3.5]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("word", ["kerb", '"kerb top"'])
def test_text_and_gaps_read_alike_in_every_block(tmp_path, dialect, word):
    rows = f"1.5,2,3,{word},n/a,{2**53 + 1}\n4,5.5,-1.#IND,'=A1,0.5,7\n" * 4000
    cloud = vl.read(saved(tmp_path, "a.csv", respelled("x,y,z,code,depth,id\n" + rows, *dialect)))
    np.testing.assert_array_equal(cloud.points, [[1.5, 2, 3], [4, 5.5, np.nan]] * 4000)
    np.testing.assert_array_equal(cloud.attributes.pop("depth"), [np.nan, 0.5] * 4000)
    assert lists(cloud) == {"code": [word.strip('"'), "=A1"] * 4000, "id": [2**53 + 1, 7] * 4000}


def test_options_are_checked_and_names_may_have_spaces(tmp_path):
    path = saved(tmp_path, "a.csv", ROWS)
    assert lists(vl.read(path, columns="x, y, z, Scan angle")) == {"Scan angle": [7, 1200]}
    for delimiter in (".", "5", "", ";;", 9):
        with pytest.raises(ValueError, match="delimiter is"):
            vl.read(path, delimiter=delimiter)


def test_joined_files_are_read_whole(tmp_path):
    assert len(vl.read(saved(tmp_path, "a.pts", "2\n1 2 3\n4 5 6\n1\n7 8 9\n"))) == 3
    assert vl.read(saved(tmp_path, "a.csv", ("\ufeff" + HEADER + ROWS) * 2)).points.tolist() == POINTS * 2


def test_names_and_text_never_become_formulas_and_come_back(tmp_path):
    words = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "'=quoted", 'say "so", twice', "two\nlines", "a;=b\n@c"]
    attributes = {"=HYPERLINK(A1)": np.arange(8), "@note": np.array(words), "a;=b": np.arange(8)}
    path = tmp_path / "a.csv"
    assert "'a;=b'" in written(path, vl.PointCloud(np.ones((8, 3)), attributes=attributes))
    with path.open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert len(cells) == 9 * 6 and not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
    assert not re.search("[;\n][=@]", path.read_text())  # nor for a spreadsheet that splits at semicolons
    assert lists(vl.read(path)) == {"=HYPERLINK(A1)": list(range(8)), "@note": words, "a_=b": list(range(8))}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("before", [0, 9000])
def test_text_in_the_encodings_of_windows(tmp_path, encoding, before):
    text = "\r\nx;y;z;code\r\n" + "1;2;3;kerb\r\n" * before + "512\u00a0300,125;2;3;Café 5€\r\n"
    cloud = vl.read(saved(tmp_path, "a.csv", text.encode(encoding)))
    assert (cloud.points[-1].tolist(), cloud.attributes["code"][-1]) == ([512300.125, 2, 3], "Café 5€")


def test_the_numbers_in_another_code_page_are_read(tmp_path):
    path = saved(tmp_path, "a.csv", "x,y,z,code\n1,2,3,дерево\n".encode("cp1251"))
    assert vl.read(path).points.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("mark", "delimiter", "decimal"), [(" ", ";", ","), (".", "\t", ","), (" ", ",", "."), ("’", " ", ".")]
)
def test_thousands_marks_before_three_decimals(tmp_path, mark, delimiter, decimal):
    row = "512_300.125|4_123_400.500|100.250\n".translate(str.maketrans("_|.", mark + delimiter + decimal))
    assert vl.read(saved(tmp_path, "a.csv", row * 3)).points.tolist() == [[512300.125, 4123400.5, 100.25]] * 3


ROW, SPOTS = np.arange(24), np.random.default_rng(0).uniform(1, 50, (24, 3))


@pytest.mark.parametrize(
    "columns",
    [
        (ROW // 2, SPOTS),
        (ROW, SPOTS.round()),
        (ROW * 0, SPOTS, ROW),
        (1 + ROW / 1000, SPOTS),
        (1 + ROW[::-1] / 1000, SPOTS + np.array([5e5, 4e6, 0])),
        (1.7e9 + ROW // 2 / 10, SPOTS[:, :2], ROW),
        (ROW // 4, ROW % 4, SPOTS, ROW, ROW, ROW),
    ],
)
def test_a_first_column_that_may_be_no_coordinate_is_not_taken_for_x(tmp_path, columns):
    np.savetxt(tmp_path / "a.txt", np.column_stack(columns), "%.3f")
    with pytest.raises(ValueError, match=r"not x.*--columns"):
        vl.read(tmp_path / "a.txt")


@pytest.mark.parametrize("columns", [(ROW // 4, ROW % 4, SPOTS[:, :2]), (np.sort(SPOTS[:, 0]), SPOTS[:, 1:], ROW * 9)])
def test_gridded_and_sorted_points_are_no_such_case(tmp_path, columns):
    np.savetxt(tmp_path / "a.txt", table := np.column_stack(columns))
    assert vl.read(tmp_path / "a.txt").points.tolist() == table[:, :3].tolist()


def test_class_codes_without_a_name_are_not_called_intensity(tmp_path):
    np.savetxt(tmp_path / "a.txt", np.c_[SPOTS, ROW % 3 * 2])
    with pytest.warns(UserWarning, match="--columns"):
        assert list(vl.read(tmp_path / "a.txt").attributes) == ["column_4"]


def test_longitude_and_latitude_stay_known_as_such(tmp_path):
    vl.write(tmp_path / "b.xyz", vl.read(saved(tmp_path, "a.csv", "Lat,Lon,Alt\n47.3,8.5,400\n")))
    cloud = vl.read(tmp_path / "b.xyz")
    assert cloud.points.tolist() == [[8.5, 47.3, 400]] and units.in_degrees(cloud)
    assert "longitude" in written(tmp_path / "c.ply", cloud)


@pytest.mark.parametrize(
    ("text", "ratio"),
    [
        ("Northing (m),Easting (m),Elevation (ft)\n1.5,2.5,3.5\n", 0.3048),
        ("X [ft] Y [ft] Z [m]\n1.5 2.5 3.5\n", 1 / 0.3048),
        ("id;x;y;z\n;m;m;US ft\n1;1,5;2,5;3,5\n", 1200 / 3937),
        ("x (ft),y (ft),z (ft),depth (m)\n1.5,2.5,3.5,1\n", 1),
    ],
)
def test_the_units_in_a_header_are_followed(tmp_path, text, ratio):
    cloud = vl.read(saved(tmp_path, "a.csv", text))
    written(tmp_path / "a.las", cloud)
    for found in (cloud, vl.read(tmp_path / "a.las")):
        assert found.points[0, 2] == pytest.approx(3.5) and (found.crs is None) == (ratio == 1)
        np.testing.assert_allclose(units.axis_scale(found), [1, 1, ratio])


@pytest.mark.parametrize("header", ["x (deg),y (deg),z (m)", "x,y,z\n°,°,m"])
def test_a_header_may_say_that_x_and_y_are_degrees(tmp_path, header):
    assert units.in_degrees(vl.read(saved(tmp_path, "a.csv", f"{header}\n8.5,47.5,400\n")))


def test_unnamed_tables_that_are_no_rows_of_x_y_z_are_refused(tmp_path):
    points, counter = np.random.default_rng(0).random((40, 3)) * (50, 50, 1), np.arange(40)
    tables = {
        "looks like times": np.c_[345_600 + counter / 1000, points],
        "looks like point numbers": np.c_[counter + 1, points[:, :2] + (500_000, 4_000_000)],
        "each point seems to be a column": points.T,
    }
    for message, table in tables.items():
        for save, name in ((np.savetxt, "a.txt"), (np.save, "a.npy")):
            save(tmp_path / name, table)
            with pytest.raises(ValueError, match=message):
                vl.read(tmp_path / name)


@pytest.mark.parametrize("name", ["serial", "gps_time"])
@pytest.mark.parametrize("other", ["", "n/a", "0.5", str(2**63)])
@pytest.mark.parametrize("between", [0, 9000])
@pytest.mark.parametrize("order", [1, -1], ids=["long first", "long last"])
def test_long_integers_are_never_rounded(tmp_path, name, other, between, order):
    cells = ["3", *["-1700000000123456789", *["7"] * between, other][::order], "4"]
    path = saved(tmp_path, "a.csv", f"x,y,z,{name}\n" + "".join(f"1,2,3,{cell}\n" for cell in cells))
    with pytest.warns(UserWarning, match="would round.*read as text"):
        assert lists(assert_reads_alike_in_chunks(path, [5000])) == {name: cells}


def test_gaps_leave_codes_as_text_and_large_floats_as_numbers(tmp_path):
    rows = ["1,2,3,,\n", *[f"1,2,3,12,{2**53 - 1}\n"] * 9000, "1,2,3,007,-3.4e38\n"]
    cloud = vl.read(saved(tmp_path, "a.csv", "x,y,z,code,depth\n" + "".join(rows)))
    assert cloud.attributes["code"].tolist() == ["", *["12"] * 9000, "007"]
    np.testing.assert_array_equal(cloud.attributes["depth"], [np.nan, *[2**53 - 1] * 9000, -3.4e38])


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xyz"])
def test_text_that_looks_like_numbers_comes_back_as_text(tmp_path, suffix):
    texts = {"note": ["a, b", "c"], "code": ["1.50", "007"], "label": ["12", "7"], "c": ["1,234", "1e3"]}
    texts |= {"gaps": ["", "n/a"], "blank": ["", ""], "signs": ["-1", "+2"]}
    attributes = {name: np.array(values) for name, values in texts.items()} | {"depth": np.array([1.5, 2])}
    vl.write(tmp_path / f"a{suffix}", vl.PointCloud(np.eye(3)[:2], attributes=attributes))
    assert lists(vl.read(tmp_path / f"a{suffix}")) == {**texts, "depth": [1.5, 2]}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('x,y,z,code\n1.5,2,3,"1"\n1.5,2,3,"1.50"\n', ["1", "1.50"]),
        ('x,y,z,code\n1.5,2,3,"1"\n1.5,2,3,"2"\n', [1, 2]),  # as GDAL before 3.8 writes integers
        ('"x","y","z","code"\n1.5,2,3,"1"\n', ["1"]),
        ('"x","y","z","code"\n1.5,2,3,1.50\n', [1.5]),
        ('"x","y","z","code"\n"1.5","2","3","1.50"\n', [1.5]),
        ('x,y,z,code\n1.5,2,3,"1,234.5"\n', [1234.5]),
        ('x,y,z,"code"\n1.5,2,3,1.50\n', [1.5]),
    ],
)
def test_quotation_marks_mean_text_only_beside_bare_numbers(tmp_path, text, values):
    assert lists(vl.read(saved(tmp_path, "a.csv", text))) == {"code": values}


@pytest.mark.parametrize("shape", [(6, 5), (12, 12), (400, 9), (30, 200)])
@pytest.mark.parametrize("level", [0, 250])
def test_a_matrix_of_heights_is_no_table_of_points(tmp_path, shape, level):
    rows, columns = np.indices(shape)
    heights = level + 5 * np.sin(rows / 7 + columns / 5)
    if shape[1] > 100:  # rough, and without data along one edge
        heights = np.where(columns < 2, -9999, heights + np.random.default_rng(0).normal(0, 9, shape))
    for save, name in ((np.savetxt, "a.txt"), (np.save, "a.npy")):
        save(tmp_path / name, heights)
        with pytest.raises(ValueError, match=r"grid of heights.*--columns"):
            vl.read(tmp_path / name)
        names = [*"xyz", *"_" * (shape[1] - 3)]
        assert vl.read(tmp_path / name, columns=names).points.tolist() == heights[:, :3].tolist()


@pytest.mark.parametrize(("site", "level"), [(0, 0), (0, 6e4), ((5e5, 4e6, 90), 0), ((1e3, 1e3, 100), 100)])
@pytest.mark.parametrize("extra", [2, 40])
def test_points_with_many_features_are_no_such_matrix(tmp_path, site, level, extra):
    table = np.random.default_rng(0).random((500, 3 + extra)) + np.r_[np.zeros(3) + site, [level] * extra]
    table[:300] = 0  # no returns
    np.save(tmp_path / "a.npy", table)
    with pytest.warns(UserWarning, match="column_4"):
        assert vl.read(tmp_path / "a.npy").points.tolist() == table[:, :3].tolist()
