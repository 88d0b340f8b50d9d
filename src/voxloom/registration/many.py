"""Registration of many scans: find the pairs that overlap, link them, and solve the pose graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from voxloom.registration import rigid
from voxloom.registration.graph import MAX_NODES, Forest, PoseGraph, solve_robustly
from voxloom.registration.options import AXES, RobustOption, as_locks, as_search
from voxloom.registration.pairwise import register
from voxloom.registration.prepared import Cloud, read_clouds, rigid_pose, stored_pose
from voxloom.registration.results import Registration, Status
from voxloom.registration.search import affinities
from voxloom.registration.surface import to_host

_NEAREST = 6  # partners that each scan is refined against, of those that its pose makes it overlap
_LIKEST = 3  # partners that it is searched against, of those that look most like it
_PATIENCE = 10  # failed searches after which a scan is given up
_LEAST_OVERLAP = 0.15

Pair = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Edge:
    """A pair of scans that `register_many` tried.

    Attributes:
        source: The position of one scan among the clouds.
        target: That of the other, which comes earlier.
        registration: What `register` made of the pair.
        used: Whether the poses rest on it. A "converged" edge is unused if the others contradict it, or if
            its scans are not placed.
        residual: How far the poses draw its surfaces apart along their normals, as a root mean square. NaN
            if the pair gave no pose, or its scans are not placed.
    """

    source: int
    target: int
    registration: Registration
    used: bool
    residual: float


@dataclass(frozen=True, eq=False)
class MultiwayRegistration:
    """The result of `register_many`.

    Attributes:
        poses: (n, 4, 4) NumPy float64: each takes a scan into the first one's frame. A scan that is not placed
            keeps its start. If that is the first, the first placed scan keeps its start too, and anchors the rest.
        placed: (n,) bool: the scans of the largest group that trusted edges connect.
        edges: Every pair that was tried.
    """

    poses: np.ndarray
    placed: np.ndarray
    edges: tuple[Edge, ...]


def register_many(
    clouds: Iterable[Any],
    *,
    init: Any = None,
    search: bool | str = "auto",
    method: str = "gicp",
    voxel_size: float | Sequence[float | None] | str | None = "auto",
    max_distance: float | Sequence[float] | str = "auto",
    robust: RobustOption = "auto",
    lock: Iterable[str] = (),
    callback: Callable[[int, int], object] | None = None,
) -> MultiwayRegistration:
    """Bring many scans into one frame, from any start, and say which could not be placed.

    The number of pairs tried grows with the number of scans, not with its square. They may come in any order.

    Args:
        clouds: (N, 3) float arrays, `PointCloud`s or `registration.PreparedCloud`s, on one device.
        init: (n, 4, 4): rough poses in any common frame. By default the scans start where they lie.
        search: Whether to look for poses from any start, besides refining. "auto" does unless `init` is given.
        method: As for `register`.
        voxel_size: As for `register`.
        max_distance: As for `register`.
        robust: As for `register`.
        lock: ("roll", "pitch") for levelled scans; "yaw" and "z" may be added.
        callback: Called after each pair with the number tried, and the number planned so far.

    Examples:
        >>> import numpy as np
        >>> import voxloom as vl
        >>> cube = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
        >>> cube /= np.abs(cube).max(1, keepdims=True)
        >>> site = vl.register_many([cube - (x, 0, 0) for x in (0, 0.1, 0.2)])
        >>> site.placed.tolist(), site.poses[:, 0, 3].round(3).tolist()
        ([True, True, True], [0.0, 0.1, 0.2])
    """
    caller = "register_many"
    if hasattr(clouds, "points") or len(getattr(clouds, "shape", ())) == 2 or not isinstance(clouds, Iterable):
        raise TypeError(f"{caller}: clouds is one {type(clouds).__name__}. Pass a list of clouds.")
    clouds = list(clouds)
    if not 1 <= len(clouds) <= MAX_NODES:
        raise ValueError(f"{caller}: there are {len(clouds)} clouds. Pass from 1 to {MAX_NODES}.")
    if callback is not None and not callable(callback):
        raise TypeError(f"{caller}: callback is {callback!r}. Pass a function of two arguments, or None.")
    wanted = as_search(caller, search)
    scans = read_clouds(caller, **{f"clouds[{number}]": cloud for number, cloud in enumerate(clouds)})
    if method != "colored":  # colours would only slow the pyramids down
        scans = [scan if scan.pyramids else replace(scan, intensities=None, pyramids={}) for scan in scans]
    locks = as_locks(caller, lock)
    lock = [AXES[axis] for axis in locks]
    align = partial(register, method=method, voxel_size=voxel_size, max_distance=max_distance, robust=robust, lock=lock)
    network = _Network(scans, init, locks, align, callback)

    if wanted or (wanted is None and init is None):
        # Scans that come in their own frames all lie on each other, so few of those pairs are worth a try.
        network.search(network.overlapping(1 if init is None else _NEAREST))
    else:
        network.refine(network.overlapping(_NEAREST))
    network.solve()
    if network.refine(network.overlapping(_NEAREST, within_groups=True)):
        network.solve()
    return network.result()


class _Network:
    """Scans, the pairs tried so far, and the poses that follow from them. Each frame has its origin in its scan."""

    def __init__(
        self,
        clouds: list[Cloud],
        init: Any,
        locks: tuple[int, ...],
        align: Callable[..., Registration],
        callback: Callable[[int, int], object] | None,
    ) -> None:
        self._clouds, self._pyramids = clouds, [cloud.pyramid() for cloud in clouds]
        # Without their stored units, so that the poses between them are rigid.
        self._scans = [replace(cloud, metres=None, z_scale=1.0) for cloud in clouds]
        self._centers = np.array([pyramid.center for pyramid in self._pyramids])
        self._to_scan = np.array([rigid.placed(np.eye(3), np.zeros(3), center) for center in self._centers])
        self._from_scan = np.array([rigid.placed(np.eye(3), center, np.zeros(3)) for center in self._centers])
        self._init = _as_starts(init, clouds, self._centers, locks)
        self.start = self._from_scan[0] @ self._init @ self._to_scan
        self.forest, self._locks, self._align, self._callback = Forest(self.start), locks, align, callback
        self._pairs: dict[Pair, Registration] = {}
        self._solved: dict[Pair, tuple[bool, float]] = {}
        self._voxel_size = float(np.median([pyramid.radius for pyramid in self._pyramids])) / 6
        self._tried = self._planned = 0

    def overlapping(self, partners: int, within_groups: bool = False) -> list[Pair]:
        """Each scan with those that share most coarse voxels with it, at the present poses."""
        shares = self._shares(self.forest, self._voxel_size, within_groups)
        return [pair for pair in _best_pairs(shares, partners) if shares[pair] >= _LEAST_OVERLAP]

    def refine(self, pairs: list[Pair]) -> bool:
        """Refine the pairs that have no link yet from the present poses, and say whether any gained one."""
        pairs, poses = [pair for pair in pairs if not self._linked(pair)], self.forest.poses.copy()
        self._planned += len(pairs)
        return sum(self._link(pair, poses, [False]) for pair in pairs) > 0

    def search(self, suggested: list[Pair]) -> None:
        """Search these pairs and those that look most alike, and then wherever that could still join two groups."""
        count, likeness = len(self._scans), affinities(self._pyramids)
        # Even a pair that others have joined already is tried: only such loops can expose a false link.
        first = dict.fromkeys([*_best_pairs(likeness, _LIKEST), *suggested, *zip(range(1, count), range(count))])
        self._planned += len(first)
        failures = np.zeros(count, int)
        for pair in dict.fromkeys([*first, *_best_pairs(likeness, count)]):
            groups = self.forest.groups[list(pair)]
            joined = groups[0] == groups[1]
            if pair not in first:
                if joined or failures[pair[np.bincount(self.forest.groups)[groups].argmin()]] >= _PATIENCE:
                    continue
                self._planned += 1
            expected = (
                joined and _share(*(self._voxels(s, self.forest, self._voxel_size) for s in pair)) >= _LEAST_OVERLAP
            )
            failures[list(pair)] += not self._link(pair, self.forest.poses, [False, True] if expected else [True])

    def solve(self) -> None:
        """Adjust the poses to the links that agree with each other."""
        links = {pair: self._pairs[pair] for pair in self._pairs if self._linked(pair)}
        if not links:
            return
        ends, fits = np.array(list(links)), links.values()
        motions = self._from_scan[ends[:, 1]] @ [fit.T_target_source for fit in fits] @ self._to_scan[ends[:, 0]]
        pivots = np.array([rigid.shift_pivot(-center) for center in self._centers[ends[:, 1]]])
        graph = PoseGraph(ends, motions, pivots.swapaxes(1, 2) @ [fit.information for fit in fits] @ pivots)
        radii = np.array([pyramid.radius for pyramid in self._pyramids])[ends].min(1)
        tolerances = np.maximum([4 * fit.normal_distance for fit in fits], radii / 300)
        strengths = np.array([fit.overlap for fit in fits])
        self.forest, used = solve_robustly(graph, self.start, strengths, tolerances, self._locks, self._clash)
        self._solved = dict(zip(links, zip(used.tolist(), graph.residuals(self.forest.poses).tolist())))

    def result(self) -> MultiwayRegistration:
        anchor = np.bincount(self.forest.groups).argmax()
        placed, solved = self.forest.groups == anchor, self.forest.poses
        poses = self._init[anchor] @ self._to_scan[anchor] @ np.linalg.solve(solved[anchor], solved) @ self._from_scan
        poses[anchor], poses[~placed], poses[:, 3] = self._init[anchor], self._init[~placed], (0, 0, 0, 1)
        outcomes = {pair: outcome for pair, outcome in self._solved.items() if placed[pair[0]]}
        edges = []
        for (source, target), fit in sorted(self._pairs.items()):
            motion = stored_pose(fit.T_target_source, self._clouds[source], self._clouds[target])
            outcome = outcomes.get((source, target), (False, np.nan))
            edges.append(Edge(source, target, replace(fit, T_target_source=motion), *outcome))
        poses = np.array([stored_pose(pose, cloud, self._clouds[0]) for pose, cloud in zip(poses, self._clouds)])
        return MultiwayRegistration(poses, placed, tuple(edges))

    def _clash(self, forest: Forest) -> float:
        """How much of the scans these poses bring near each other without touching, less how much does touch."""
        near, touching = (self._shares(forest, size, True) for size in (self._voxel_size, self._voxel_size / 4))
        return float(((near - touching) - touching).sum() / 2)

    def _shares(self, forest: Forest, size: float, within_groups: bool) -> np.ndarray:
        """(n, n): the share of the smaller scan's voxels that each two scans have in common."""
        voxels = [self._voxels(scan, forest, size) for scan in range(len(self._scans))]
        shares = np.zeros((len(voxels), len(voxels)))
        for a, b in combinations(range(len(voxels)), 2):
            if not within_groups or forest.groups[a] == forest.groups[b]:
                shares[a, b] = shares[b, a] = _share(voxels[a], voxels[b])
        return shares

    def _voxels(self, scan: int, forest: Forest, size: float) -> set[tuple[float, ...]]:
        pyramid, pose = self._pyramids[scan], forest.poses[scan] @ self._from_scan[scan]
        points = to_host(pyramid.near(size / 2).points) if len(pyramid) else np.zeros((0, 3))
        return set(map(tuple, (rigid.moved_rows(pose, points) // size).tolist()))

    def _linked(self, pair: Pair) -> bool:
        return pair in self._pairs and self._pairs[pair].status in (Status.CONVERGED, Status.MAX_ITERATIONS)

    def _link(self, pair: Pair, poses: np.ndarray, searches: list[bool]) -> bool:
        """Register a pair from these poses, with each value of `search` in turn, until that links it."""
        source, target = pair
        init = self._to_scan[target] @ np.linalg.solve(poses[target], poses[source]) @ self._from_scan[source]
        for search in searches:
            fit = self._pairs[pair] = self._align(self._scans[source], self._scans[target], init=init, search=search)
            if self._linked(pair):
                self.forest.join(source, target, self._from_scan[target] @ fit.T_target_source @ self._to_scan[source])
                break
        self._tried += 1
        if self._callback is not None:
            self._callback(self._tried, self._planned)
        return self._linked(pair)


def _share(a: set[Any], b: set[Any]) -> float:
    return len(a & b) / max(min(len(a), len(b)), 1)


def _best_pairs(scores: np.ndarray, partners: int) -> list[Pair]:
    """Each scan with its highest-scoring partners, as (later, earlier), the best pairs first."""
    ranked = np.argsort(-np.where(np.eye(len(scores)), -np.inf, scores), 1, kind="stable")[:, :-1]
    pairs = {(max(a, b), min(a, b)) for a, row in enumerate(ranked[:, :partners].tolist()) for b in row}
    return sorted(pairs, key=lambda pair: (-scores[pair], pair))


def _as_starts(init: Any, clouds: list[Cloud], centers: np.ndarray, locks: tuple[int, ...]) -> np.ndarray:
    """The starting poses in the first scan's frame, checked against the locks."""
    caller, count = "register_many", len(centers)
    if locks and (locks[:2] != (0, 1) or {3, 4} & set(locks)):
        raise ValueError(f"{caller}: scans share no axis but the vertical. Lock roll and pitch, and perhaps yaw or z.")
    if init is None:
        return np.tile(np.eye(4), (count, 1, 1))
    given = rigid.host_array(caller, "init", init, "a 4 x 4 matrix for each cloud")
    if given.shape != (count, 4, 4):
        raise ValueError(f"{caller}: init has shape {given.shape}. Pass a pose for each cloud: ({count}, 4, 4).")
    poses = np.array(
        [rigid_pose(caller, f"init[{at}]", given[at], clouds[at], clouds[0], centers[at]) for at in range(count)]
    )
    poses = np.array([np.eye(4), *(np.linalg.inv(poses[0]) @ poses[1:])])
    if locks and np.abs(poses[:, 2, :3] - (0, 0, 1)).max() > 1e-3:
        raise ValueError(f"{caller}: lock needs levelled scans, but init tilts some. Apply it to the clouds first.")
    return poses
