"""Open3D's continuous convolutions, for any framework: its sparse ones, with each neighbour shared among taps."""

from typing import Any

from voxloom.compat.open3d.ml._arguments import as_constant
from voxloom.compat.open3d.ml._conv import Convolution
from voxloom.compat.open3d.ml._filter_taps import INTERPOLATIONS, MAPPINGS, filter_taps
from voxloom.frameworks import Array, common_framework
from voxloom.frameworks.base import FLOAT_TYPES, compute_dtype
from voxloom.frameworks.checks import check_array, check_choice, check_same_rows
from voxloom.primitives import CSR
from voxloom.sparse import csr


def continuous_conv(
    filters: Array,
    out_positions: Array,
    extents: Array,
    offset: Array,
    inp_positions: Array,
    inp_features: Array,
    inp_importance: Array,
    neighbors_index: Array,
    neighbors_importance: Array,
    neighbors_row_splits: Array,
    align_corners: bool = False,
    coordinate_mapping: str = "ball_to_cube_radial",
    normalize: bool = False,
    interpolation: str = "linear",
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
) -> Array:
    """`sparse_conv`, with `filters` (D, H, W, Cin, Cout) interpolated where each input lies relative to its output.

    `extents` is the filter's size in space: one row, or one for each output, of one size or three.
    """
    call = Convolution.of("continuous_conv", filters, inp_features, max_temp_mem_MB)
    graph = call.graph(neighbors_index, neighbors_index, neighbors_importance, neighbors_row_splits)
    graph = call.by_output(graph, inp_importance, normalize)
    options = {"mapping": coordinate_mapping, "interpolation": interpolation, "align_corners": bool(align_corners)}
    return _apply(call, graph, out_positions, inp_positions, extents, offset, transposed=False, **options)


def continuous_conv_transpose(
    filters: Array,
    out_positions: Array,
    out_importance: Array,
    extents: Array,
    offset: Array,
    inp_positions: Array,
    inp_features: Array,
    inp_neighbors_index: Array,
    inp_neighbors_importance_sum: Array,
    inp_neighbors_row_splits: Array,
    neighbors_index: Array,
    neighbors_importance: Array,
    neighbors_row_splits: Array,
    align_corners: bool = False,
    coordinate_mapping: str = "ball_to_cube_radial",
    normalize: bool = False,
    interpolation: str = "linear",
    max_temp_mem_MB: int = 64,
    allow_tf32: bool = False,
) -> Array:
    """The same for `sparse_conv_transpose`: the filter is centred on each input, and `extents` go with the inputs."""
    call = Convolution.of("continuous_conv_transpose", filters, inp_features, max_temp_mem_MB)
    graph = call.graph(neighbors_index, neighbors_index, neighbors_importance, neighbors_row_splits)
    graph = call.by_input(graph, out_importance, inp_neighbors_importance_sum, inp_neighbors_row_splits, normalize)
    options = {"mapping": coordinate_mapping, "interpolation": interpolation, "align_corners": bool(align_corners)}
    return _apply(call, graph, out_positions, inp_positions, extents, offset, transposed=True, **options)


def _apply(
    call: Convolution,
    graph: csr.WeightedCSR,
    outputs: Array,
    inputs: Array,
    extents: Array,
    offset: Array,
    **options: Any,
) -> Array:
    """Convolve over a graph whose taps have yet to be found."""
    caller = call.caller
    framework = common_framework(caller, inp_features=call.x, out_positions=outputs, inp_positions=inputs)
    check_choice(caller, "coordinate_mapping", options["mapping"], tuple(MAPPINGS))
    check_choice(caller, "interpolation", options["interpolation"], tuple(INTERPOLATIONS))
    if len(call.shape) != 5:
        raise ValueError(f"{caller}: filters has shape {call.shape}. Pass (depth, height, width, Cin, Cout).")
    dtype = compute_dtype(framework.dtype(inputs))

    def constant(name: str, array: Array, *shape: int | str) -> Array:
        array = as_constant(caller, name, framework, array, call.x, dtype)
        check_array(caller, name, framework, array, shape, FLOAT_TYPES)
        return array

    geometry = [constant("out_positions", outputs, "M", 3), constant("inp_positions", inputs, "N", 3)]
    geometry += [constant("extents", extents, "n", "axes"), constant("offset", offset, 3)]
    check_same_rows(caller, "inp_features", call.x, "inp_positions", inputs)
    importance = None if graph.edge_scale is None else framework.astype(graph.edge_scale, dtype)
    lists = *graph.csr[:2], importance
    splits, indices, taps, shares = filter_taps(*geometry, *lists, caller=caller, kernel=call.shape[:3], **options)
    whole = options["interpolation"] == "nearest_neighbor"  # edges without scales take a faster path
    scales = graph.edge_scale if whole else csr.as_scale(shares, call.x)
    return call.apply(graph._replace(csr=CSR(splits, indices), taps=taps, edge_scale=scales))
