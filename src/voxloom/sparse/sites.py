"""Sites: the occupied voxels of a batch of clouds."""

from functools import partial
from typing import Any

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.checks import MAX_ROWS, as_integer, as_integers, check_array, check_same_rows
from voxloom.frameworks.trees import register_tree
from voxloom.sparse import flattening, plans, rows
from voxloom.sparse.kernel_map import KernelMap
from voxloom.sparse.window import Axes, Size, centered_window, make_window

_INDEX_TYPES = ("int64", "int32", "int16", "int8", "uint8", "uint16")  # wider unsigned ones could wrap around


class Sites(plans.SitesBase):
    """The occupied voxels of one or more clouds. It is immutable, and caches every kernel map planned on it.

    Bad sites raise `ValueError`: at once on the CPU, and on a GPU from the first operator at the latest.

    Args:
        coords: (M, D) integer voxel indices, D from 1 to 4, each at most once per cloud. They are copied.
        batch: (M,) the cloud of each row, in any order. Rows of -1 are padding, which no operator reads.
        shape: The size of the grid. Without one the lattice is unbounded, and coords may be negative.
        batch_size: The number of clouds, where the last ones may be empty. By default, one more than the greatest
            of `batch`. Sites made from these keep that number, even if they have no row left in a cloud.

    >>> import numpy as np, voxloom as vl
    >>> vl.Sites(np.array([[-3], [-2], [-1], [0]])).downsample(2).coords.tolist()
    [[-2], [-1], [0]]
    """

    __slots__ = ()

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
        by_default = batch is None and batch_size is None
        self._fill(None, None, shape, 1 if by_default else batch_size, None)._states_clouds = not by_default
        plans.index_and_check(self, framework, coords, batch)
        if self._batch_size is None:
            (self._last_cloud,) = rows.last_cloud(self._batch)

    @property
    def coords(self) -> Array:
        """(M, D) int32: a read-only view in NumPy, and a copy in PyTorch and Paddle, as maps depend on it."""
        return framework_of(self._coords).protected(self._coords)

    @property
    def batch(self) -> Array:
        """(M,) int32: zeros if none was given. It is protected as `coords` is."""
        return framework_of(self._batch).protected(self._batch)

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
        count, ndim = getattr(self._coords, "shape", ("?", "?"))  # frameworks print trees of placeholders
        return f"Sites(rows={count}, ndim={ndim}, shape={self.shape}, batch_size={self.batch_size})"

    def to(self, device: Any, *, non_blocking: bool = False) -> "Sites":
        """These sites and their planned maps, on another PyTorch device. In JAX, use `jax.device_put`."""
        require_torch("to", self._coords)
        if self._coords.new_empty(0, device=device).device == self._coords.device:
            return self
        return flattening.moved(self, lambda array: array.to(device, non_blocking=non_blocking))

    def __reduce__(self) -> tuple[Any, ...]:
        return flattening.unflatten, flattening.flatten(self)[::-1], (None, {"_states_clouds": self._states_clouds})

    @classmethod
    def _unflatten(cls, layout: Any, children: Any) -> "Sites":
        """Load sites that 0.1.0 pickled. Their maps are planned again when they are needed."""
        (shape, batch_size, *_), (coords, batch, *_) = layout, children
        return cls(coords, batch=batch, shape=shape, batch_size=batch_size)

    def find(self, coords: Array, *, batch: Array = None) -> Array:
        """The row of each of some voxels, or -1 where there is no such site. Returns (N,) int64.

        Args:
            coords: (N, D) integer voxel indices, which may repeat.
            batch: (N,) the cloud of each. It may be left out if the sites are those of one cloud.

        >>> import numpy as np, voxloom as vl
        >>> vl.Sites(np.array([[5], [2]])).find(np.array([[2], [3], [5], [2]])).tolist()
        [1, -1, 0, 1]
        """
        framework = common_framework("find", sites=self._coords, coords=coords, batch=batch)
        check_array("find", "coords", framework, coords, ("N", self.ndim), _INDEX_TYPES)
        batch = query_batch("find", self, batch, "coords", coords)
        return framework.astype(plans.find(self, coords, batch, (1,) * self.ndim)[0], "int64")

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
        return plans.generated("downsample", self, window, capacity=capacity).sites

    def subm_map(self, kernel_size: Size, *, dilation: Size = 1) -> KernelMap:
        """The map that `subm_conv` uses."""
        plans.verify(self)
        return KernelMap(self, plans.submanifold(self, centered_window("subm_map", self.ndim, kernel_size, dilation)))

    def conv_map(
        self, kernel_size: Size, *, stride: Size = 1, padding: Size = 0, dilation: Size = 1, onto: Any = None
    ) -> KernelMap:
        """The map that `sparse_conv` and `sparse_pool` use."""
        window = make_window("conv_map", self.ndim, kernel_size, stride, padding, dilation)
        return KernelMap(*plans.strided("conv_map", self, window, onto))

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
        return KernelMap(*plans.transposed("transpose_map", self, window, output_padding, onto))


def require_torch(caller: str, array: Array) -> None:
    name = framework_of(array).name
    if name != "PyTorch":
        raise TypeError(f"{caller}: these are {name} arrays, and only PyTorch's have this method. Convert them first.")


def query_batch(caller: str, sites: Sites, batch: Array, name: str, queries: Array) -> Array:
    """Check the clouds of some queries. Without any, the sites must be those of one cloud."""
    if batch is not None:
        check_array(caller, "batch", framework_of(queries), batch, ("N",), _INDEX_TYPES)
        check_same_rows(caller, "batch", batch, name, queries)
    elif sites.batch_size is None:
        return rows.only_cloud(queries, sites._last_cloud, caller=caller)[0]
    else:
        rows.check_one_cloud(caller, sites.batch_size)
    return batch


register_tree(Sites, flattening.flatten, flattening.rebuild, uncached=partial(flattening.flatten, maps=False))
