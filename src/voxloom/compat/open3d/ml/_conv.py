"""Open3D's convolutions over neighbour lists, and the operators on such lists, for any framework.

An importance of length 0 stands for ones. Only filters and features have gradients.
"""

from typing import Any, NamedTuple

import numpy as np

from voxloom.frameworks import Array, Op, Spec, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES, compute_dtype
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array
from voxloom.frameworks.lookup import find_framework
from voxloom.runtime.buffers import cast, full
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse import csr, csr_blocks

_SUMMING_SCRATCH = 64 << 20


class InvertedNeighbors(NamedTuple):
    neighbors_index: Array
    neighbors_row_splits: Array
    neighbors_attributes: Array


class Convolution(NamedTuple):
    """A checked call. The weight is (K, Cin, Cout), and `shape` is that of the caller's filters."""

    caller: str
    x: Array
    weight: Array
    shape: tuple[int, ...]
    scratch: int

    @classmethod
    def of(cls, caller: str, filters: Array, features: Array, max_temp_mem_MB: int) -> "Convolution":
        x, weight = csr.checked_operands(caller, features, filters, None)
        least = csr_blocks.least_scratch(weight.shape, framework_of(x).dtype(x))
        scratch = as_integer(caller, "max_temp_mem_MB", max_temp_mem_MB, 0, 2**40) << 20
        return cls(caller, x, weight, tuple(filters.shape), max(scratch, least))

    def indices(self, **arrays: Array) -> list[Array]:
        for name, array in arrays.items():
            framework = common_framework(self.caller, **{name: array}, inp_features=self.x)
            check_array(self.caller, name, framework, array, ("n",), csr.INDEX_TYPES)
        return list(arrays.values())

    def scale(self, name: str, array: Array) -> Array:
        if array is None or tuple(getattr(array, "shape", ())) == (0,):  # whatever its type and device
            return None
        framework = common_framework(self.caller, inp_features=self.x, **{name: array})
        check_array(self.caller, name, framework, array, ("n",), FLOAT_TYPES)
        return csr.as_scale(array, self.x)

    def graph(self, index: Array, kernel_index: Array, importance: Array, splits: Array) -> csr.WeightedCSR:
        lists = self.indices(neighbors_row_splits=splits, neighbors_index=index, neighbors_kernel_index=kernel_index)
        return csr.WeightedCSR.of(*lists, self.scale("neighbors_importance", importance))

    def by_output(self, graph: csr.WeightedCSR, inp_importance: Array, normalize: bool) -> csr.WeightedCSR:
        """Add the scales of a convolution, which normalises each output."""
        graph = graph._replace(input_scale=self.scale("inp_importance", inp_importance))
        return csr.normalized(self.caller, graph, self.x, self.scratch) if normalize else graph

    def by_input(
        self, graph: csr.WeightedCSR, out_importance: Array, sums: Array, splits: Array, normalize: bool
    ) -> csr.WeightedCSR:
        """Add the scales of a transposed convolution, which normalises each input."""
        graph = graph._replace(output_scale=self.scale("out_importance", out_importance))
        if not normalize:
            return graph
        arrays = *self.indices(inp_neighbors_row_splits=splits), self.scale("inp_neighbors_importance_sum", sums)
        constant = framework_of(self.x).stop_gradient(self.x)
        return graph._replace(input_total=_input_totals(constant, *arrays, caller=self.caller)[0])

    def apply(self, graph: csr.WeightedCSR) -> Array:
        return csr.convolve(self.caller, self.x, self.weight, graph, self.scratch)

    def filter_gradient(self, graph: csr.WeightedCSR, gradient: Array) -> Array:
        framework = common_framework(self.caller, out_features_gradient=gradient, inp_features=self.x)
        check_array(self.caller, "out_features_gradient", framework, gradient, ("M", self.shape[-1]), FLOAT_TYPES)
        gradient = framework.astype(gradient, framework.dtype(self.x))
        flat = csr.weight_gradient(self.caller, self.x, gradient, graph, self.scratch, self.weight.shape[0])
        return framework.reshape(flat, self.shape)


