"""Where a neighbour falls in a continuous convolution's filter, as Ummenhofer et al. (ICLR 2020) define it."""

import math

from voxloom.frameworks import Op, Spec
from voxloom.neighbors.search import list_owners
from voxloom.runtime.buffers import cast, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse.csr_blocks import check_lists

INTERPOLATIONS = {"linear": 8, "linear_border": 8, "nearest_neighbor": 1}
"""The number of taps that each shares a neighbour among."""


def _stretched(ball: Buffer) -> Buffer:
    """From the unit ball to the cube around it, along rays."""
    xp = namespace(ball)
    radius, reach = xp.sqrt((ball * ball).sum(1)), xp.amax(abs(ball), 1)
    return ball * (radius / xp.where(reach > 0, reach, 1))[:, None]


def _equal_volumes(ball: Buffer) -> Buffer:
    """The same by way of a cylinder, so that volumes keep their ratios."""
    xp, (x, y, z) = namespace(ball), ball.T
    across, radius = xp.sqrt(x * x + y * y), xp.sqrt((ball * ball).sum(1))
    polar = 1.25 * z * z > across * across
    out = xp.where(polar, across * xp.sqrt(3 * radius / xp.where(polar, radius + abs(z), 1)), radius)
    along_x = abs(y) <= abs(x)
    major, minor = xp.where(along_x, x, y), xp.where(along_x, y, x)
    side = out * xp.sign(major)
    turned = side * (4 / math.pi) * xp.arctan(minor / xp.where(major == 0, 1, major))
    height = xp.where(polar, radius * xp.sign(z), 1.5 * z)
    return xp.stack([xp.where(along_x, side, turned), xp.where(along_x, turned, side), height], 1)


MAPPINGS = {"ball_to_cube_radial": _stretched, "ball_to_cube_volume_preserving": _equal_volumes, "identity": None}


def _along_axis(place: Buffer, size: int, interpolation: str) -> tuple[Buffer, Buffer]:
    """(E, 1 or 2) cells and their shares, for positions in cells."""
    xp = namespace(place)
    if interpolation == "nearest_neighbor":
        return xp.floor(place + 0.5)[:, None], xp.ones_like(place)[:, None]
    if interpolation == "linear":
        place = place.clip(0, size - 1)
    low = xp.floor(place)
    cells, shares = xp.stack([low, low + 1], 1), xp.stack([1 - (place - low), place - low], 1)
    return cells, xp.where((cells >= 0) & (cells < size), shares, 0)


def _forward(
    outputs: Buffer,
    inputs: Buffer,
    extents: Buffer,
    offset: Buffer,
    splits: Buffer,
    index: Buffer,
    importance: Buffer,
    *,
    caller: str,
    kernel: tuple[int, ...],
    mapping: str,
    interpolation: str,
    align_corners: bool,
    transposed: bool,
) -> tuple[Buffer, Buffer, Buffer, Buffer]:
    xp, splits, index = namespace(inputs), cast(splits, "int64"), cast(index, "int64")
    check_lists(caller, splits, len(index), ("neighbours", index, len(inputs)))
    centres = inputs if transposed else outputs
    if len(splits) != len(outputs) + 1 or len(extents) not in (1, len(centres)) or extents.shape[1] not in (1, 3):
        raise ValueError(
            f"{caller}: there are {len(splits) - 1} lists and extents of shape {tuple(extents.shape)}. Pass a list for "
            f"each of the {len(outputs)} outputs, and 1 or {len(centres)} rows of 1 or 3 extents."
        )
    if importance is not None and len(importance) not in (0, len(index)):
        raise ValueError(f"{caller}: there are {len(importance)} importances. Pass one for each of {len(index)} edges.")
    owners = list_owners(splits, len(index))
    apart = outputs[owners] - inputs[index] if transposed else inputs[index] - outputs[owners]
    unit = apart * (1 / (extents if len(extents) == 1 else extents[index if transposed else owners]))
    if (to_cube := MAPPINGS[mapping]) is not None:
        unit = to_cube(2 * unit) / 2
    taps: Buffer = 0
    shares: Buffer = 1 if importance is None or not len(importance) else importance[:, None, None, None]
    for axis, size in zip((2, 1, 0), kernel):
        along = unit[:, axis]
        place = (along + 0.5) * (size - 1) if align_corners else along * size + offset[axis] + (size - 1) / 2
        cells, parts = _along_axis(place, size, interpolation)
        shape = [len(index), *(cells.shape[1] if other == axis else 1 for other in (2, 1, 0))]
        taps = taps * size + cast(xp.nan_to_num(cells).clip(0, size - 1), "int32").reshape(shape)
        shares = shares * parts.reshape(shape)
    width = INTERPOLATIONS[interpolation]
    repeated = xp.stack([cast(index, "int32")] * width, 1)
    return splits * width, repeated.reshape(-1), taps.reshape(-1), shares.reshape(-1)


def _shapes(
    outputs: Spec,
    inputs: Spec,
    extents: Spec,
    offset: Spec,
    splits: Spec,
    index: Spec,
    importance: Spec | None,
    *,
    caller: str,
    kernel: tuple[int, ...],
    mapping: str,
    interpolation: str,
    align_corners: bool,
    transposed: bool,
) -> tuple[Spec, Spec, Spec, Spec]:
    edges = (None if index.shape[0] is None else index.shape[0] * INTERPOLATIONS[interpolation],)
    return Spec(splits.shape, "int64"), Spec(edges, "int32"), Spec(edges, "int32"), Spec(edges, inputs.dtype)


# Returns lists with an edge for each tap that a neighbour is shared among: their splits, inputs, taps and scales.
filter_taps = Op("open3d_filter_taps", _forward, _shapes)
