"""Draws randomly distorted crops of the training scans, so that a network can learn from few labels."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch

from voxloom.segmentation.features import MARGIN, PERIOD, SHAPE_FEATURES
from voxloom.segmentation.model_file import Settings
from voxloom.segmentation.scan import Scan
from voxloom.segmentation.tiles import cut_tiles
from voxloom.voxel import voxel_pool

_TILE_POINTS = 250_000
_POOL_POINTS = 2_000_000  # whose features are kept
_DRAWS_PER_TILE = 50
_STRETCH, _TILT = 0.12, 0.02
_THINNING = 0.6  # the least share of a tile's points that is kept
_SHIFT, _DROP = 0.1, 0.35  # of a column of features
_BLIND = 0.2  # the share of crops that go without colour, intensity and returns


@dataclass(frozen=True)
class _Tile:
    points: torch.Tensor
    features: torch.Tensor
    targets: torch.Tensor  # each point's place in the list of classes, or -1
    centers: np.ndarray  # the labelled rows outside the margin
    points_per_voxel: float


class Crops:
    """A source of training examples.

    Features cost more than crops, so crops come from a bounded pool of described tiles. The tiles join
    it in turn, again and again, each time moved and thinned in another way.
    """

    def __init__(self, scans: Sequence[Scan], settings: Settings, seed: int, device: torch.device) -> None:
        self._settings, self._device, self._random = settings, device, np.random.default_rng(seed)
        places = [
            (scan, rows, centers)
            for scan in scans
            for rows, core in cut_tiles(scan.points, scan.points, MARGIN * scan.size, _TILE_POINTS)
            if len(centers := core[scan.labels[core] != 0])
        ]
        self._places = cycle([places[number] for number in self._random.permutation(len(places))])
        self._pool: deque[_Tile] = deque()
        self._draws = 0
        while len(self._pool) < len(places) and self._pooled() < _POOL_POINTS:
            self._pool.append(self._describe(*next(self._places)))

    def _pooled(self) -> int:
        return sum(len(tile.points) for tile in self._pool)

    def _describe(self, scan: Scan, rows: np.ndarray, centers: np.ndarray) -> _Tile:
        kept = self._random.random(len(rows)) < self._random.uniform(_THINNING, 1)
        central = np.isin(rows, centers)
        kept[central.argmax()] = True
        rows = rows[kept]
        points = self._moved(scan.local(scan.points[rows], rows, self._device), 0)
        codes = scan.labels[rows]
        targets = np.where(codes != 0, np.searchsorted(self._settings.classes, codes), -1)
        return _Tile(
            points,
            torch.cat([*scan.features(rows, points, self._settings.inputs)], 1),
            torch.from_numpy(targets).to(self._device),
            np.flatnonzero(central[kept]),
            len(points) / len(voxel_pool(points, None, 1.0).points),
        )

    def sample(self) -> torch.Tensor:
        """Return the features of some points from all over the pool."""
        return torch.cat([tile.features[:: len(self._pool)] for tile in self._pool])

    def draw(
        self, voxels: int, standardized: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the points, features and targets of a round patch of about this many voxels."""
        self._draws += 1
        if self._draws % _DRAWS_PER_TILE == 0:
            while self._pooled() >= _POOL_POINTS:
                self._pool.popleft()
            self._pool.append(self._describe(*next(self._places)))
        shares = np.array([len(tile.centers) for tile in self._pool])
        tile = self._pool[self._random.choice(len(shares), p=shares / shares.sum())]
        offsets = tile.points - tile.points[self._random.choice(tile.centers)]
        count = min(len(offsets), round(voxels * tile.points_per_voxel))
        distances = offsets[:, 0].square() + offsets[:, 1].square()
        rows = (distances <= distances.kthvalue(count).values).nonzero()[:, 0]
        features = self._disturbed(standardized(tile.features.index_select(0, rows)))
        return self._moved(offsets[rows], _TILT), features, tile.targets[rows]

    def _moved(self, points: torch.Tensor, tilt: float) -> torch.Tensor:
        """Turn about z, mirror, stretch, tilt, and shift against the grids."""
        random = self._random
        angle = random.uniform(0, math.tau)
        matrix = np.array([[math.cos(angle), math.sin(angle), 0], [-math.sin(angle), math.cos(angle), 0], [0, 0, 1]])
        matrix *= np.exp(random.uniform(-_STRETCH, _STRETCH, 3)) * (random.choice([-1, 1]), 1, 1)
        matrix[:2, 2] = random.normal(0, tilt, 2)
        # Spelled out, since a product of matrices may be rounded to TF32.
        x, y, z, shift = points.new_tensor(np.array([*matrix, random.uniform(0, PERIOD, 3)]))
        return points[:, :1] * x + points[:, 1:2] * y + points[:, 2:] * z + shift

    def _disturbed(self, features: torch.Tensor) -> torch.Tensor:
        """Shift and drop whole columns, so that the network leans on none of them."""
        random, width = self._random, features.shape[1]
        gain, shift = (random.random(width) >= _DROP) / (1 - _DROP), random.normal(0, _SHIFT, width)
        gain[SHAPE_FEATURES:] = random.random() >= _BLIND
        shift, gain = features.new_tensor(np.array([shift, gain]))
        return torch.addcmul(shift, features, gain)