def sparse_conv(
    filters: Array,
    inp_features: Array,
    inp_importance: Array,
    neighbors_index: Array,
    neighbors_kernel_index: Array,
    neighbors_importance: Array,
    neighbors_row_splits: Array,
    normalize: bool = False,
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
) -> Array:
    """y[i] = Σ inp_importance[j] · neighbors_importance[e] · inp_features[j] @ filters[k], over the edges e of i.

    `normalize` divides by the sum of the row's `neighbors_importance`. `allow_tf32` is ignored: PyTorch's own
    setting decides.
    """
    call = Convolution.of("sparse_conv", filters, inp_features, max_temp_mem_MB)
    graph = call.graph(neighbors_index, neighbors_kernel_index, neighbors_importance, neighbors_row_splits)
    return call.apply(call.by_output(graph, inp_importance, normalize))


def sparse_conv_backprop_filter(
    filters: Array,
    inp_features: Array,
    inp_importance: Array,
    neighbors_index: Array,
    neighbors_kernel_index: Array,
    neighbors_importance: Array,
    neighbors_row_splits: Array,
    out_features_gradient: Array,
    normalize: bool = False,
    max_temp_mem_MB: int = 64,
) -> Array:
    """The gradient of `sparse_conv` in its filters."""
    call = Convolution.of("sparse_conv_backprop_filter", filters, inp_features, max_temp_mem_MB)
    graph = call.graph(neighbors_index, neighbors_kernel_index, neighbors_importance, neighbors_row_splits)
    return call.filter_gradient(call.by_output(graph, inp_importance, normalize), out_features_gradient)


def sparse_conv_transpose(
    filters: Array,
    out_importance: Array,
    inp_features: Array,
    inp_neighbors_index: Array,
    inp_neighbors_importance_sum: Array,
    inp_neighbors_row_splits: Array,
    neighbors_index: Array,
    neighbors_kernel_index: Array,
    neighbors_importance: Array,
    neighbors_row_splits: Array,
    normalize: bool = False,
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
) -> Array:
    """y[i] = out_importance[i] · Σ neighbors_importance[e] · inp_features[j] @ filters[k], over the edges e of i.

    `normalize` divides each input by its `inp_neighbors_importance_sum`, or if that is empty by the length of its row
    in `inp_neighbors_row_splits`. `inp_neighbors_index` and `allow_tf32` are ignored.
    """
    call = Convolution.of("sparse_conv_transpose", filters, inp_features, max_temp_mem_MB)
    graph = call.graph(neighbors_index, neighbors_kernel_index, neighbors_importance, neighbors_row_splits)
    totals = inp_neighbors_importance_sum, inp_neighbors_row_splits
    return call.apply(call.by_input(graph, out_importance, *totals, normalize))


def sparse_conv_transpose_backprop_filter(
    filters: Array,
    out_importance: Array,
    inp_features: Array,
    inp_neighbors_importance_sum: Array,
    inp_neighbors_row_splits: Array,
    neighbors_index: Array,
    neighbors_kernel_index: Array,
    neighbors_importance: Array,
    neighbors_row_splits: Array,
    out_features_gradient: Array,
    normalize: bool = False,
    max_temp_mem_MB: int = 64,
) -> Array:
    """The gradient of `sparse_conv_transpose` in its filters."""
    call = Convolution.of("sparse_conv_transpose_backprop_filter", filters, inp_features, max_temp_mem_MB)
    graph = call.graph(neighbors_index, neighbors_kernel_index, neighbors_importance, neighbors_row_splits)
    totals = inp_neighbors_importance_sum, inp_neighbors_row_splits
    return call.filter_gradient(call.by_input(graph, out_importance, *totals, normalize), out_features_gradient)


