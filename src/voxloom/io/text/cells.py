"""Gives columns of cells their types: int64 while the cells allow, else float64, else text."""

from contextlib import suppress
from typing import Any

import numpy as np

from voxloom.io.fields import COLORS
from voxloom.io.numerals import as_array
from voxloom.io.request import Source
from voxloom.io.text.dialect import MISSING, Dialect, restored
from voxloom.io.text.layout import CUSTOMARY, Layout
from voxloom.io.text.rows import Block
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
        self._kinds = ["double" if at in layout.axes else "int64" for at in range(layout.width)]
        # Whole numbers under any other name may be codes such as 007, so the parser leaves them as strings.
        names = layout.names or ["x"] * layout.width
        self._measures = [len(name) == 1 or name in (*CUSTOMARY, *COLORS) for name in names]
        self.expected = [k if m or k == "double" else "string" for k, m in zip(self._kinds, self._measures)]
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
            elif kind == "int64":  # it takes an integer too long for int64 to make floats of whole numbers
                padded = values.type == kind and not self._measures[at] and _matches(cells, r"0[\dx].*").any()
                values = cells if padded or (values.type != kind and _matches(cells, r"-?\d+").all()) else values
        self._kinds[at] = str(values.type)
        if values.type != "int64":
            self.expected[at] = self._kinds[at]
        if at not in self.filled and not (cells.type == "string" and _matches(cells, "").all()):
            self.filled.add(at)
        if values.type != "string":
            return as_array(values)
        return np.array([restored(cell.strip()) for cell in cells.to_pylist()], TEXT)

    def _allow_text(self, at: int, cell: str, line: int, dialect: Dialect) -> None:
        where = f"line {line:,} has {cell[:40]!r} in column {at + 1}"
        respelled = Dialect(dialect.delimiter, "." if dialect.decimal == "," else ",").numbers([cell])
        if at in self._layout.axes:
            cure = "Use one decimal mark throughout, or give it with `decimal` (--decimal)." if respelled else NAME_THEM
            raise ValueError(f"{where}, where a coordinate should be. Mend or remove that line, or else: {cure}")
        if respelled or at in self.filled:
            self._source.note(f"{where}, so that column is read as text.")
