"""Finds the scans of a site among some files, aligns them, and streams them into one frame."""

import json
import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.io import Scan, read_scans
from voxloom.io.poses import read_poses
from voxloom.processing.progress import Report
from voxloom.processing.scans import Frame, Sampled, describe_motion, glimpse, on_device, sample_scan
from voxloom.registration import Edge, MultiwayRegistration, PreparedCloud, register_many, rigid

POSES, LINKS = ".poses.json", ".links.csv"  # how the tables beside a merged site end
_STATION = re.compile(r"(?<=\.e57|\.ptx) \(.*\)$", re.IGNORECASE)  # follows its file's name


class Station(NamedTuple):
    name: str
    scan: Scan
    vouched: bool  # it was named, or is known to be merged from other scans than these


def _made_from(path: Path) -> set[str]:
    """Return the names of the files that went into a site, if the poses beside it show it to be one."""
    try:
        scans = json.loads(path.with_suffix(POSES).read_bytes())["scans"]
        return {Path(_STATION.sub("", scan["name"])).name for scan in scans if scan["placed"]}
    except (OSError, KeyError, TypeError, ValueError):
        return set()


def find_stations(paths: Sequence[Path], named: Collection[Path], reading: Mapping[str, Any]) -> list[Station]:
    """Return the scans in some files, less any site that was merged from them before.

    Files that are not `named` come from a folder, which may also hold tables of links and poses.
    """
    stations, names = [], {path.name for path in paths}
    for path in paths:
        if path not in named and path.name.endswith(LINKS):
            continue
        parts = _made_from(path)
        if parts and path.name not in parts and (parts <= names if path in named else parts & names):
            warnings.warn(f"{path} was merged from these scans, so it is not taken for one of them.", stacklevel=1)
            continue
        found = read_scans(path, **reading)
        if path not in named and (rows := sum(scan.count for scan in found)) <= 4 * len(paths):
            problem = f"{path} has only {rows} rows, so it is not taken for a scan."
            warnings.warn(f"{problem} To include it, name it.", stacklevel=1)
            continue
        for scan in found:
            name = f"{path} ({scan.name})" if len(found) > 1 else str(path)
            stations.append(Station(name, scan, path in named or bool(parts)))
    return stations


def _free_attribute(*scans: Sampled) -> str:
    """Return the name under which a merge can number these scans. Each merge that one has been through takes one."""
    name = "scan"
    while any(name in scan.head.attributes for scan in scans):
        name = f"merged_{name}"
    return name


def _check_unmerged(stations: Sequence[Station], scans: Sequence[Sampled]) -> None:
    """Refuse what may be an earlier result that has lost its poses, as it would double every point."""
    plainest = min(map(_free_attribute, scans), key=len)
    for station, scan in zip(stations, scans):
        if not station.vouched and _free_attribute(scan) != plainest:
            raise ValueError(
                f"{station.name}: unlike other scans here, it has the attribute {plainest!r}, as the result of a merge "
                "does. Move it out of the folder; or if it is a scan, name it as well."
            )


def _streams(stations: Sequence[Station], report: Report, stage: str) -> list[Iterator[PointCloud]]:
    """Return the chunks of each station. Together they are one stage of the progress."""
    done, total = 0, sum(station.scan.count for station in stations)

    def counted(scan: Scan) -> Iterator[PointCloud]:
        nonlocal done
        for chunk in scan.chunks():
            yield chunk
            report(stage, done := done + len(chunk), total)

    return [counted(station.scan) for station in stations]


@dataclass(frozen=True, eq=False)
class Site:
    """Scans that have been aligned.

    Attributes:
        starts: (n, 4, 4): the poses that the scans started from.
        views: Some points of each scan at its start.
        result: The registration, whose poses go on from the starts.
    """

    stations: Sequence[Station]
    scans: Sequence[Sampled]
    frame: Frame
    starts: np.ndarray
    views: Sequence[np.ndarray]
    result: MultiwayRegistration

    @property
    def placed(self) -> list[int]:
        return np.flatnonzero(self.result.placed).tolist()

    @property
    def attribute(self) -> str:
        """The attribute that gives each point's scan."""
        return _free_attribute(*self.scans)

    def chunks(self, report: Report) -> Iterator[PointCloud]:
        """Yield every point of the placed scans, in the site's frame."""
        poses, placed = self.result.poses @ self.starts, self.placed
        self.frame.check_crs([self.scans[number] for number in placed], poses[placed])
        for number, chunks in zip(placed, _streams([self.stations[number] for number in placed], report, "moving")):
            for chunk in chunks:
                numbers = np.full(len(chunk), number, np.uint16)
                yield self.frame.moved(chunk, poses[number]).with_attribute(self.attribute, numbers)

    def poses(self) -> dict[str, Any]:
        """Return what the file of poses holds."""
        matrices = self.frame.to_files(self.result.poses @ self.starts)
        scans = [
            {"scan": number, "name": scan.name, "points": scan.rows, "placed": number in self.placed, "pose": matrix}
            | describe_motion(self.result.poses[number], self.views[number])
            for number, (scan, matrix) in enumerate(zip(self.scans, matrices))
        ]
        return {"unit": self.frame.unit, "attribute": self.attribute, "scans": scans}

    def links(self) -> list[dict[str, Any]]:
        """Return a row for each pair that was tried."""
        return list(map(self._link, self.result.edges))

    def _link(self, edge: Edge) -> dict[str, Any]:
        fit = edge.registration
        outcome, reason = str(fit.status), fit.reason
        if edge.used:
            outcome = "used"
        elif not math.isnan(edge.residual):
            outcome, reason = "dropped", "The other links contradict it."
        elif fit.status in ("converged", "max_iterations"):
            outcome, reason = "unplaced", "Nothing links these two with the scans that were placed."
        names = {"source": self.scans[edge.source].name, "target": self.scans[edge.target].name}
        measures = {"overlap": fit.overlap, "normal_distance": fit.normal_distance, "residual": edge.residual}
        return {**names, "outcome": outcome, **measures, "reason": reason}


def align(
    stations: Sequence[Station], init: Path | None, max_points: int, device: str, report: Report, **options: Any
) -> Site:
    """Align a sample of each scan, from its pose in the file `init` or else its own. Options go to `register_many`."""
    starts = np.array([station.scan.pose for station in stations]) if init is None else read_poses(init)
    if len(starts) != len(stations):
        raise ValueError(f"{init}: it has {len(starts)} poses for {len(stations)} scans. Give one for each, in order.")
    streams = _streams(stations, report, "reading")
    scans = [sample_scan(station.name, chunks, max_points) for station, chunks in zip(stations, streams)]
    _check_unmerged(stations, scans)
    frame, clouds, views = Frame(scans), [], []
    starts = frame.from_files(starts)
    for number, scan in enumerate(scans):
        cloud = frame.measurable(scan)
        scans[number] = replace(scan, sample=scan.sample.select(slice(1)))  # one copy is enough
        if init is not None and len(cloud):
            starts[number] = rigid.as_pose(str(init), f"the pose of {scan.name}", starts[number], cloud.points[0])
        clouds.append(PreparedCloud(on_device(cloud.transform(starts[number]), device)))
        views.append(glimpse(cloud, starts[number], len(scans)))
    result = register_many(
        clouds,
        init=None if init is None else np.tile(np.eye(4), (len(scans), 1, 1)),
        callback=lambda tried, planned: report("linking", tried, planned),
        **options,
    )
    return Site(stations, scans, frame, starts, views, result)
