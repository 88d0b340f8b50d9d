"""Draws point clouds side by side, and saves the picture."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from voxloom.runtime.atomic import atomic_path

_MOST_POINTS = 400_000  # per panel
_MOST_NAMES = 24  # in the legend
_PANEL_INCHES, _DPI, _OVERSAMPLING = 6.0, 130, 2
_PALETTE = (*colormaps["tab20"](range(0, 20, 2)), *colormaps["tab20"](range(1, 20, 2)))


@dataclass(frozen=True)
class Panel:
    """One view. `groups` maps each name in the legend to its (N, 3) points."""

    title: str
    groups: Mapping[str, np.ndarray]


def by_label(points: np.ndarray, labels: np.ndarray, names: Mapping[int, str] = {}) -> dict[str, np.ndarray]:
    """Group a sample of the points by their class codes, for a panel."""
    stride = len(points) // _MOST_POINTS + 1
    points, labels, names = points[::stride], labels[::stride], {0: "unlabelled", **names}
    return {names.get(code, f"class {code}"): points[labels == code] for code in np.unique(labels).tolist()}


def save_picture(
    path: Path,
    panels: Sequence[Panel],
    *,
    colors: Mapping[str, str] = {},
    columns: int | None = None,
    elevation: float = 90,
    azimuth: float = 0,
    dot: float | None = None,
    together: bool = True,
) -> None:
    """Draw the panels, with one legend. Stray and non-finite points are left out.

    Args:
        path: The PNG file to write.
        panels: What to draw. A name has the same colour in every panel.
        colors: Colours for some names, in any form that Matplotlib reads.
        columns: Panels per row; by default all.
        elevation: Degrees above the horizon to look from. 90 is a plan, with x to the right.
        azimuth: Degrees by which to turn the clouds about z first.
        dot: A point's width in pixels; by default it suits their number.
        together: Whether all panels show one window, or each the window that suits its points.
    """
    names = list(dict.fromkeys(name for panel in panels for name in panel.groups))
    shades = np.array([to_rgb(colors.get(name, _PALETTE[i % len(_PALETTE)])) for i, name in enumerate(names)])
    views = [_project(panel, names, _camera(elevation, azimuth)) for panel in panels]
    planes = [points[:, :2] for points, _ in views]
    frames = [_frame(planes)] * len(panels) if together else [_frame([points]) for points in planes]
    columns = columns or len(panels)
    rows, legend_rows = math.ceil(len(panels) / columns), math.ceil(min(len(names), _MOST_NAMES) / (4 * columns))
    height = _PANEL_INCHES * max((high[1] - low[1]) / (high[0] - low[0]) for low, high in frames) + 0.35
    figure = Figure((_PANEL_INCHES * columns, height * rows + 0.25 * legend_rows + 0.1), _DPI, layout="constrained")
    for number, (panel, (points, group), (low, high)) in enumerate(zip(panels, views, frames), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_axis_off()
        axes.set_anchor("N")
        axes.set_title(panel.title, loc="left", fontsize=11, parse_math=False)
        pixels = dot or float(np.clip(400 / math.sqrt(len(points) + 1), 1, 6))
        axes.imshow(_render(points, shades.reshape(-1, 3)[group], low, high, round(pixels * _OVERSAMPLING)))
    patches = [Patch(color=shade, label=name.replace("$", r"\$")) for name, shade in zip(names[:_MOST_NAMES], shades)]
    if patches:
        across = math.ceil(len(patches) / legend_rows)
        figure.legend(handles=patches, loc="outside lower center", ncols=across, frameon=False, handlelength=0.8)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3])
    with atomic_path(path) as scratch:
        picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(scratch, "PNG")  # a palette makes it much smaller


def _camera(elevation: float, azimuth: float) -> np.ndarray:
    """The rotation whose rows point right, up, and towards the viewer."""
    (cos_e, cos_a), (sin_e, sin_a) = (function(np.radians([elevation, azimuth])) for function in (np.cos, np.sin))
    tilt = np.array([[1, 0, 0], [0, sin_e, cos_e], [0, -cos_e, sin_e]])
    return tilt @ np.array([[cos_a, -sin_a, 0], [sin_a, cos_a, 0], [0, 0, 1]])


def _project(panel: Panel, names: list[str], camera: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of a panel's points in the camera's frame, farthest first, and the group of each."""
    stride = sum(map(len, panel.groups.values())) // _MOST_POINTS + 1
    parts: list[Any] = [points[::stride] for points in panel.groups.values()]
    points = np.concatenate([np.zeros((0, 3)), *parts])
    group = np.repeat(np.array([names.index(name) for name in panel.groups], int), [len(part) for part in parts])
    # Shuffled, so that where two groups coincide neither hides the other.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(points).all(1)))
    points, group = points[rows] @ camera.T, group[rows]
    order = np.argsort(points[:, 2], kind="stable")
    return points[order], group[order]


def _render(points: np.ndarray, colors: np.ndarray, low: np.ndarray, high: np.ndarray, dot: int) -> np.ndarray:
    """Paint points, given farthest first, as squares. Shading what lies just behind something else shows the depth."""
    scale = _PANEL_INCHES * _DPI * _OVERSAMPLING / (high[0] - low[0])
    width, height = np.rint((high - low) * scale).astype(int)
    rows = np.flatnonzero(((points[:, :2] >= low) & (points[:, :2] < high)).all(1))
    x, y = ((points[rows, :2] - low) * scale).astype(int).T
    front = np.full((height + 1 + dot, width + 1 + dot), -1)  # the nearest point in each pixel
    for up, across in np.ndindex(dot, dot):
        np.maximum.at(front, (y + up, x + across), rows)
    depth = np.append(points[:, 2] * scale, np.nan)[front]
    steps = (np.roll(depth, shift, axis) - depth for shift in (-4, -2, 2, 4) for axis in (0, 1))
    hidden = sum(np.nan_to_num(step / 30).clip(0, 1) for step in steps) / 8
    return (np.vstack([colors, (1, 1, 1)])[front] * np.exp(-1.1 * hidden)[..., None])[::-1]


def _frame(views: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The corners of a window on nearly all of the points, neither very flat nor very tall."""
    points = np.concatenate(views)
    low, high = np.quantile(points, [0.005, 0.995], axis=0) if len(points) else np.zeros((2, 2))
    middle, half = (low + high) / 2, 0.54 * (high - low)
    half = np.maximum(half, half[::-1] * (0.8, 0.3)) if half.any() else np.ones(2)
    return middle - half, middle + half
