"""`torch.ops.voxloom_v1`: the operators that saved programs call, and so a stored format.

A schema here never changes, and neither does what it means. Each now runs the `Op` of its name. If that `Op` changes,
adapt the call here; if programs need another signature, start `voxloom_v2` and keep these.

A graph is the same for every device. An `index` and a `schedule` are opaque: the device that runs the program fills
them with its own layouts, which are never saved.
"""

from collections.abc import Sequence
from typing import Any

import torch

import voxloom.segments
import voxloom.sparse
import voxloom.voxel  # noqa: F401 (the three define the operators)
from voxloom.frameworks import Array, Op, framework_of
from voxloom.frameworks.op import OPS
from voxloom.frameworks.torch.kernels import run, run_apart
from voxloom.frameworks.torch.library import as_options
from voxloom.runtime.torch_internals import trace_as_nonzero
from voxloom.runtime.versions import require_version

require_version("torch", "voxloom.export", "2.11")

NAMESPACE = "voxloom_v1"

_SITES = "Tensor coords, Tensor batch, Tensor? index"
_WINDOW = "int[] kernel_shape, int[] stride, int[] padding, int[] dilation"
_GRID = "float[] size, float[] origin, int[]? shape, float[]? upper, bool reciprocal, bool reverse_axes"
_LISTS = "Tensor? splits, Tensor columns"

# Each operator's arguments, and its number of results.
SCHEMAS = {
    "index_sites": ("Tensor coords, Tensor? batch, *, int[]? shape, int? batch_size, bool keep_index", 3),
    "plan_submanifold": (f"{_SITES}, *, {_WINDOW}", 1),
    "plan_onto": (f"{_SITES}, Tensor target_coords, Tensor target_batch, Tensor? target_index, *, {_WINDOW}", 1),
    "plan_generated": (f"{_SITES}, *, {_WINDOW}, bool transposed, int[]? shape, int? capacity", 4),
    "find_sites": (f"{_SITES}, Tensor queries, Tensor? query_batch, *, int[] kernel_shape", 1),
    "reverse_taps": ("Tensor table, Tensor source", 1),
    "schedule_taps": ("Tensor table, *, bool lean", 1),
    "transpose_csr": ("Tensor columns, Tensor? splits, Tensor source", 3),
    "fused_conv": (
        "Tensor x, Tensor weight, Tensor table, Tensor? schedule, Tensor? bias, Tensor? mean, Tensor? variance, "
        "Tensor? scale, Tensor? shift, Tensor? residual, *, int groups, bool mirror, float eps, bool relu",
        1,
    ),
    "spmm": (f"Tensor x, Tensor? weights, {_LISTS}, Tensor? edge_ids, Tensor? row_counts, Tensor? column_counts", 1),
    "segment_max": (f"Tensor x, {_LISTS}, *, bool smallest, bool winners", 2),
    "group_rows": ("Tensor index, *, str caller, SymInt? count, int lowest", 4),
    "segment_softmax": ("Tensor x, Tensor splits, Tensor order, Tensor owners, Tensor counts", 1),
    "last_cloud": ("Tensor batch", 1),
    "only_cloud": ("Tensor queries, Tensor last_cloud, *, str caller", 1),
    "clouds": ("Tensor batch, Tensor? last_cloud, *, int? batch_size", 1),
    "dense_cells": ("Tensor coords, Tensor batch, Tensor? last_cloud, *, int[] shape, int? batch_size", 2),
    "occupied_cells": ("Tensor dense", 4),
    "true_rows": ("Tensor mask", 1),
    "matched_rows": ("Tensor table, Tensor batch, Tensor other_batch, *, str caller", 1),
    "lowest_corners": ("Tensor points, *, float[] voxel_size, float[] origin", 2),
    "corner_weights": ("Tensor table, Tensor fractions, *, str dtype", 2),
    "voxel_mean": ("Tensor points, Tensor? features, Tensor? batch, *, float[] size, float[] origin", 6),
    "group_points": (f"Tensor points, Tensor? batch, *, str caller, bool means, {_GRID}", 7),
    "nearest_to_center": ("Tensor points, Tensor centres, Tensor splits, Tensor order, Tensor inverse", 1),
    "segment_mode": ("Tensor x, Tensor splits, Tensor order, Tensor inverse", 1),
    "hard_voxelize": (
        f"Tensor points, Tensor? batch, *, str caller, int max_points, int max_voxels, bool first_seen, {_GRID}",
        5,
    ),
    "fill_slots": ("Tensor x, Tensor slots, Tensor counts, *, int max_points", 1),
}
_SAME_WITHOUT_GRADIENT = {"segment_max_by_value": "segment_max"}

