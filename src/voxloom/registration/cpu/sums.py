"""Summing a cost over matched pairs."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from voxloom.registration.costs import SLOTS
from voxloom.registration.cpu.formulas import Vector, pair_sums, plus, rotated, row, unpack_pose
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel

_BLOCK = 1024  # rows per partial sum, which fixes the order of summation


def sum_pairs(
    source: np.ndarray,
    target: np.ndarray,
    matches: np.ndarray,
    source_normals: np.ndarray | None,
    target_normals: np.ndarray | None,
    source_shading: np.ndarray | None,
    target_shading: np.ndarray | None,
    *,
    method: int,
    kind: int,
    pose: tuple[float, ...],
    pivot: Vector,
    settings: tuple[float, ...],
    stride: int,
) -> tuple[np.ndarray]:
    partial = np.zeros((-(-len(source) // _BLOCK), SLOTS))
    values = np.empty(SLOTS + 2 * -(-len(source) // stride))
    sources = [source[:0] if array is None else array for array in (source, source_normals, source_shading)]
    targets = [target[:0] if array is None else array for array in (target, target_normals, target_shading)]
    options = method, kind, pose, pivot, settings, stride
    parallel(_sum_pairs, len(partial), *sources, *targets, matches, *options, partial, values[SLOTS:], grain=2)
    partial.sum(0, out=values[:SLOTS])
    return (values,)


@intrinsic
def _add_to_row(_: Any, array: Any, index: Any, values: Any) -> Any:
    """array[index] += values, for a tuple. Numba's own loop over one takes a jump per item."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        first = builder.gep(data, [builder.mul(args[1], args[1].type(len(values)))])
        for slot in range(len(values)):
            at = builder.gep(first, [args[1].type(slot)])
            builder.store(builder.fadd(builder.load(at), builder.extract_value(args[2], slot)), at)

    return types.void(array, types.intp, values), codegen


@cpu_kernel
def _sum_pairs(
    start: int,
    stop: int,
    source: np.ndarray,
    source_normals: np.ndarray,
    source_shading: np.ndarray,
    target: np.ndarray,
    target_normals: np.ndarray,
    target_shading: np.ndarray,
    matches: np.ndarray,
    method: int,
    kind: int,
    pose: tuple[float, ...],
    pivot: Vector,
    settings: tuple[float, ...],
    stride: int,
    partial: np.ndarray,
    errors: np.ndarray,
) -> None:
    rotation, translation = unpack_pose(pose)
    sample = (start * _BLOCK + stride - 1) // stride
    for i in range(start * _BLOCK, min(stop * _BLOCK, len(source))):
        j, error, color_error = np.intp(matches[i]), -1.0, -1.0
        if j >= 0:
            p = plus(translation, 1.0, rotated(rotation, row(source, i)))
            n = m = h = (0.0, 0.0, 0.0)
            contrast = 0.0
            if len(target_normals):
                n = row(target_normals, j)
            if len(source_normals):
                m = rotated(rotation, row(source_normals, i))
            if len(target_shading):
                h, contrast = row(target_shading, j), np.float64(target_shading[j, 3]) - source_shading[i, 3]
            a, d = plus(p, -1.0, pivot), plus(p, -1.0, row(target, j))
            sums, error, color_error = pair_sums(method, kind, settings, a, d, n, m, h, contrast)
            _add_to_row(partial, i // _BLOCK, sums)
        if i == sample * stride:
            errors[2 * sample], errors[2 * sample + 1] = error, color_error
            sample += 1
