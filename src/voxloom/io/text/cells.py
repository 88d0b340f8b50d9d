"""Gives columns of cells their types: int64 while the cells allow, else float64, else text."""

from typing import Any

import numpy as np

from voxloom.io.fields import COLORS
from voxloom.io.request import Source
from voxloom.io.text.dialect import MISSING, Dialect, restored
from voxloom.io.text.layout import CUSTOMARY, Layout
from voxloom.io.text.rows import Block
from voxloom.io.unnamed import NAME_THEM

_INTEGER, _FLOAT, _TEXT = np.dtype(np.int64), np.dtype(np.float64), np.dtypes.StringDType()


def _matches(cells: Any, pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    return pc.match_substring_regex(cells, rf"^(?:{pattern})$", ignore_case=True).to_numpy()


def _numbers(cells: Any, dialect: Dialect, dtype: np.dtype) -> np.ndarray | int:
    """Return cells as numbers of this type or a wider one, or else the first row that holds no number."""
    import pyarrow.compute as pc

    try:
        plain = (
            pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".") if dialect.decimal == "," else cells
        )
        return plain.cast(dtype.name).to_numpy()
    except ValueError:
        cells = pc.utf8_trim_whitespace(cells)
    missing = _matches(cells, MISSING)
    if (wrong := np.flatnonzero(~missing & ~_matches(cells, dialect.number.pattern))).size:
        return int(wrong[0])
    cells = pc.replace_substring_regex(pc.if_else(missing, "nan", cells), rf"^\+|[{dialect.thousands}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, "−", "-"), ",", ".")
    whole = dtype == _INTEGER and _matches(cells, r"-?\d+").all()
    return cells.cast("int64" if whole and _fit_int64(cells) else "double").to_numpy()


def _fit_int64(cells: Any) -> bool:
    try:
        cells.cast("int64")
    except ValueError:
        return False
    return True


class Types:
    """The type of each column, which only ever widens as blocks are converted."""

    def __init__(self, layout: Layout, source: Source) -> None:
        self._layout, self._source = layout, source
        self.types: list[Any] = [_FLOAT if at in layout.axes else _INTEGER for at in range(layout.width)]
        self.filled = set(layout.axes)  # the columns that are not wholly empty

    def convert(self, block: Block) -> list[np.ndarray]:
        return [self._column(at, cells, block) for at, cells in enumerate(block.columns)]

    def _column(self, at: int, cells: Any, block: Block) -> np.ndarray:
        if cells.type == "double":
            return cells.to_numpy()
        if self.types[at] != _TEXT:
            values = _numbers(cells, block.dialect, self.types[at])
            if isinstance(values, int):
                self._allow_text(at, cells[values].as_py().strip(), block.lines[values], block.dialect, values > 0)
            elif not self._are_codes(at, cells, values):
                self.types[at] = values.dtype
                if at not in self.filled and not (np.isnan(values).all() and _matches(cells, r"\s*").all()):
                    self.filled.add(at)
                return values
        self.types[at] = _TEXT
        self.filled.add(at)
        return np.array([restored(cell.strip()) for cell in cells.to_pylist()], _TEXT)

    def _are_codes(self, at: int, cells: Any, values: np.ndarray) -> bool:
        """Whether whole numbers are text, as codes such as 007 are, and serial numbers too long for an integer."""
        if self.types[at] != _INTEGER or values.dtype != _INTEGER:
            return self.types[at] == _INTEGER and abs(values).max() >= 2**63 and _matches(cells, r"\s*-?\d+\s*").all()
        names = self._layout.names
        measure = not names or len(names[at]) == 1 or names[at] in (*CUSTOMARY, *COLORS)
        return not measure and bool(_matches(cells, r"\s*0[\dx].*").any())

    def _allow_text(self, at: int, cell: str, line: int, dialect: Dialect, below_numbers: bool) -> None:
        where = f"line {line:,} has {cell[:40]!r} in column {at + 1}"
        respelled = Dialect(dialect.delimiter, "." if dialect.decimal == "," else ",").numbers([cell])
        if at in self._layout.axes:
            if respelled:
                raise ValueError(
                    f"{where}, but the decimal mark is taken to be {dialect.decimal or '.'!r}. "
                    "Use one mark throughout, or give it with `decimal` (--decimal)."
                )
            cure = "Mend or remove that line." + ("" if self._layout.names or below_numbers else f" Or: {NAME_THEM}")
            raise ValueError(f"{where}, where a coordinate should be. {cure}")
        if respelled or at in self.filled:
            self._source.note(f"{where}, so that column is read as text.")
