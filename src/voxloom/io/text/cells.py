"""Gives columns of cells their types: int64 while the cells allow, else float64, else text.

Numbers are text too where reading them would lose something: the last digits of a long one, or a code's spelling.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from voxloom.io.fields import COLORS, NORMALS
from voxloom.io.numerals import as_array
from voxloom.io.request import Source
from voxloom.io.text.dialect import MISSING, Dialect, restored
from voxloom.io.text.layout import CUSTOMARY, Layout
from voxloom.io.text.rows import LONG, Block
from voxloom.io.unnamed import NAME_THEM
from voxloom.runtime.buffers import TEXT


def _matches(cells: Any, pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    return as_array(pc.match_substring_regex(cells, rf"^\s*(?:{pattern})\s*$", ignore_case=True).cast("uint8")) > 0


def _numbers(cells: Any, dialect: Dialect, kind: str) -> Any:
    """Return cells as numbers of this type or a wider one, or else the first row that holds no number."""
    import pyarrow.compute as pc

    with suppress(ValueError):
        if dialect.decimal != "," or kind == "int64":
            return cells.cast(kind)
    missing = _matches(cells, MISSING)
    if (wrong := np.flatnonzero(~missing & ~_matches(cells, dialect.number.pattern))).size:
        return int(wrong[0])
    cells = pc.replace_substring_regex(pc.if_else(missing, "nan", cells), rf"[+\s{dialect.thousands}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), ",", ".")
    with suppress(ValueError):
        return cells.cast(kind)
    return cells.cast("double")


class Types:
    """The type of each column, by Arrow's name. It only ever widens as blocks are converted."""

    def __init__(self, layout: Layout, source: Source) -> None:
        self._layout, self._source = layout, source
        self._kinds = [
            "double" if at in layout.axes else "string" if at in layout.texts else "int64" for at in range(layout.width)
        ]
        # Whole numbers under any other name may be codes such as 007, so the parser leaves them as strings.
        names = layout.names or ["x"] * layout.width
        measures = [len(name) == 1 or name in (*CUSTOMARY, *COLORS, *NORMALS) for name in names]
        self.expected = [k if m or k == "double" else "string" for k, m in zip(self._kinds, measures)]
        self._long: dict[int, int] = {}  # by column, the first line with a whole number too long for a float
        self.filled = set(layout.axes)  # the columns that are not wholly empty

    def convert(self, block: Block) -> list[np.ndarray]:
        return [self._column(at, cells, block) for at, cells in enumerate(block.columns)]

    def _column(self, at: int, cells: Any, block: Block) -> np.ndarray:
        kind, values = self._kinds[at], cells
        if cells.type == "string" and kind != "string":
            values = _numbers(cells, block.dialect, kind)
            if isinstance(values, int):
                self._allow_text(at, cells[values].as_py().strip(), block.lines[values], block.dialect)
                values = cells
        if cells.type != "double" and values.type != "string" and at not in self._layout.axes:
            values = cells if self._rounds(at, cells, values, block) or self._are_codes(at, cells, values) else values
        self._kinds[at] = str(values.type)
        if self.expected[at] != "string" or values.type == "string":
            self.expected[at] = self._kinds[at]
        if at not in self.filled and not (cells.type == "string" and _matches(cells, "").all()):
            self.filled.add(at)
        if values.type != "string":
            return as_array(values)
        return np.array([restored(cell.strip()) for cell in cells.to_pylist()], TEXT)

    def _rounds(self, at: int, cells: Any, values: Any, block: Block) -> bool:
        """Whether the column needs floats, and has a whole number that they would round, here or in a block before."""
        if at not in self._long and (long := abs(as_array(values)) >= LONG).any():
            if values.type == "double":
                long &= _matches(cells, rf"[+\-−]?[\d{block.dialect.thousands}]+")
            if long.any():
                self._long[at] = block.lines[int(long.argmax())]
        if rounds := at in self._long and values.type == "double":
            self._source.note(
                f"column {at + 1} has gaps or other cells that int64 cannot hold, and float64 would round the number "
                f"in line {self._long[at]:,}, so that column is read as text."
            )
        return rounds

    def _are_codes(self, at: int, cells: Any, values: Any) -> bool:
        """Whether numbers have leading zeros, or are quoted fractions. Any other fraction shows a measure."""
        if self.expected[at] != "string":
            return False
        fractions = values.type == "double" and not _matches(cells, rf"[+-]?\d+|nan|{MISSING}").all()
        if _matches(cells, r"0\d+|0x.*").any() or (fractions and at in self._layout.quoted):
            return True
        if fractions:
            self.expected[at] = "double"
        return False

    def _allow_text(self, at: int, cell: str, line: int, dialect: Dialect) -> None:
        where = f"line {line:,} has {cell[:40]!r} in column {at + 1}"
        respelled = Dialect(dialect.delimiter, "." if dialect.decimal == "," else ",").numbers([cell])
        if at in self._layout.axes:
            cure = "Use one decimal mark throughout, or give it with `decimal` (--decimal)." if respelled else NAME_THEM
            raise ValueError(f"{where}, where a coordinate should be. Mend or remove that line, or else: {cure}")
        if respelled or at in self.filled:
            self._source.note(f"{where}, so that column is read as text.")
