"""Sites: the occupied voxels of a batch of clouds."""

from functools import partial
from typing import Any

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.checks import MAX_ROWS, as_integer, as_integers, check_array, check_same_rows
from voxloom.frameworks.eager import launches_eagerly
from voxloom.frameworks.trees import register_tree
from voxloom.sparse import planners, unindexed
from voxloom.sparse.kernel_map import KernelMap
from voxloom.sparse.map_cache import MapCache
from voxloom.sparse.window import Axes, Size, centered_window, make_window

_INDEX_TYPES = ("int64", "int32", "int16", "int8", "uint8", "uint16")  # wider unsigned ones could wrap around


class Sites(MapCache):
    """The occupied voxels of one or more clouds. It is immutable, and caches every kernel map planned on it.

    Bad sites raise `ValueError`: at once on the CPU, and on a GPU from the first operator at the latest.

    Args:
        coords: (M, D) integer voxel indices, D from 1 to 4, each at most once per cloud. They are copied.
        batch: (M,) the cloud of each row, in any order. Rows of -1 are padding, which no operator reads.
        shape: The size of the grid. Without one the lattice is unbounded, and coords may be negative.
        batch_size: The number of clouds, where the last ones may be empty.

    >>> import numpy as np, voxloom as vl
    >>> vl.Sites(np.array([[-3], [-2], [-1], [0]])).downsample(2).coords.tolist()
    [[-2], [-1], [0]]
    """

    def __init__(
        self, coords: Array, *, batch: Array = None, shape: Size | None = None, batch_size: int | None = None
    ) -> None:
        framework = common_framework("Sites", coords=coords, batch=batch)
        check_array("Sites", "coords", framework, coords, ("M", "D"), _INDEX_TYPES)
        if not 1 <= coords.shape[1] <= 4:
            raise ValueError(f"Sites: coords has shape {tuple(coords.shape)}. Pass 1 to 4 columns, one per axis.")
        if batch is not None:
            check_array("Sites", "batch", framework, batch, ("M",), _INDEX_TYPES)
            check_same_rows("Sites", "batch", batch, "coords", coords)
        if shape is not None:
            shape = as_integers("Sites", "shape", shape, coords.shape[1], 1)
        if batch_size is not None:
            batch_size = as_integer("Sites", "batch_size", batch_size, 0)
        elif batch is None:
            batch_size = 1
        narrow = framework.dtype(coords) == "int32" and (batch is None or framework.dtype(batch) == "int32")
        if narrow and launches_eagerly(coords) and (begun := planners.start_indexing(coords, batch, shape, batch_size)):
            self._fill(begun[0], shape, batch_size, padded=False)._pending = begun[1]
            return
        coords, batch = (
            array if array is None or framework.dtype(array) == "int32" else framework.astype(array, "int64")
            for array in (coords, batch)
        )
        if framework.needs_sizes(coords, batch):
            checked = unindexed.check_sites(coords, batch, shape=shape, batch_size=batch_size)
            self._fill((None, *checked), shape, batch_size, padded=True)
            return
        *arrays, padding = planners.index_sites(coords, batch, shape=shape, batch_size=batch_size)
        self._fill(arrays, shape, batch_size, padded=type(padding.shape[0]) is not int or padding.shape[0] > 0)

    @property
    def coords(self) -> Array:
        """(M, D) int32. Do not edit it."""
        return self._coords

    @property
    def batch(self) -> Array:
        """(M,) int32: zeros if none was given. Do not edit it."""
        return self._batch

    @property
    def shape(self) -> Axes | None:
        return self._shape

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def ndim(self) -> int:
        return self._coords.shape[1]

    def __len__(self) -> int:
        return self._coords.shape[0]

    def __repr__(self) -> str:
        rows, ndim = getattr(self.coords, "shape", ("?", "?"))  # frameworks print trees of placeholders
        return f"Sites(rows={rows}, ndim={ndim}, shape={self.shape}, batch_size={self.batch_size})"

    def to(self, device: Any, *, non_blocking: bool = False) -> "Sites":
        """These sites and their planned maps, on another PyTorch device. In JAX, use `jax.device_put`."""
        require_torch("to", self.coords)
        if self.coords.new_empty(0, device=device).device == self.coords.device:
            return self
        return self._map(lambda array: array.to(device, non_blocking=non_blocking))

    def downsample(
        self,
        kernel_size: Size = 2,
        *,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        capacity: int | None = None,
    ) -> "Sites":
        """Plan a strided convolution or pool now, and return the sites that it will produce.

        The stride defaults to the kernel's size. With a `capacity`, the result is padded to that many
        rows, and so is the output of every later operator with this geometry.
        """
        stride = kernel_size if stride is None else stride
        window = make_window("downsample", self.ndim, kernel_size, stride, padding, dilation)
        if capacity is not None:
            capacity = as_integer("downsample", "capacity", capacity, 0, MAX_ROWS)
        return self._plan_generated("downsample", window, None, capacity)[0]

    def subm_map(self, kernel_size: Size, *, dilation: Size = 1) -> KernelMap:
        """The map that `subm_conv` uses."""
        self._verify()
        return KernelMap(self, self._plan_submanifold(centered_window("subm_map", self.ndim, kernel_size, dilation)))

    def conv_map(
        self, kernel_size: Size, *, stride: Size = 1, padding: Size = 0, dilation: Size = 1, onto: Any = None
    ) -> KernelMap:
        """The map that `sparse_conv` and `sparse_pool` use."""
        window = make_window("conv_map", self.ndim, kernel_size, stride, padding, dilation)
        return KernelMap(*self._plan("conv_map", window, onto))

    def transpose_map(
        self,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        dilation: Size = 1,
        onto: Any = None,
    ) -> KernelMap:
        """The map that `sparse_conv_transpose` uses."""
        window = make_window("transpose_map", self.ndim, kernel_size, stride, padding, dilation)
        return KernelMap(*self._plan_transposed("transpose_map", window, output_padding, onto))


def require_torch(caller: str, array: Array) -> None:
    name = framework_of(array).name
    if name != "PyTorch":
        raise TypeError(f"{caller}: these are {name} arrays, and only PyTorch's have this method. Convert them first.")


register_tree(
    Sites, Sites._flatten, partial(Sites._unflatten, rebuilt=True), uncached=partial(Sites._flatten, maps=False)
)
