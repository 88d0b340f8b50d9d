"""What the network is told about each point. Lengths are in voxels, and z is up.

No feature changes when a cloud is moved, or much when it is turned about z. Stored models depend on
every formula and constant here: a change needs a new format version, with these kept for the old one.
"""

import math
from collections.abc import Iterator

import torch

from voxloom.neighbors import PointIndex
from voxloom.voxel import voxel_pool

FINEST = 0.25
"""The cell size to which clouds are thinned first."""
PERIOD = 64
"""Every grid here and in the network repeats over this distance."""
MARGIN = 48
"""How much context a point is given."""

_SHAPE_CELLS = (1, 2, 4, 8)
_COLUMN_CELLS = (2, 8, 16)
_NEIGHBORS, _REACH = 16, 40
_CHUNK = 1 << 16

SHAPE_FEATURES = 8 * len(_SHAPE_CELLS) + 3 * len(_COLUMN_CELLS)


def describe(points: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield `SHAPE_FEATURES` columns for (N, 3) thinned points, a few at a time."""
    z = points[:, 2:]
    for size in _SHAPE_CELLS:
        cells = voxel_pool(points, None, size)
        shapes = torch.cat([_shape(near, size) for near in _neighborhoods(cells.points, cells.points)])
        yield shapes[cells.inverse, :5]
        yield _soften(z - shapes[cells.inverse, 5:])
    for size in _COLUMN_CELLS:
        columns = voxel_pool(points * points.new_tensor([1, 1, 0]), torch.cat([z, -z], 1), size, reduce="min")
        lowest, highest = columns.features[:, :1], -columns.features[:, 1:]
        # Not the very lowest of the columns around, which may be a stray point or a ditch.
        ground = [near.kthvalue(_NEIGHBORS // 4, 1).values for near in _neighborhoods(columns.points, lowest)]
        yield _soften(z - torch.cat([lowest, highest, torch.cat(ground)], 1)[columns.inverse])


def _neighborhoods(points: torch.Tensor, values: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield (rows, neighbours, C) values around each point, in chunks. A point stands in for missing neighbours."""
    index = PointIndex(points)
    for chunk in points.split(_CHUNK):
        rows = index.knn(chunk, _NEIGHBORS, max_distance=_REACH).indices
        rows = torch.where(rows < 0, rows[:, :1], rows)
        yield values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _shape(near: torch.Tensor, size: float) -> torch.Tensor:
    """Per neighbourhood: three principal spreads, the vertical spread, the slope, and the mean, least and top z."""
    middle = near.mean(1, keepdim=True)
    x, y, z = ((near - middle) / size).permute(2, 0, 1).contiguous()
    xx, yy, zz, xy, xz, yz = ((a * b).mean(1).double() for a, b in ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z)))
    # The covariance's eigenvalues, from the trigonometric solution of its cubic.
    mean = (xx + yy + zz) / 3
    a, b, c = xx - mean, yy - mean, zz - mean
    radius = ((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6 + 1e-18).sqrt()
    determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)
    angle = (determinant / (2 * radius**3)).clamp(-1, 1).acos() / 3
    least, between, most = (mean + 2 * radius * (angle + turn * math.tau / 3).cos() for turn in (1, 2, 0))
    # The squared z of the normal, from the minor's determinant; it fades to 0 where there is no one normal.
    upright = ((xx - least) * (yy - least) - xy * xy) / ((most - least) * (between - least) + 1e-6)
    spreads = (torch.stack([least, between, most, zz], 1).clamp(min=0).sqrt() + 0.01).log()
    heights = [middle[:, 0, 2], near[..., 2].amin(1), near[..., 2].amax(1)]
    return torch.cat([spreads.float(), torch.stack([upright.clamp(0, 1).sqrt().float(), *heights], 1)], 1)


def _soften(heights: torch.Tensor) -> torch.Tensor:
    """Compress heights, so that a kerb and a roof both show."""
    return (10 * heights).asinh_().div_(2)
