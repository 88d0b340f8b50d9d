"""Sites: the occupied voxels of a batch of clouds, with the kernel maps planned on them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from voxloom.frameworks import Array, Op, common_framework, framework_of
from voxloom.frameworks.checks import MAX_ROWS, as_integer, as_integers, check_array, check_same_rows
from voxloom.frameworks.trees import register_tree
from voxloom.primitives import Taps
from voxloom.sparse import planners, unindexed
from voxloom.sparse.capacity import copy_sites, pad_sites
from voxloom.sparse.kernel_map import KernelMap
from voxloom.sparse.window import MAX_STEP, Axes, Window, centered_window, make_window

Size = int | Sequence[int]

_INDEX_TYPES = ("int64", "int32", "int16", "int8", "uint8", "uint16")  # wider unsigned ones could wrap around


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

    def _fill(self, arrays: Sequence[Array], shape: Axes | None, batch_size: int | None, *, padded: bool) -> "Sites":
        self._arrays = tuple(arrays)  # as the planners take them; the index is None until one needs it
        self._shape, self._batch_size, self._padded = shape, batch_size, padded
        # Sites hold those made from them, and never the reverse, so that maps die with their tensors.
        self._submanifold: dict[Window, Taps] = {}
        self._generated: dict[tuple[Window, Axes | None], tuple[Sites, Taps]] = {}
        self._received: WeakKeyDictionary[Sites, dict[Window, Taps]] | None = None
        self._sent: WeakSet[Sites] | None = None  # the sites that have received a map from these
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
        rows, ndim = getattr(self.coords, "shape", ("?", "?"))  # frameworks print trees of placeholders
        return f"Sites(rows={rows}, ndim={ndim}, shape={self.shape}, batch_size={self.batch_size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, _flatten(self)[::-1]

    def to(self, device: Any, *, non_blocking: bool = False) -> "Sites":
        """These sites and their planned maps, on another PyTorch device. In JAX, use `jax.device_put`."""
        require_torch("to", self.coords)
        if self.coords.new_empty(0, device=device).device == self.coords.device:
            return self
        return self._map(lambda array: array.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Sites":
        """These sites and their planned maps, in page-locked memory. A DataLoader calls this."""
        require_torch("pin_memory", self.coords)
        return self._map(lambda array: array.pin_memory())

    def pad(self, capacity: int) -> "Sites":
        """These sites, then rows of batch -1 up to `capacity`. Pad first and plan afterwards: no map carries over."""
        return self._pad(capacity)[0]

    def copy_(self, source: "Sites") -> "Sites":
        """Overwrite padded PyTorch sites, and every map planned on them, with another scan's. Returns `self`.

        No buffer moves, so a CUDA graph captured on these sites can be replayed on the new scan.
        The source is moved, padded and planned as needed. If it does not fit, nothing is overwritten.
        """
        require_torch("copy_", self.coords)
        if not isinstance(source, Sites):
            raise TypeError(f"copy_: source is of type {type(source).__name__}. Pass Sites.")
        if (source.ndim, source.shape, source.batch_size) != (self.ndim, self.shape, self.batch_size):
            raise ValueError(f"copy_: source is {source}, and cannot fill {self}. Use one shape and batch_size.")
        source = source.to(self.coords.device)
        copy_sites(self, source if len(source) == len(self) or not self._padded else source.pad(len(self)))
        return self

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
            (table,) = self._run(planners.plan_submanifold, window=tuple(window))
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
        *arrays, table = self._run(
            planners.plan_generated,
            window=tuple(window),
            transposed=output_padding is not None,
            shape=shape,
            capacity=capacity,
        )
        sites = Sites.__new__(Sites)._fill((None, *arrays)[-3:], shape, self._batch_size, padded=capacity is not None)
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
            (table,) = self._run(planners.plan_onto, target, window=tuple(window))
            if self._sent is None:
                self._sent = WeakSet()
            self._sent.add(target)
            maps[window] = Taps.from_table(table, self.batch)
        return maps[window]

    def _run(self, planner: Op, *others: "Sites", **options: Any) -> tuple[Array, ...]:
        """Call a planner on these sites, and on any others that it takes."""
        sets = (self, *others)
        if framework_of(self.coords).needs_sizes(*[sites.coords for sites in sets]):
            return unindexed.PLANNERS[planner](*[array for sites in sets for array in sites._arrays[1:]], **options)
        return planner(*[array for sites in sets for array in sites._indexed()], **options)

    def _indexed(self) -> tuple[Array, ...]:
        if self._arrays[0] is None:
            index = planners.index_sites(self.coords, self.batch, shape=None, batch_size=None)[0]
            self._arrays = index, self.coords, self.batch
        return self._arrays

    def _pad(self, capacity: int) -> tuple["Sites", Array]:
        """Return the padded sites, and the row that each comes from."""
        *arrays, rows = pad_sites(
            self.coords, self.batch, capacity=as_integer("pad", "capacity", capacity, 0, MAX_ROWS)
        )
        return Sites.__new__(Sites)._fill((None, *arrays), self._shape, self._batch_size, padded=True), rows

    def _map(self, function: Callable[[Array], Array]) -> "Sites":
        children, layout = _flatten(self)
        return _unflatten(layout, [c._map(function) if isinstance(c, Sites) else function(c) for c in children])

    def _fork(self) -> "Sites":
        """The same sites and maps, on which further planning leaves these as they are."""
        fork = Sites.__new__(Sites)._fill(self._arrays, self._shape, self._batch_size, padded=self._padded)
        fork._submanifold, fork._generated = dict(self._submanifold), dict(self._generated)
        return fork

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


def require_torch(caller: str, array: Array) -> None:
    name = framework_of(array).name
    if name != "PyTorch":
        raise TypeError(f"{caller}: these are {name} arrays, and only PyTorch's have this method. Convert them first.")


def _flatten(sites: Sites, *, maps: bool = True) -> tuple[list[Any], Hashable]:
    """The parts that mean the same on every device. Indexes and the kernels' own layouts are rebuilt on demand."""
    windows = tuple(sorted(sites._submanifold)) if maps else ()
    steps = tuple(sorted(sites._generated, key=repr)) if maps else ()
    children = [sites.coords, sites.batch, *[sites._submanifold[window].table for window in windows]]
    for step in steps:
        children += sites._generated[step][0], sites._generated[step][1].table
    return children, (sites._shape, sites._batch_size, sites._padded, windows, steps)


def _unflatten(layout: Any, children: Sequence[Any]) -> Sites:
    (shape, batch_size, padded, windows, steps), (coords, batch, *rest) = layout, children
    sites, parts = Sites.__new__(Sites)._fill((None, coords, batch), shape, batch_size, padded=padded), iter(rest)
    sites._submanifold = {window: Taps.from_table(next(parts), batch, symmetric=True) for window in windows}
    sites._generated = {step: (next(parts), Taps.from_table(next(parts), batch)) for step in steps}
    return sites


register_tree(Sites, _flatten, _unflatten, uncached=lambda sites: _flatten(sites, maps=False))
