"""Names the columns of a table or an array that names none, where only one reading fits."""

from collections.abc import Sequence

import numpy as np

from voxloom.io.fields import AXES, COLORS, NORMALS
from voxloom.io.request import Source

NAME_THEM = "Name the columns with `columns` (--columns), such as id,y,x,z."


def _whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _rises(values: np.ndarray) -> bool:
    return bool(len(values) >= 8 and (values[1:] >= values[:-1]).all() and values[-1] > values[0])


def _doubt(columns: np.ndarray) -> str | None:
    """Return what the first column looks like, if the coordinates may as well come after it."""
    if len(columns) == 3:  # as in a list of numbered points in plan
        numbered = _rises(columns[0]) and (np.diff(columns[0]) == 1).all()
        return "point numbers" if numbered and abs(columns[1:]).min() > max(2e4, 10 * columns[0, -1]) else None
    first, second, third, fourth = columns[:4]
    if _whole(first) and (first >= 0).all():
        if not _whole(second):
            return "point numbers"
        counts = max(first.min(), second.min()) <= 1 and (second >= 0).all()
        if counts and len(columns) > 4 and not any(map(_whole, columns[2:4])):
            return "the row or column numbers of a grid"
        if len(first) > 3 and (np.diff(first) == 1).all() and np.diff(second, 2).any():
            return "point numbers"
    if abs(third).min() > max(2e4, 100 * abs(first).max()):  # the third is a northing, not a height
        return "point numbers"
    if first.min() > max(2e4 if _rises(first) else 1e8, 100 * abs(columns[1:3]).max()):
        return "times"
    # Points may be sorted by x, as along a profile or in a grid. Their fourth column is then an intensity.
    ordered = _rises(second) or 2 * len(np.unique(second)) <= len(second)
    intensity = _whole(fourth) or (fourth.min() >= 0 and fourth.max() <= 1)
    return "times or point numbers" if _rises(first) and not (ordered or intensity) else None


def _fits(names: Sequence[str], parts: Sequence[np.ndarray]) -> bool:
    """Whether three columns are colours, or normals."""
    values = np.stack(parts, 1).astype(np.float64)
    lengths = np.linalg.norm(values[np.isfinite(values).all(1)], axis=1)
    unit = bool(lengths.any() and (abs(lengths[lengths > 0] - 1) < 0.01).all())
    levels = _whole(values) and bool(((values >= 0) & (values <= 255)).all())
    if names is NORMALS:  # integers such as 0 0 1 may as well be colours
        return unit and not (levels and all(part.dtype.kind != "f" for part in parts))
    return not unit and (levels or bool(((values >= 0) & (values <= 1)).all()))


def _may_be_codes(values: np.ndarray) -> bool:
    """Whether a column is a few small whole numbers over and over, as classes and scanner rings are."""
    few = min(len(values) // 3, 64)
    return len(values) > 0 and _whole(values) and values.max() < 1000 and len(np.unique(values)) <= few


def _customary(parts: Sequence[np.ndarray]) -> list[str] | None:
    """Return the names of the one usual layout that the values fit."""
    extra, layouts = len(parts) - 3, list[tuple[Sequence[str], ...]]()
    for groups in ((), (COLORS,), (NORMALS,), (COLORS, NORMALS), (NORMALS, COLORS)):
        if extra == 3 * len(groups):
            layouts.append(groups)
        elif extra == 3 * len(groups) + 1:
            layouts += [(*groups[:at], ("intensity",), *groups[at:]) for at in range(len(groups) + 1)]
    found = []
    for layout in layouts:
        names = [*AXES, *(name for group in layout for name in group)]
        if all(len(group) == 1 or _fits(group, parts[names.index(group[0]) :][:3]) for group in layout):
            found.append(names)
    return found[0] if len(found) == 1 else None


def _is_matrix(parts: Sequence[np.ndarray], count: int) -> bool:
    """Whether a table is about as wide as it is long, or changes as little from column to column as heights do."""
    if min(len(parts), count) < 5:
        return False
    values = np.nan_to_num(np.array([part[:: len(part) // 256 + 1] for part in parts], np.float64), posinf=0, neginf=0)
    smooth = abs(np.diff(values, axis=0)).mean(1).max() < abs(values).mean() / 3
    return bool(smooth or (len(parts) > 16 and count <= 4 * len(parts)))


def guess_names(parts: Sequence[np.ndarray], count: int, source: Source) -> list[str]:
    """Name columns from a sample of their `count` rows. Those whose meaning is open are called `column_N`."""
    if len(parts) < 3:
        raise ValueError(f"it has {len(parts)} column(s), and a point needs three: x, y and z.")
    if 3 <= len(parts[0]) <= 7 and len(parts) > 32:
        raise ValueError(
            f"it has {len(parts[0])} rows of {len(parts):,} values, so each point seems to be a column. Save it "
            "transposed; or if the rows are points, name the columns with `columns` (--columns)."
        )
    numbers = next((at for at, part in enumerate(parts) if part.dtype.kind not in "iuf"), len(parts))
    plain = [*AXES, *(f"column_{number}" for number in range(4, len(parts) + 1))]
    with np.errstate(all="ignore"):
        names = (_customary(parts) if numbers == len(parts) else None) or plain
        if numbers == len(parts) and _is_matrix(parts, count):
            raise ValueError(
                f"its {len(parts):,} columns have no names, and look like a grid of heights, not like points. Save an "
                "x, y and z for each cell; or if the rows are points, name the columns with `columns` (--columns)."
            )
        if numbers == 3 or (numbers > 3 and (names[3] not in (COLORS[0], NORMALS[0]) or names[-1] == "intensity")):
            leading = np.array(parts[: min(numbers, 5)], np.float64)
            leading = leading[:, np.isfinite(leading).all(0)]
            if leading.shape[1] > 1 and (doubt := _doubt(leading)):
                raise ValueError(f"nothing names its columns, and the first looks like {doubt}, not x. {NAME_THEM}")
        names = [
            other if name == "intensity" and _may_be_codes(part) else name
            for name, other, part in zip(names, plain, parts)
        ]
    if unknown := [name for name in names if name.startswith("column_")]:
        source.note(
            f"nothing says what some of its columns mean, so they are kept as {', '.join(unknown[:8])}. "
            "Name them with `columns` (--columns), such as x,y,z,intensity,red,green,blue."
        )
    return names
