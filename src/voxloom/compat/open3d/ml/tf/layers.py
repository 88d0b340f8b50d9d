"""Stands in for `open3d.ml.tf.layers`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from voxloom.compat.open3d.ml._conv_layers import convolve_positions, default_offset, kernel_side
from voxloom.compat.open3d.ml._search import SearchResult
from voxloom.compat.open3d.ml._voxel_pooling import VoxelPoolingResult
from voxloom.compat.open3d.ml.tf import ops
from voxloom.frameworks import Array
from voxloom.frameworks.checks import as_integer

__all__ = ["FixedRadiusSearch", "KNNSearch", "RadiusSearch", "SparseConv", "SparseConvTranspose", "VoxelPooling"]

_serializable = keras.utils.register_keras_serializable("voxloom")


class _Layer(keras.layers.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # mixed precision must not round positions
        self.supports_jit = False  # or Keras would turn XLA on by itself on a GPU
        self._allow_non_tensor_positional_args = True  # as in layer(features, positions, positions, 0.5)

    def build(self, input_shape: Any) -> None:
        """Without this, Keras would trace a call to look for weights."""


def _unpacked(rows: Any, splits: Array = None) -> tuple[Array, Array]:
    return (rows.values, rows.row_splits) if isinstance(rows, tf.RaggedTensor) else (rows, splits)


class _Convolution(_Layer):
    """Holds `kernel`, (K, K, K, Cin, filters) indexed by z, y, x, and `bias`. The first call decides Cin."""

    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int],
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        normalize: bool = False,
        offset: Any = None,
        in_channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        side = kernel_side(type(self).__name__, kernel_size)
        self.filters, self.kernel_size = as_integer(type(self).__name__, "filters", filters, 1), (side,) * 3
        self.activation, self.use_bias, self.normalize = keras.activations.get(activation), use_bias, normalize
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.offset = np.asarray(default_offset(side) if offset is None else offset, np.float32)
        self.in_channels = in_channels

    def build(self, inp_features_shape: Any) -> None:
        self.in_channels = inp_features_shape[-1]
        self.kernel = self.add_weight(
            name="kernel",
            shape=(*self.kernel_size, self.in_channels, self.filters),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
        )
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias", shape=(self.filters,), initializer=self.bias_initializer, regularizer=self.bias_regularizer
            )

    def compute_output_shape(self, inp_features_shape: Any) -> tuple[int | None, ...]:
        return None, self.filters

    def _convolve(self, rows: Sequence[Any], voxel_size: Any, importance: Any, *, transposed: bool) -> Any:
        if len({isinstance(array, tf.RaggedTensor) for array in rows}) > 1:
            raise TypeError(
                f"{type(self).__name__}: only some of the features and positions are RaggedTensors. Pass all or none."
            )
        (features, _), (inputs, input_splits), (outputs, output_splits) = map(_unpacked, rows)
        y, neighbors = convolve_positions(
            tf.cast(self.kernel, self.compute_dtype),
            tf.cast(features, self.compute_dtype),
            inputs,
            outputs,
            voxel_size,
            tf.convert_to_tensor(self.offset),
            _unpacked(importance)[0],
            inp_row_splits=input_splits,
            out_row_splits=output_splits,
            normalize=self.normalize,
            transposed=transposed,
        )
        self.__dict__["nns_inp" if transposed else "nns"] = neighbors  # past Keras, which would try to save it
        y = self.activation(y + tf.cast(self.bias, y.dtype) if self.use_bias else y)
        return y if output_splits is None else tf.RaggedTensor.from_row_splits(y, output_splits, validate=False)


@_serializable
class SparseConv(_Convolution):
    """Convolves features at raw positions. Each input goes to the tap nearest its place relative to the output."""

    def call(
        self,
        inp_features: Any,
        inp_positions: Any,
        out_positions: Any,
        voxel_size: Any,
        inp_importance: Any = None,
        fixed_radius_search_hash_table: Any = None,
    ) -> Any:
        rows = inp_features, inp_positions, out_positions
        return self._convolve(rows, voxel_size, inp_importance, transposed=False)


@_serializable
class SparseConvTranspose(_Convolution):
    """The same with the kernel centred on each input, which it spreads over the outputs."""

    def call(
        self,
        inp_features: Any,
        inp_positions: Any,
        out_positions: Any,
        voxel_size: Any,
        out_importance: Any = None,
        fixed_radius_search_hash_table: Any = None,
    ) -> Any:
        return self._convolve((inp_features, inp_positions, out_positions), voxel_size, out_importance, transposed=True)


@_serializable
class VoxelPooling(_Layer):
    """`voxel_pooling` as a layer, which by default places each voxel at its centre and takes the maximum."""

    def __init__(self, position_fn: str = "center", feature_fn: str = "max", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.position_fn, self.feature_fn = position_fn, feature_fn

    def call(self, positions: Array, features: Array, voxel_size: Any) -> VoxelPoolingResult:
        return ops.voxel_pooling(positions, features, voxel_size, self.position_fn, self.feature_fn)


class _Search(_Layer):
    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        index_dtype: Any = "int32",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.metric, self.ignore_query_point, self.return_distances = metric, ignore_query_point, return_distances
        self.index_dtype = tf.as_dtype(index_dtype)

    def _search(
        self, search: Callable[..., SearchResult], clouds: tuple[Any, Any], extent: Any, *splits: Array, **options: Any
    ) -> SearchResult:
        values, splits = zip(*map(_unpacked, clouds, splits))
        flags = {
            name: getattr(self, name) for name in ("index_dtype", "metric", "ignore_query_point", "return_distances")
        }
        return search(*values, extent, *splits, **flags, **options)


@_serializable
class KNNSearch(_Search):
    """`knn_search` as a layer."""

    def call(
        self, points: Any, queries: Any, k: int, points_row_splits: Array = None, queries_row_splits: Array = None
    ) -> SearchResult:
        return self._search(ops.knn_search, (points, queries), k, points_row_splits, queries_row_splits)


@_serializable
class FixedRadiusSearch(_Search):
    """`fixed_radius_search` as a layer. The hash table and its sizes are accepted, and not needed."""

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        max_hash_table_size: int = 2**25,
        index_dtype: Any = "int32",
        **kwargs: Any,
    ) -> None:
        super().__init__(metric, ignore_query_point, return_distances, index_dtype, **kwargs)
        self.max_hash_table_size = max_hash_table_size

    def call(
        self,
        points: Any,
        queries: Any,
        radius: Any,
        points_row_splits: Array = None,
        queries_row_splits: Array = None,
        hash_table_size_factor: float = 1 / 64,
        hash_table: Any = None,
    ) -> SearchResult:
        return self._search(ops.fixed_radius_search, (points, queries), radius, points_row_splits, queries_row_splits)


@_serializable
class RadiusSearch(_Search):
    """`radius_search` as a layer."""

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        normalize_distances: bool = False,
        index_dtype: Any = "int32",
        **kwargs: Any,
    ) -> None:
        super().__init__(metric, ignore_query_point, return_distances, index_dtype, **kwargs)
        self.normalize_distances = normalize_distances

    def call(
        self, points: Any, queries: Any, radii: Array, points_row_splits: Array = None, queries_row_splits: Array = None
    ) -> SearchResult:
        options = {"normalize_distances": self.normalize_distances}
        return self._search(
            ops.radius_search, (points, queries), radii, points_row_splits, queries_row_splits, **options
        )