def invert_neighbors_list(
    num_points: Any, inp_neighbors_index: Array, inp_neighbors_row_splits: Array, inp_neighbors_attributes: Array
) -> InvertedNeighbors:
    """For each of `num_points` points, the rows that name it, ascending. Attributes follow their edges."""
    caller, index, attributes = "invert_neighbors_list", inp_neighbors_index, inp_neighbors_attributes
    lists = {"inp_neighbors_index": index, "inp_neighbors_row_splits": inp_neighbors_row_splits}
    framework = common_framework(caller, **lists)
    common_framework(caller, inp_neighbors_attributes=attributes)
    _check_list_shapes(caller, index, inp_neighbors_row_splits, attributes)
    for name, array in lists.items():
        check_array(caller, name, framework, array, ("n",), csr.INDEX_TYPES)
    if find_framework(num_points) is framework and framework.device(num_points) == framework.device(index):
        count = framework.reshape(num_points, (1,))
    else:
        count = framework.from_buffer(np.array([as_integer(caller, "num_points", num_points, 0, MAX_ROWS)]), index)
    payload = index if attributes.shape[0] == 0 else attributes  # the operator always moves something
    common_framework(caller, inp_neighbors_index=index, inp_neighbors_attributes=payload)
    splits, rows, moved = _invert(inp_neighbors_row_splits, index, count, payload)
    return InvertedNeighbors(rows, splits, attributes if attributes.shape[0] == 0 else moved)


def _check_list_shapes(caller: str, *arrays: Array) -> None:
    index, splits, attributes = (tuple(array.shape) for array in arrays)
    ranks_fit = len(index) == len(splits) == 1 and len(attributes) > 0
    if not ranks_fit or (index[0] is not None and attributes[0] not in (None, 0, index[0])):
        raise ValueError(
            f"{caller}: invalid shapes {index}, {splits} and {attributes} of the index, row splits and attributes. "
            "Pass two vectors, and attributes with a row for each edge, or no rows."
        )


def reduce_subarrays_sum(values: Array, row_splits: Array) -> Array:
    """The sum of each row of a vector. No values give no sums, so that an empty importance stays empty."""
    caller = "reduce_subarrays_sum"
    framework = common_framework(caller, values=values, row_splits=row_splits)
    check_array(caller, "values", framework, values, ("E",), (*FLOAT_TYPES, "int32", "int64"))
    check_array(caller, "row_splits", framework, row_splits, ("M + 1",), csr.INDEX_TYPES)
    return _row_sums(values, row_splits)[0]


def _input_totals_forward(x: Buffer, splits: Buffer, sums: Buffer, *, caller: str) -> tuple[Buffer]:
    if sums is None or not len(sums):
        sums = cast(splits[1:] - splits[:-1], "float64" if x.itemsize == 8 else "float32")
        csr_blocks.check_lists(caller, splits, int(splits[-1]) if len(splits) else 0)
    if len(sums) != len(x):
        raise ValueError(
            f"{caller}: there are {len(x)} inputs, but {len(sums)} divisors. To normalise, pass an "
            "inp_neighbors_importance_sum, or else inp_neighbors_row_splits, with a row for each input."
        )
    return (csr_blocks.as_divisors(sums),)


def _input_totals_shapes(x: Spec, splits: Spec, sums: Spec | None, *, caller: str) -> tuple[Spec]:
    return (Spec(x.shape[:1], compute_dtype(x.dtype)),)


def _invert_forward(splits: Buffer, index: Buffer, count: Buffer, payload: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    caller = "invert_neighbors_list"
    source = full((as_integer(caller, "num_points", count.item(), 0, MAX_ROWS), 0), 0, index)
    splits, rows, moved = csr_blocks.reverse_lists(splits, index, source, payload, caller=caller)
    return cast(splits, "int64"), cast(rows, "int64" if index.itemsize == 8 else "int32"), moved


def _invert_shapes(splits: Spec, index: Spec, count: Spec, payload: Spec) -> tuple[Spec, Spec, Spec]:
    return Spec((None,), "int64"), Spec(index.shape, "int64" if index.dtype == "int64" else "int32"), payload


def _row_sums_forward(values: Buffer, splits: Buffer) -> tuple[Buffer]:
    if not len(values):
        return (values + 0,)
    return (csr_blocks.list_sums("reduce_subarrays_sum", values, splits, _SUMMING_SCRATCH),)


def _row_sums_shapes(values: Spec, splits: Spec) -> tuple[Spec]:
    return (Spec((None,), values.dtype),)


_input_totals = Op("open3d_input_totals", _input_totals_forward, _input_totals_shapes, strided=(0,))
_invert = Op("open3d_invert_lists", _invert_forward, _invert_shapes)
_row_sums = Op("open3d_row_sums", _row_sums_forward, _row_sums_shapes)
