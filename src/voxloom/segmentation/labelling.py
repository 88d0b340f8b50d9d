"""Takes a cloud of any size, with its points in any order, through a network.

The points are spilled, thinned, and cut into tiles that the network sees one at a time. Their labels are then
sorted back into the order in which the points came.
"""

import copy
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from voxloom.cloud import PointCloud, units
from voxloom.neighbors import interpolate
from voxloom.processing.chunks import peek, usable
from voxloom.processing.progress import Report
from voxloom.processing.spill import Spill
from voxloom.processing.tables import Sample, Table, blocks, join, length, take
from voxloom.processing.voxels import Rules, merge_by_voxel
from voxloom.segmentation.features import FINEST, MARGIN
from voxloom.segmentation.inputs import WIDTHS, Scaling, raw_inputs
from voxloom.segmentation.model_file import Settings
from voxloom.segmentation.network import Network
from voxloom.segmentation.scan import Scan, converted, middle_of, origin_near
from voxloom.segmentation.spacing import check_voxel_size
from voxloom.segmentation.tiles import Region, cut_regions
from voxloom.segments.grouping import group_rows
from voxloom.voxel import voxel_pool

_TILE_POINTS = 1_000_000
_MOST_SCORES = 1 << 25  # values in an array with a column for each class


class Prediction(NamedTuple):
    """(N,) class codes, and the float32 probability that the network gives each. Both are 0 for a point left out."""

    labels: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True)
class Labeller:
    """A network, with the options of `Model.predict`, a folder to spill to and a listener."""

    settings: Settings
    network: Network
    views: int
    scale: float | None
    device: torch.device
    folder: Path | None
    report: Report

    def label(self, chunks: Iterable[PointCloud]) -> Iterator[Prediction]:
        """Do all the work, and return a prediction for each chunk."""
        empty, chunks = peek(chunks)
        stretch, starts, queries = units.axis_scale(empty), [0], Region(self.folder)
        for chunk in chunks:
            points = chunk.points if stretch[2] == 1 else chunk.points * stretch
            table = {"points": points, "row": starts[-1] + np.arange(len(chunk))}
            queries.add(take(table | raw_inputs(chunk, self.settings.inputs), usable(chunk)))
            starts.append(starts[-1] + len(chunk))
        results = Spill(self.folder)
        for table in self._results(queries, empty) if len(queries) else ():
            results.scatter(table, np.arange(length(table)), np.searchsorted(starts, table["row"], "right") - 1)
        return (self._gathered(results.read(at), *starts[at : at + 2]) for at in range(len(starts) - 1))

    def _gathered(self, tables: Iterable[Table], start: int, stop: int) -> Prediction:
        classes = np.array(self.settings.classes, np.int64)
        dtype = np.int32 if (classes.astype(np.int32) == classes).all() else np.int64
        labels, confidence = np.zeros(stop - start, dtype), np.zeros(stop - start, np.float32)
        for table in tables:
            labels[table["row"] - start], confidence[table["row"] - start] = classes[table["best"]], table["share"]
        return Prediction(labels, confidence)

    def _results(self, queries: Region, empty: PointCloud) -> Iterator[Table]:
        """Yield each point's row, the place of its best class, and that class's share of the scores."""
        sample = Sample(65536, stride=len(queries) // 65536 + 1)
        for table in queries:
            sample.add(table)
        middle, unit = middle_of(sample.table["points"]), units.metres_per_unit(empty)
        size = converted(self.settings.voxel_size, self.settings.unit, empty)
        if self.scale is not None:
            size = self.settings.voxel_size / self.scale
        elif None in (unit, self.settings.unit):
            check_voxel_size(size, (table["points"] for table in queries), middle, len(queries), unit)
        origin = origin_near(middle, size)
        cells, inputs = self._thinned(queries, Scaling(sample.table), origin, size)
        if missing := [name for name in self.settings.inputs if name not in inputs]:
            warnings.warn(
                f"the model learnt from {', '.join(missing)}, which this cloud lacks, so expect more mistakes.",
                stacklevel=4,
            )
        network = copy.deepcopy(self.network).to(self.device)
        most, done = _MOST_SCORES // max(len(self.settings.classes), 32), 0
        self.report("labelling", done, len(queries))
        for near, asked in cut_regions(cells, queries, MARGIN * size, min(_TILE_POINTS, 8 * most // self.views)):
            tile, scored = join(list(near)), []
            scan = Scan(size, origin, tile["points"], {name: tile[name] for name in inputs})
            for view in range(self.views):
                scored.append(self._scores(network, scan, view))
                self.report("labelling", done + len(asked) * (view + 1) // (self.views + 1), len(queries))
            for table in blocks(asked, most):
                yield {"row": table["row"], **self._best(scan, scored, table["points"])}
            self.report("labelling", done := done + len(asked), len(queries))

    def _thinned(self, queries: Region, scaling: Scaling, origin: np.ndarray, size: float) -> tuple[Region, set[str]]:
        """Return the means of the points and their inputs in each fine cell, and which inputs vary."""
        rules = Rules(measures=[name for name in next(iter(queries)) if name in WIDTHS])

        def tables() -> Iterator[Table]:
            done = 0
            for table in queries:
                yield {"points": table["points"] - origin, **scaling({name: table[name] for name in rules.measures})}
                self.report("thinning", done := done + length(table), len(queries))

        cells = Region(self.folder)
        for table in merge_by_voxel(tables(), np.full(3, size * FINEST), rules, self.folder, self.report):
            cells.add({"points": table["points"] + origin, **{name: table[name] for name in scaling.varied}})
        return cells, scaling.varied

    @torch.no_grad()
    def _scores(self, network: Network, scan: Scan, view: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean point of each voxel in one view of a tile, and its probability of each class."""
        rows = np.arange(len(scan.points))
        points = scan.local(scan.points, rows, self.device, view)
        voxels = voxel_pool(points, None, 1.0)
        # Pooled as they come, since all the features of a dense tile's points would take several times its memory.
        members = group_rows("predict", voxels.inverse, len(voxels.points))
        means = [members.reduce(part, "mean") for part in scan.features(rows, points, self.settings.inputs)]
        return voxels.points, network.logits(voxels, network.standardized(torch.cat(means, 1))).softmax(1)

    def _best(self, scan: Scan, scored: list[tuple[torch.Tensor, torch.Tensor]], points: np.ndarray) -> Table:
        rows = np.arange(len(scan.points))
        shares: Any = sum(
            interpolate(*voxels, scan.local(points, rows, self.device, view)) for view, voxels in enumerate(scored)
        )
        share, best = shares.max(1)
        return {"best": best.to(torch.uint8).cpu().numpy(), "share": (share / self.views).clamp(max=1).cpu().numpy()}
