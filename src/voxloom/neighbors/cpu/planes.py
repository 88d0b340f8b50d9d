"""The SIMD steps that fit a plane to the points that each lane of a packet takes, in float64."""

from math import inf, nan

from voxloom.neighbors.cpu.lanes import Values, squared_length
from voxloom.neighbors.cpu.packets import LAST_ROW, LIMIT, offsets_to
from voxloom.neighbors.normals import RIDGE, SQUARINGS
from voxloom.neighbors.tree import LEAF, SLOT_VALUES
from voxloom.runtime.tracing import (
    FLOAT64,
    INT64,
    Memory,
    Value,
    Variable,
    loop,
    maximum,
    minimum,
    repeat,
    stack_of,
    traced,
    where,
)

_CHUNK = 128  # candidates whose offsets are held at once
_SUMMED_LANES = 4  # so that their nine sums fit the registers
_SOLVED_LANES = 8
_PRODUCTS = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))

offsets_stack = stack_of(_CHUNK * 3 * LEAF)
sums_stack = stack_of(10 * LEAF)
"""For each lane, the sums of its offsets and of their `_PRODUCTS`, then how many there are."""


@traced
def sum_offsets(packet: Memory, leaves: Memory, found: Memory, count: Value, held: Memory, sums: Memory) -> None:
    """Fill in the sums from `count` candidates."""
    limit, last_row = packet.bits().run(LIMIT, LEAF), packet.bits().run(LAST_ROW, LEAF)
    taken = Variable(packet.bits().constant(0, LEAF))
    sums.fill(0, 9 * LEAF, 0)
    with loop(0, count, _CHUNK) as first:
        end = Variable(count.constant(0))
        with loop(first, minimum(first + _CHUNK, count)) as i:
            point = leaves + found[i]
            offsets = offsets_to(packet, point)
            takes = limit - (last_row >= point.bits()[3 * LEAF]) > minimum(squared_length(offsets), inf).bits()
            for axis in range(3):
                held[end.value + axis * LEAF] = where(takes, offsets[axis], 0)
            taken.value -= takes
            end.value += count.constant(3 * LEAF) & (takes.mask() > 0)
        with loop(0, count.constant(LEAF), _SUMMED_LANES) as lane:
            totals = [Variable(sums.run(lane + i * LEAF, _SUMMED_LANES)) for i in range(9)]
            with loop(lane, end.value, 3 * LEAF) as at:
                offsets = [held.run(at + axis * LEAF, _SUMMED_LANES).to(FLOAT64) for axis in range(3)]
                for total, term in zip(totals, offsets + [offsets[a] * offsets[b] for a, b in _PRODUCTS]):
                    total.value += term
            for j, total in enumerate(totals):
                sums[lane + j * LEAF] = total.value
    sums[9 * LEAF] = taken.value


def _flattest_direction(covariance: Values, squarings: Value) -> list[Value]:
    trace = covariance[0] + covariance[1] + covariance[2]
    xx, yy, zz, xy, xz, yz = (entry * (1 / where(trace > 0, trace, inf)) for entry in covariance)
    xx, yy, zz = xx + RIDGE, yy + RIDGE, zz + RIDGE
    diagonal = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    others = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    power, left = [Variable(entry) for entry in diagonal + others], Variable(squarings)
    with repeat(lambda: left.value > 0):
        xx, yy, zz, xy, xz, yz = (entry.value for entry in power)
        scale = 1 / (xx + yy + zz).square()
        diagonal = xx * xx + xy * xy + xz * xz, xy * xy + yy * yy + yz * yz, xz * xz + yz * yz + zz * zz
        others = xy * (xx + yy) + xz * yz, xz * (xx + zz) + xy * yz, yz * (yy + zz) + xy * xz
        for entry, squared in zip(power, diagonal + others):
            entry.value = squared * scale
        unsettled = power[0].value + power[1].value + power[2].value < 1 - 1e-7  # the rank was not yet one
        left.value = where(unsettled.mask() > 0, left.value - 1, 0)
    xx, yy, zz, xy, xz, yz = (entry.value for entry in power)
    on_x, on_y = (xx > yy) & (xx > zz), yy > zz
    column = [where(on_x, a, where(on_y, b, c)) for a, b, c in ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz))]
    scale = 1 / squared_length(column).call("sqrt")
    return [where(scale < inf, entry * scale, default) for entry, default in zip(column, (0, 0, 1))]


@traced
def solve_planes(sums: Memory) -> None:
    """Replace each lane's first three sums with its unit normal."""
    integer = sums.bits().constant
    with loop(0, integer(LEAF), _SOLVED_LANES) as lane:
        *totals, count = (sums.run(lane + i * LEAF, _SOLVED_LANES) for i in range(10))
        means = [total * (1 / maximum(count, 1)) for total in totals[:3]]
        covariance = [total - means[a] * totals[b] for total, (a, b) in zip(totals[3:], _PRODUCTS)]
        for axis, values in enumerate(_flattest_direction(covariance, integer(SQUARINGS))):
            sums[lane + axis * LEAF] = values


@traced
def write_normals(
    normals: Memory, leaves: Memory, first: Value, last: Value, sums: Memory, viewpoints: Memory, stride: Value
) -> None:
    """Write the normals of some slots of a leaf to their rows, facing `viewpoints[row * stride:]` unless it is NaN."""
    with loop(first, last) as slot:
        lane = slot & LEAF - 1
        point, normal = leaves + ((slot - lane) * SLOT_VALUES + lane), [sums[lane + axis * LEAF] for axis in range(3)]
        row = point.bits()[3 * LEAF].to(INT64)
        x, y, z = (normal[axis] * (viewpoints[row * stride + axis] - point[axis * LEAF]) for axis in range(3))
        sign = where(point[0].equals(point[0]), where(x + y + z < 0, -1.0, 1.0), nan)
        for axis in range(3):
            normals[row * 3 + axis] = normal[axis] * sign
