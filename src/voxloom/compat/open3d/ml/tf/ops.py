"""Stands in for `open3d.ml.tf.ops`. As there, a list or a NumPy array will do for a tensor, and `name` is optional."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import tensorflow as tf

from voxloom.compat._unsupported import unsupported
from voxloom.compat.open3d.ml import _boxes, _continuous, _conv, _pointnet, _search, _voxel_pooling, _voxels, contrib
from voxloom.frameworks import Array
from voxloom.frameworks.checks import check_choice

__all__ = [
    "ball_query",
    "batch_grid_subsampling",
    "build_spatial_hash_table",
    "continuous_conv",
    "continuous_conv_transpose",
    "fixed_radius_search",
    "furthest_point_sampling",
    "grid_subsampling",
    "invert_neighbors_list",
    "knn_search",
    "nms",
    "radius_search",
    "reduce_subarrays_sum",
    "roi_pool",
    "sparse_conv",
    "sparse_conv_backprop_filter",
    "sparse_conv_transpose",
    "sparse_conv_transpose_backprop_filter",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
    "trilinear_devoxelize",
    "trilinear_devoxelize_grad",
    "voxel_pooling",
    "voxel_pooling_grad",
    "voxelize",
]

_Parameter = inspect.Parameter
_NAME = _Parameter("name", _Parameter.POSITIONAL_OR_KEYWORD, default=None)
_DEBUG = _Parameter("debug", _Parameter.POSITIONAL_OR_KEYWORD, default=False)
_OUTPUT_TYPE = _Parameter("output_type", _Parameter.POSITIONAL_OR_KEYWORD, default=tf.float32)

# These may be tensors too, but plain numbers are better left alone: a tensor would round them to float32.
_NUMBERS = ("voxel_size", "points_range_min", "points_range_max", "num_points", "radius")


class SubsampledBatch(NamedTuple):
    sub_points: Array
    sub_batches: Array


def _translated(name: str, kind: Any, value: Any) -> Any:
    """An argument as the functions for any framework take it. `kind` is its annotation there."""
    if name in ("index_dtype", "output_type"):
        return tf.as_dtype(value).name
    if kind is int and tf.is_tensor(value):
        value = tf.get_static_value(value)
        if value is None:
            raise TypeError(f"{name} is a tensor whose value is unknown while tracing. Pass a Python integer.")
    elif kind is Array and value is not None and name not in _NUMBERS:
        whole = "splits" in name or "index" in name or name == "idx"
        return tf.convert_to_tensor(value, dtype_hint=(tf.int64 if "splits" in name else tf.int32) if whole else None)
    return value


def _operator(function: Callable[..., Any], parameters: list[_Parameter] | None = None) -> Callable[..., Any]:
    parameters = parameters or list(inspect.signature(function).parameters.values())
    signature = inspect.Signature([*parameters, _NAME])

    @wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        with tf.name_scope(given.pop("name", None) or function.__name__):
            return function(**{k: _translated(k, signature.parameters[k].annotation, v) for k, v in given.items()})

    operator.__signature__ = signature  # type: ignore[attr-defined]
    return operator


def _convolution(function: Callable[..., Array], *ignored: _Parameter) -> Callable[..., Array]:
    """Open3D's TensorFlow convolutions have `output_type` as their first option, no `allow_tf32`, and align corners."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "allow_tf32"]
    arrays = [p for p in parameters if p.default is p.empty]
    options = [p.replace(default=True) if p.name == "align_corners" else p for p in parameters[len(arrays) :]]
    defaults = {p.name: p.default for p in options}

    @wraps(function)
    def typed(*, output_type: str = "float32", debug: bool = False, **given: Any) -> Array:
        check_choice(function.__name__, "output_type", output_type, ("float32", "bfloat16", "float64", "float16"))
        if tf.as_dtype(output_type).size > given["inp_features"].dtype.size:  # no sum is rounded to the narrower type
            given = {k: tf.cast(v, output_type) if k in ("filters", "inp_features") else v for k, v in given.items()}
        return tf.cast(function(**defaults | given), output_type)

    return _operator(typed, [*arrays, _OUTPUT_TYPE, *options, *ignored])


@_operator
def three_interpolate_grad(grad_out: Array, idx: Array, weights: Array, M: int) -> Array:
    """Carry the gradient of the result of `three_interpolate` back to its (B, C, M) features."""
    return _pointnet.three_interpolate_grad(grad_out, idx, weights, M)


@_operator
def batch_grid_subsampling(points: Array, batches: Array, dl: Array) -> SubsampledBatch:
    """The mean point of each voxel of edge `dl`, in clouds of the lengths `batches`; and their new lengths."""

    def on_host(points: Array, batches: Array, size: Array) -> tuple[Array, ...]:
        return contrib.subsample_batch(points, batches, sampleDl=size.reshape(-1))

    arrays = [tf.convert_to_tensor(array) for array in (points, batches, dl)]
    thinned, lengths = tf.numpy_function(on_host, arrays, [tf.float32, tf.int32], stateful=False)
    return SubsampledBatch(tf.ensure_shape(thinned, (None, 3)), tf.ensure_shape(lengths, batches.shape))


@_operator
def grid_subsampling(points: Array, dl: Array) -> Array:
    """The mean point of each voxel of edge `dl`."""
    return batch_grid_subsampling(points, tf.shape(points)[:1], dl).sub_points


sparse_conv = _convolution(_conv.sparse_conv)
sparse_conv_backprop_filter = _convolution(_conv.sparse_conv_backprop_filter)
sparse_conv_transpose = _convolution(_conv.sparse_conv_transpose)
sparse_conv_transpose_backprop_filter = _convolution(_conv.sparse_conv_transpose_backprop_filter)
continuous_conv = _convolution(_continuous.continuous_conv)
continuous_conv_transpose = _convolution(_continuous.continuous_conv_transpose, _DEBUG)
invert_neighbors_list = _operator(_conv.invert_neighbors_list)
reduce_subarrays_sum = _operator(_conv.reduce_subarrays_sum)
voxel_pooling = _operator(_voxel_pooling.voxel_pooling)
voxel_pooling_grad = _operator(_voxel_pooling.voxel_pooling_grad)
voxelize = _operator(_voxels.voxelize)
build_spatial_hash_table = _operator(_search.build_spatial_hash_table)
fixed_radius_search = _operator(_search.fixed_radius_search)
knn_search = _operator(_search.knn_search)
radius_search = _operator(_search.radius_search)
three_nn = _operator(_pointnet.three_nn)
three_interpolate = _operator(_pointnet.three_interpolate)
ball_query = _operator(_pointnet.ball_query)
furthest_point_sampling = _operator(_pointnet.furthest_point_sampling)
trilinear_devoxelize = _operator(_pointnet.trilinear_devoxelize)
trilinear_devoxelize_grad = _operator(_pointnet.trilinear_devoxelize_grad)
nms = _operator(_boxes.nms)
roi_pool = _operator(_boxes.roi_pool)
continuous_conv_backprop_filter, continuous_conv_transpose_backprop_filter = (
    unsupported(f"open3d.ml.tf.ops.{name}_backprop_filter", f"Take the gradient of {name} with tf.GradientTape.")
    for name in ("continuous_conv", "continuous_conv_transpose")
)
