"""Sites: the occupied voxels of a batch of clouds, with the kernel maps planned on them."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from voxloom.frameworks import Array, common_framework
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, as_integers, check_array, check_same_rows
from voxloom.primitives import Taps
from voxloom.sparse import planners
from voxloom.sparse.kernel_map import KernelMap
from voxloom.sparse.window import MAX_STEP, Axes, Window, centered_window, make_window

Size = int | Sequence[int]


class Sites:
    """The occupied voxels of one or more clouds. It is immutable, and caches every kernel map planned on it.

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
        check_array("Sites", "coords", framework, coords, ("M", "D"), INTEGER_TYPES)
        if not 1 <= coords.shape[1] <= 4:
            raise ValueError(f"Sites: coords has shape {tuple(coords.shape)}. Pass 1 to 4 columns, one per axis.")
        if batch is not None:
            check_array("Sites", "batch", framework, batch, ("M",), INTEGER_TYPES)
            check_same_rows("Sites", "batch", batch, "coords", coords)
        if shape is not None:
            shape = as_integers("Sites", "shape", shape, coords.shape[1], 1)
        if batch_size is not None:
            batch_size = as_integer("Sites", "batch_size", batch_size, 0)
        elif batch is None:
            batch_size = 1
        coords, batch = (
            array if array is None or framework.dtype(array) == "int32" else framework.astype(array, "int64")
            for array in (coords, batch)
        )
        *arrays, padding = planners.index_sites(coords, batch, shape=shape, batch_size=batch_size)
        self._fill(arrays, shape, batch_size, padded=type(padding.shape[0]) is not int or padding.shape[0] > 0)

    def _fill(self, arrays: Sequence[Array], shape: Axes | None, batch_size: int | None, *, padded: bool) -> "Sites":
        self._arrays = tuple(arrays)  # as the planners take them
        self._shape, self._batch_size, self._padded = shape, batch_size, padded
        # Sites hold those made from them, and never the reverse, so that maps die with their tensors.
        self._submanifold: dict[Window, Taps] = {}
        self._generated: dict[tuple[Window, Axes | None], tuple[Sites, Taps]] = {}
        self._received: WeakKeyDictionary[Sites, dict[Window, Taps]] | None = None
        return self

    @property
    def coords(self) -> Array:
        """(M, D) int32. Do not edit it."""
        return self._arrays[1]

    @property
    def batch(self) -> Array:
        """(M,) int32: zeros if none was given. Do not edit it."""
        return self._arrays[2]

    @property
    def shape(self) -> Axes | None:
        return self._shape

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def ndim(self) -> int:
        return self._arrays[1].shape[1]

    def __len__(self) -> int:
        return self._arrays[1].shape[0]

    def __repr__(self) -> str:
        return f"Sites(rows={self.coords.shape[0]}, ndim={self.ndim}, shape={self.shape}, batch_size={self.batch_size})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_received": None}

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
        window = make_window("downsample", self.ndim, kernel_size, stride, padding, dilation)
        if capacity is not None:
            capacity = as_integer("downsample", "capacity", capacity, 0, MAX_ROWS)
        return self._plan_generated("downsample", window, None, capacity)[0]

    def subm_map(self, kernel_size: Size, *, dilation: Size = 1) -> KernelMap:
        """The map that `subm_conv` uses."""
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

    def _plan(self, caller: str, window: Window, onto: Any) -> tuple["Sites", Taps]:
        if onto is None:
            return self._plan_generated(caller, window, None)
        target = self._compatible(caller, onto)
        return target, self._plan_onto(window, target)

    def _plan_transposed(self, caller: str, window: Window, output_padding: Size, onto: Any) -> tuple["Sites", Taps]:
        extra = as_integers(caller, "output_padding", output_padding, self.ndim, 0, MAX_STEP)
        if onto is None:
            return self._plan_generated(caller, window, extra)
        target = self._compatible(caller, onto)
        return target, target._plan_onto(window, self).reversed()

    def _plan_submanifold(self, window: Window) -> Taps:
        if window not in self._submanifold:
            (table,) = planners.plan_submanifold(*self._arrays, window=tuple(window))
            self._submanifold[window] = Taps.from_table(table, self.batch, symmetric=True)
        return self._submanifold[window]

    def _plan_generated(
        self, caller: str, window: Window, output_padding: Axes | None, capacity: int | None = None
    ) -> tuple["Sites", Taps]:
        """Plan the sites that a window reaches; an `output_padding` says that it is transposed."""
        found = self._generated.get((window, output_padding))
        if found is not None and (capacity is None or (found[0]._padded and capacity == len(found[0]))):
            return found
        if output_padding is None:
            shape = window.output_shape(caller, self._shape)
        else:
            shape = window.transposed_shape(caller, self._shape, output_padding)
        *arrays, table = planners.plan_generated(
            *self._arrays, window=tuple(window), transposed=output_padding is not None, shape=shape, capacity=capacity
        )
        sites = Sites.__new__(Sites)._fill(arrays, shape, self._batch_size, padded=capacity is not None)
        found = self._generated[window, output_padding] = sites, Taps.from_table(table, self.batch)
        return found

    def _plan_onto(self, window: Window, target: "Sites") -> Taps:
        found = self._generated.get((window, None))
        if found is not None and found[0] is target:
            return found[1]
        if target._received is None:
            target._received = WeakKeyDictionary()
        maps = target._received.setdefault(self, {})
        if window not in maps:
            (table,) = planners.plan_onto(*self._arrays, *target._arrays, window=tuple(window))
            maps[window] = Taps.from_table(table, self.batch)
        return maps[window]

    def _compatible(self, caller: str, onto: Any) -> "Sites":
        """Return the sites of `onto`, which is Sites or a SparseTensor."""
        target = onto if isinstance(onto, Sites) else getattr(onto, "sites", None)
        if not isinstance(target, Sites):
            raise TypeError(f"{caller}: onto is of type {type(onto).__name__}. Pass Sites or a SparseTensor.")
        common_framework(caller, x=self.coords, onto=target.coords)
        if target.ndim != self.ndim:
            raise ValueError(f"{caller}: x has {self.ndim} axes, but onto has {target.ndim}. Use one lattice for both.")
        return target

    def _with_rows(self, coords: Array, batch: Array) -> "Sites":
        """Other sites on the same grid."""
        return Sites(coords, batch=batch, shape=self._shape, batch_size=self._batch_size)