# The sizes that the data decide are one count for all of an operator's results, but for these.
_SPLITS = {("group_points", 0), ("group_rows", 0)}
_OPAQUE = {("plan_generated", 2)}

_library = torch.library.Library(NAMESPACE, "DEF")


def stored_name(name: str) -> str:
    """The name in `NAMESPACE` for a call of an `Op`."""
    name = _SAME_WITHOUT_GRADIENT.get(name, name)
    if name == "batch_norm":
        raise NotImplementedError(
            "A batch norm that takes the statistics of its input cannot be exported. Call module.eval() first."
        )
    if name not in SCHEMAS:
        raise NotImplementedError(
            f"voxloom's operator {name} cannot be exported. Call it outside the module, and pass in its result."
        )
    return name


class _Inference(torch.autograd.Function):
    """Makes a backward pass fail, which would otherwise leave these operators out without a word."""

    @staticmethod
    def forward(ctx: Any, op: Op, options: dict[str, Any], *arrays: Array) -> tuple[Array, ...]:
        return _run(op, arrays, options)

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> None:
        raise NotImplementedError("An exported program has no gradients. Train the module that it was made from.")


def _run(op: Op, arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Array, ...]:
    if op.name == "fused_conv":  # its result is always new, and a GPU would wait for the check
        return run(op, arrays, options)
    if op.name == "schedule_taps" and not framework_of(arrays[0]).uses_triton(arrays[0]):
        return (arrays[0].new_empty(0),)
    return run_apart(op, arrays, options)


def _define(op: Op, arguments: str, outputs: int) -> None:
    has_lists = "[]" in arguments

    def compute(*arrays: Array, **options: Any) -> Any:
        options = as_options(options) if has_lists else options
        if torch.is_grad_enabled() and any(array is not None and array.requires_grad for array in arrays):
            results = _Inference.apply(op, options, *arrays)
        else:
            results = _run(op, arrays, options)
        return results if outputs > 1 else results[0]

    def describe(*arrays: Array, **options: Any) -> Any:
        context, count, results = torch.library.get_ctx(), None, []
        for place, (shape, dtype) in enumerate(op.specs(framework_of(arrays[0]), arrays, as_options(options))):
            if (op.name, place) in _OPAQUE and shape[0] is None:
                shape = (context.new_dynamic_size(),)
            elif any(size is None for size in shape):
                if count is None:  # batch norm asks whether it is 0, and then does the same either way
                    count = trace_as_nonzero(context.new_dynamic_size())
                unknown = count + 1 if (op.name, place) in _SPLITS else count
                shape = tuple(unknown if size is None else size for size in shape)
            results.append(arrays[0].new_empty(shape, dtype=getattr(torch, dtype)))
        return tuple(results) if outputs > 1 else results[0]

    _library.define(f"{op.name}({arguments}) -> ({', '.join(['Tensor'] * outputs)})", tags=torch.Tag.pt2_compliant_tag)
    _library.impl(op.name, compute, "CompositeExplicitAutograd")
    _library.impl(op.name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"{NAMESPACE}::{op.name}", describe, lib=_library)


for _name, _schema in SCHEMAS.items():
    _define(OPS[_name], *_schema)
