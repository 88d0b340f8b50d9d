"""The derivatives of an overlap, in the caller's own array functions, so that they have derivatives too.

When a box moves, the shared area grows by what its edges sweep inside the other box. An edge that lies on one of the
other's counts half, midway between the derivatives on either side, so equal boxes are a stationary point of their IoU.

Every value here keeps a last axis: of 1, or with an entry per edge.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxloom.boxes.arguments import ROUNDING
from voxloom.frameworks import Array, Call, Op, Spec, framework_of
from voxloom.runtime.buffers import namespace
from voxloom.runtime.dispatch import Buffer


def _cos_sin(angles: Buffer) -> tuple[Buffer]:
    xp = namespace(angles)
    return (xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=-1),)


def _heading_shapes(angles: Spec) -> tuple[Spec]:
    return (Spec((*angles.shape[:-1], 2), angles.dtype),)


def _heading_slope(call: Call) -> Array:
    (heading,) = _heading(*call.inputs)
    return framework_of(heading).concat([-heading[..., 1:], heading[..., :1]], -1)


def _heading_vjp(call: Call, g: Array, needed: Sequence[bool]) -> tuple[Array]:
    return (framework_of(g).sum(g * _heading_slope(call), -1)[..., None],)


def _heading_jvp(call: Call, tangents: Sequence[Array]) -> Array:
    return tangents[0] * _heading_slope(call)


_heading = Op("heading", _cos_sin, _heading_shapes, wrt=(0,), vjp=_heading_vjp, jvp=_heading_jvp)


class _Box(NamedTuple):
    x: Array
    y: Array
    z: Array
    length: Array
    width: Array
    height: Array
    cos: Array
    sin: Array


def _unpacked(boxes: Array) -> _Box:
    boxes = framework_of(boxes).where(abs(boxes) < math.inf, boxes, 0.0)
    (heading,) = _heading(boxes[..., 6:])
    return _Box._make([*[boxes[..., i : i + 1] for i in range(6)], heading[..., :1], heading[..., 1:]])


def _lesser(a: Array, b: Array) -> Array:
    return framework_of(a).where(a < b, a, b)


def _inside(depth: Array, margin: Array) -> Array:
    """1 for an edge or a face that lies this deep inside another, 1/2 on it, and 0 outside."""
    framework = framework_of(depth)
    dtype = framework.dtype(depth)
    return (framework.astype(depth > margin, dtype) + framework.astype(depth >= -margin, dtype)) / 2


def _area_partials(box: _Box, other: _Box, rounding: float) -> list[Array]:
    """The derivatives of the shared area in the x, y, length, width and yaw of `box`."""
    framework = framework_of(box.x)
    dx, dy = box.x - other.x, box.y - other.y
    cos, sin = box.cos * other.cos + box.sin * other.sin, box.sin * other.cos - box.cos * other.sin
    # The front, left, back and right edges, in the other's frame. Each runs from -behind to ahead of its middle.
    normal_x, normal_y = framework.concat([cos, -sin, -cos, sin], -1), framework.concat([sin, cos, -sin, -cos], -1)
    offset = framework.concat([box.length, box.width] * 2, -1) / 2
    ahead = behind = framework.concat([box.width, box.length] * 2, -1) / 2
    share, margin = 1.0, (box.length + box.width + other.length + other.width) * (rounding / 2)
    for middle, direction, half in (
        (dx * other.cos + dy * other.sin + normal_x * offset, -normal_y, other.length / 2),
        (dy * other.cos - dx * other.sin + normal_y * offset, normal_x, other.width / 2),
    ):
        crosses = abs(direction) > rounding
        share = share * framework.where(crosses, 1.0, _inside(half - abs(middle), margin))
        speed, along = framework.where(crosses, abs(direction), 1.0), framework.where(direction < 0, -middle, middle)
        ahead = framework.where(crosses, _lesser((half - along) / speed, ahead), ahead)
        behind = framework.where(crosses, _lesser((half + along) / speed, behind), behind)
    lengths = framework.where(ahead + behind > 0, (ahead + behind) * share, 0.0)
    front, left, back, right = [lengths[..., i : i + 1] for i in range(4)]
    return [
        (front - back) * box.cos - (left - right) * box.sin,
        (front - back) * box.sin + (left - right) * box.cos,
        (front + back) / 2,
        (left + right) / 2,
        framework.sum(lengths * (behind - ahead), -1)[..., None] / 2,
    ]


def overlap_partials(boxes: Array, others: Array, area: Array, *, bev: bool, iou: bool) -> Array:
    """(..., 7): the derivatives of an overlap or IoU in `boxes`, given the (..., 1) area shared with `others`."""
    framework, box, other = framework_of(boxes), _unpacked(boxes), _unpacked(others)
    rounding = ROUNDING[8 if framework.dtype(boxes) == "float64" else 4]
    by_x, by_y, by_length, by_width, by_yaw = _area_partials(box, other, rounding)
    if bev:
        box, other, height = box._replace(height=1.0), other._replace(height=1.0), 1.0
        by_z = by_height = area * 0
    else:
        rise, spare = box.z - other.z, (other.height - box.height) / 2
        height = _lesser((box.height + other.height) / 2 - abs(rise), _lesser(box.height, other.height))
        margin = (box.height + other.height) * (rounding / 2)
        top, bottom = _inside(spare - rise, margin), _inside(spare + rise, margin)
        by_z, by_height = area * (top - bottom), area * (top + bottom) / 2
    shared = area * height
    meet = shared > 0
    partials = [by_x * height, by_y * height, by_z, by_length * height, by_width * height, by_height, by_yaw * height]
    if iou:  # with V the sum of the two volumes, d(I / (V - I)) = (V dI - I dV) / (V - I)²
        volume = box.length * box.width * box.height
        total = volume + other.length * other.width * other.height
        union = framework.where(meet, total - shared, 1.0)
        growth = {3: box.width * box.height, 4: box.length * box.height, 5: 0.0 if bev else box.length * box.width}
        gain, ratio = total / union, shared / union
        partials = [(gain * partial - ratio * growth.get(i, 0.0)) / union for i, partial in enumerate(partials)]
    return framework.where(meet, framework.concat(partials, -1), 0.0)
