"""Planning kernel maps on a set of sites, and keeping each for as long as those sites live."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

from voxloom.frameworks import Array, Op, common_framework, framework_of
from voxloom.frameworks.checks import as_integers, check_array, check_same_rows
from voxloom.frameworks.eager import check_not_capturing, launches_eagerly
from voxloom.primitives import Taps
from voxloom.sparse import planners, unindexed
from voxloom.sparse.window import MAX_STEP, Axes, Size, Window


class MapCache:
    """The private half of `Sites`, which operators ask for their plans."""

    def _fill(self, arrays: Sequence[Array], shape: Axes | None, batch_size: int | None, *, padded: bool) -> Self:
        self._index, self._coords, self._batch = arrays  # the index is None until a planner needs it
        self._shape, self._batch_size, self._has_padding, self._rebuilt = shape, batch_size, padded, False
        self._pending: Callable[[], bool] | None = None  # finishes checking sites that a GPU is still indexing
        # Sites hold those made from them, and never the reverse, so that maps die with their tensors.
        self._submanifold: dict[Window, Taps] = {}
        self._generated: dict[tuple[Window, Axes | None], tuple[Self, Taps]] = {}
        self._received: WeakKeyDictionary[Self, dict[Window, Taps]] | None = None
        self._sent: WeakSet[Self] | None = None  # the sites that have received a map from these
        return self

    @property
    def _padded(self) -> bool:
        self._await()
        return self._has_padding

    def _derived(self, arrays: Sequence[Array], shape: Axes | None, *, padded: bool) -> Self:
        """Sites of the same clouds, from arrays that need no checks."""
        return object.__new__(type(self))._fill(arrays, shape, self._batch_size, padded=padded)

    def _plan(self, caller: str, window: Window, onto: Any) -> tuple[Self, Taps]:
        if onto is None:
            return self._plan_generated(caller, window, None)
        target = self._target(caller, onto)
        return target, self._plan_onto(window, target)

    def _plan_transposed(self, caller: str, window: Window, output_padding: Size, onto: Any) -> tuple[Self, Taps]:
        extra = as_integers(caller, "output_padding", output_padding, len(window.kernel), 0, MAX_STEP)
        if onto is None:
            return self._plan_generated(caller, window, extra)
        target = self._target(caller, onto)
        return target, target._plan_onto(window, self).reversed()

    def _plan_submanifold(self, window: Window) -> Taps:
        """The result counts only once the sites have been awaited, as `trusted_tensor` does."""
        self._verify(patient=True)
        taps = self._submanifold.get(window)
        if taps is None:
            (table,) = self._run(planners.plan_submanifold, window=tuple(window))
            taps = self._submanifold[window] = Taps.from_table(table, self._batch, symmetric=True)
        return taps

    def _plan_generated(
        self, caller: str, window: Window, output_padding: Axes | None, capacity: int | None = None
    ) -> tuple[Self, Taps]:
        """Plan the sites that a window reaches; an `output_padding` says that it is transposed."""
        self._verify()
        found = self._generated.get((window, output_padding))
        if found is not None and (capacity is None or (found[0]._padded and capacity == found[0]._batch.shape[0])):
            return found
        if output_padding is None:
            shape = window.output_shape(caller, self._shape)
        else:
            shape = window.transposed_shape(caller, self._shape, output_padding)
        options: dict[str, Any] = {"window": tuple(window), "transposed": output_padding is not None, "shape": shape}
        *arrays, table = self._run(planners.plan_generated, **options, capacity=capacity)
        sites = self._derived((None, *arrays)[-3:], shape, padded=capacity is not None)
        found = self._generated[window, output_padding] = sites, Taps.from_table(table, self._batch)
        return found

    def _plan_onto(self, window: Window, target: Self) -> Taps:
        self._verify()
        target._verify()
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
            maps[window] = Taps.from_table(table, self._batch)
        return maps[window]

    def _target(self, caller: str, onto: Any) -> Self:
        """Return the sites of `onto`, which is Sites or a SparseTensor."""
        target: Any = onto if isinstance(onto, MapCache) else getattr(onto, "sites", None)
        if not isinstance(target, MapCache):
            raise TypeError(f"{caller}: onto is of type {type(onto).__name__}. Pass Sites or a SparseTensor.")
        common_framework(caller, x=self._coords, onto=target._coords)
        mine, theirs = self._coords.shape[1], target._coords.shape[1]
        if mine != theirs:
            raise ValueError(f"{caller}: x has {mine} axes, but onto has {theirs}. Use one lattice for both.")
        return target  # type: ignore[return-value]

    def _run(self, planner: Op, target: Self | None = None, **options: Any) -> tuple[Array, ...]:
        """Call a planner on these sites, and on the target if it takes one."""
        check_not_capturing(self._coords)
        framework, theirs = framework_of(self._coords), () if target is None else (target._coords, target._batch)
        if framework.needs_sizes(self._coords, *theirs[:1]):
            return unindexed.PLANNERS[planner](self._coords, self._batch, *theirs, **options)
        return framework.apply(planner, self._indexed() + (() if target is None else target._indexed()), options)

    def _indexed(self) -> tuple[Array, Array, Array]:
        if self._index is None:
            self._index = planners.index_sites(self._coords, self._batch, shape=None, batch_size=None)[0]
        return self._index, self._coords, self._batch

    def _verify(self, *, patient: bool = False) -> None:
        """Make any checks that are due. A `patient` caller will `_await` the sites once its kernels are launched."""
        if self._pending is not None and not (patient and launches_eagerly(self._coords)):
            self._await()
        if self._rebuilt:
            self._check_rebuilt()

    def _await(self) -> None:
        """Finish any pending check. Bad sites raise every time."""
        pending = self._pending
        if pending is None:
            return
        if launches_eagerly(self._coords):
            self._has_padding = pending()
        else:  # a tracer must see the check as an operator, whose results are used
            arrays = planners.index_sites(self._coords, self._batch, shape=self._shape, batch_size=self._batch_size)
            self._index, self._coords, self._batch, self._has_padding = *arrays[:3], True
        self._pending = None

    def _check_rebuilt(self) -> None:
        """Check sites that a framework has rebuilt from their arrays, as it may have mapped any function over those."""
        framework = common_framework("Sites", coords=self._coords, batch=self._batch)
        check_array("Sites", "coords", framework, self._coords, ("M", "D"), ("int32",))
        check_array("Sites", "batch", framework, self._batch, ("M",), ("int32",))
        check_same_rows("Sites", "batch", self._batch, "coords", self._coords)

        def checked(window: Window, outputs: MapCache, taps: Taps) -> Taps:
            (table,) = planners.check_map(taps.table, self._batch, outputs._batch, taps=math.prod(window.kernel))
            return Taps.from_table(table, self._batch, symmetric=taps.symmetric)

        self._submanifold = {window: checked(window, self, taps) for window, taps in self._submanifold.items()}
        self._generated = {key: (s, checked(key[0], s, taps)) for key, (s, taps) in self._generated.items()}
        self._rebuilt = False

    def _fork(self) -> Self:
        """The same sites and maps, on which further planning leaves these as they are."""
        fork = self._derived((self._index, self._coords, self._batch), self._shape, padded=self._padded)
        fork._submanifold, fork._generated = dict(self._submanifold), dict(self._generated)
        return fork

    def _map(self, function: Callable[[Array], Array]) -> Self:
        """These sites and their maps, with each array moved by a function."""
        children, layout = self._flatten()
        return self._unflatten(layout, [c._map(function) if isinstance(c, MapCache) else function(c) for c in children])

    def _flatten(self, *, maps: bool = True) -> tuple[list[Any], Hashable]:
        """The parts that mean the same on every device. Indexes and the kernels' own layouts are rebuilt on demand."""
        windows = tuple(sorted(self._submanifold)) if maps else ()
        steps = tuple(sorted(self._generated, key=repr)) if maps else ()
        children = [self._coords, self._batch, *[self._submanifold[window].table for window in windows]]
        for step in steps:
            children += self._generated[step][0], self._generated[step][1].table
        return children, (self._shape, self._batch_size, self._padded, windows, steps)

    @classmethod
    def _unflatten(cls, layout: Any, children: Sequence[Any], *, rebuilt: bool = False) -> Self:
        (shape, batch_size, padded, windows, steps), (coords, batch, *rest) = layout, children
        sites, parts = object.__new__(cls)._fill((None, coords, batch), shape, batch_size, padded=padded), iter(rest)
        sites._submanifold = {window: Taps.from_table(next(parts), batch, symmetric=True) for window in windows}
        sites._generated = {step: (next(parts), Taps.from_table(next(parts), batch)) for step in steps}
        sites._rebuilt = rebuilt
        return sites

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unflatten, self._flatten()[::-1]
