"""Planning kernel maps on a set of sites, and keeping each for as long as those sites live."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import Self

from voxloom.frameworks import Array, Framework, common_framework, framework_of
from voxloom.frameworks.checks import as_integers
from voxloom.primitives import Taps
from voxloom.primitives.taps import check_not_capturing
from voxloom.sparse import planners
from voxloom.sparse.window import MAX_STEP, Axes, Size, Window

INDEX, GENERATOR = ("index",), ("generator",)
SUBMANIFOLD, GENERATED, ONTO, FROM = "submanifold", "generated", "onto", "from"


class SitesBase:
    """The base of `Sites`: arrays that never change, and a cache of what has been planned on them.

    Attributes:
        _coords: (M, D) int32.
        _batch: (M,) int32.
        _shape: The size of the grid, or None.
        _batch_size: The number of clouds, or None if the caller left it to the data.
        _last_cloud: In that case (1,) int32, handed down to all sites made from these, so that no cloud goes missing.
        _states_clouds: False where one cloud is only the default, which an export leaves free.
        _cache: The index under `INDEX`, and a `Plan` under each of these keys:
            (SUBMANIFOLD, window);
            (GENERATED, window, the output padding if it is transposed, else None);
            (ONTO, window, the outputs) and, in the outputs' cache, (FROM, window, the inputs), by weak references.
            Sites hold those made from them, and never the reverse, so that maps die with their tensors.
            While a CUDA graph is made, a function under `GENERATOR` stands in for `_generate`, and never waits.
            Sites that a framework has rebuilt also keep there the batch that it gave them.
        _pending: A check that `verify` has yet to make, or None.
    """

    __slots__ = (
        "__weakref__",
        "_batch",
        "_batch_size",
        "_cache",
        "_coords",
        "_last_cloud",
        "_pending",
        "_shape",
        "_states_clouds",
    )

    def _fill(self, coords: Array, batch: Array, shape: Axes | None, batch_size: int | None, last_cloud: Array) -> Self:
        self._coords, self._batch, self._shape = coords, batch, shape
        self._batch_size, self._last_cloud, self._states_clouds = batch_size, last_cloud, True
        self._cache: dict[tuple[Any, ...], Any] = {}
        self._pending: Callable[[Any], None] | None = None
        return self

    def _derive(self, coords: Array, batch: Array, shape: Axes | None) -> Self:
        """Sites of the same clouds, from arrays that need no checks."""
        derived = object.__new__(type(self))._fill(coords, batch, shape, self._batch_size, self._last_cloud)
        derived._states_clouds = self._states_clouds
        return derived


class Plan(NamedTuple):
    """A kernel map, and the sites of its outputs. In a cache those are None, unless the map has generated them."""

    sites: Any
    taps: Taps


def index_and_check(sites: SitesBase, framework: Framework, coords: Array, batch: Array) -> None:
    """Give new sites their own copy of a caller's arrays, and check them. A GPU is not waited for."""
    narrow = framework.dtype(coords) == "int32" and (batch is None or framework.dtype(batch) == "int32")
    if narrow and framework.launches_eagerly(coords):
        begun = planners.start_indexing(coords, batch, sites._shape, sites._batch_size)
        if begun:
            (sites._cache[INDEX], sites._coords, sites._batch), sites._pending = begun[0], _StatusCheck(begun[1])
            return
    keep = not framework.needs_sizes(coords, batch)
    options = {"shape": sites._shape, "batch_size": sites._batch_size, "keep_index": keep}
    arrays = planners.index_sites(as_index(framework, coords), as_index(framework, batch), **options)
    sites._coords, sites._batch = arrays[:2]
    if keep:
        sites._cache[INDEX] = arrays[2]


def as_index(framework: Framework, array: Array) -> Array:
    """Integers, or None, in one of the two types that planners take."""
    return array if array is None or framework.dtype(array) == "int32" else framework.astype(array, "int64")


@dataclass(frozen=True)
class _StatusCheck:
    """The check of sites that a GPU is still indexing. No kernel strays on them meanwhile."""

    read_status: Callable[[], None]

    def __call__(self, sites: SitesBase) -> None:
        if _launch_eagerly(sites):
            self.read_status()
        else:  # a tracer must see the check as an operator, whose results are used
            index_and_check(sites, framework_of(sites._coords), sites._coords, sites._batch)


def verify(sites: SitesBase) -> None:
    """Make any check that is due. Bad sites raise every time."""
    if sites._pending is not None:
        sites._pending(sites)
        sites._pending = None


def submanifold(sites: SitesBase, window: Window, *, lean: bool = False) -> Taps:
    """The map of a centred window. It counts only once the sites are verified, which can follow the kernels' launch.

    If it has been planned before, it gets a schedule, which may be a `lean` one.
    """
    pending = sites._pending
    if pending is not None and not (type(pending) is _StatusCheck and _launch_eagerly(sites)):
        verify(sites)
    plan = sites._cache.get((SUBMANIFOLD, window))
    if plan is not None:
        return _reused(plan.taps, lean)
    table = _center_of_another(sites) if math.prod(window.kernel) == 1 else None
    if table is None:
        (table,) = planners.plan_submanifold(*indexed(sites), **window._asdict())
    taps = Taps.from_table(table, sites._batch, symmetric=True)
    sites._cache[SUBMANIFOLD, window] = Plan(None, taps)
    return taps


def strided(caller: str, sites: SitesBase, window: Window, onto: Any = None) -> Plan:
    """The map of a convolution or pool: onto given sites or a tensor's, or else onto all that it reaches."""
    if onto is None:
        return generated(caller, sites, window)
    target = _sites_of(caller, onto, sites)
    return Plan(target, between(sites, target, window))


def transposed(caller: str, sites: SitesBase, window: Window, output_padding: Size, onto: Any = None) -> Plan:
    """As `strided`, the other way."""
    extra = as_integers(caller, "output_padding", output_padding, len(window.kernel), 0, MAX_STEP)
    if onto is None:
        return generated(caller, sites, window, extra)
    target = _sites_of(caller, onto, sites)
    return Plan(target, between(target, sites, window).reversed())


def generated(
    caller: str, sites: SitesBase, window: Window, output_padding: Axes | None = None, capacity: int | None = None
) -> Plan:
    """The map onto every site that a window reaches. An `output_padding` says that it is transposed."""
    verify(sites)
    plan = sites._cache.get((GENERATED, window, output_padding))
    if plan is not None and (capacity is None or capacity == plan.sites._batch.shape[0]):
        _reused(plan.taps)
        return plan
    if output_padding is None:
        shape = window.output_shape(caller, sites._shape)
    else:
        shape = window.transposed_shape(caller, sites._shape, output_padding)
    generate = sites._cache.get(GENERATOR, _generate)
    outputs, table = generate(sites, window, output_padding is not None, shape, capacity)
    plan = sites._cache[GENERATED, window, output_padding] = Plan(outputs, Taps.from_table(table, sites._batch))
    return plan


def _generate(
    sites: SitesBase, window: Window, transposed: bool, shape: Axes | None, capacity: int | None
) -> tuple[SitesBase, Array]:
    arrays, options = indexed(sites), {"transposed": transposed, "shape": shape, "capacity": capacity}
    coords, batch, index, table = planners.plan_generated(*arrays, **window._asdict(), **options)
    outputs = sites._derive(coords, batch, shape)
    if arrays[2] is not None:
        outputs._cache[INDEX] = index
    return outputs, table


def between(source: SitesBase, target: SitesBase, window: Window) -> Taps:
    """The map from one set of sites to another, which is kept while both live."""
    verify(source)
    verify(target)
    plan = source._cache.get((GENERATED, window, None))
    if plan is not None and plan.sites is target:
        return plan.taps
    plan = source._cache.get((ONTO, window, weakref.ref(target)))
    if plan is not None:
        return _reused(plan.taps)
    plan = Plan(None, Taps.from_table(table_between(source, target, window), source._batch))
    _keep_while_alive(source, ONTO, window, target, plan)
    _keep_while_alive(target, FROM, window, source, plan)
    return plan.taps


def table_between(source: SitesBase, target: SitesBase, window: Window) -> Array:
    """The table of `between`, planned afresh."""
    arrays = *indexed(source, target._coords), *indexed(target, source._coords)
    return planners.plan_onto(*arrays, **window._asdict())[0]


def find(sites: SitesBase, coords: Array, batch: Array, kernel: Axes) -> Array:
    """(taps, N) int32: the row in each voxel of a block that starts at each of `coords`, or -1."""
    verify(sites)
    framework = framework_of(coords)
    queries = as_index(framework, coords), as_index(framework, batch)
    return planners.find_sites(*indexed(sites, coords), *queries, kernel=kernel)[0]


def indexed(sites: SitesBase, *others: Array) -> tuple[Array, Array, Array]:
    """The sites as a planner takes them. There is no index if they, or the planner's `others`, are traced."""
    coords, batch = sites._coords, sites._batch
    check_not_capturing(coords)
    if framework_of(coords).needs_sizes(coords, *others):
        return coords, batch, None
    if INDEX not in sites._cache:
        sites._cache[INDEX] = planners.index_sites(coords, batch, shape=None, batch_size=None, keep_index=True)[2]
    return coords, batch, sites._cache[INDEX]


def release_index(sites: SitesBase) -> None:
    """Free the index's memory. Any further planning builds it again, and waits for a GPU, as a graph cannot."""
    if GENERATOR not in sites._cache:
        sites._cache.pop(INDEX, None)


def _launch_eagerly(sites: SitesBase) -> bool:
    return framework_of(sites._coords).launches_eagerly(sites._coords)


def _center_of_another(sites: SitesBase) -> Array:
    """The table of one tap as a view of a larger submanifold map's, which spares a GPU a launch; or None."""
    if _launch_eagerly(sites) or framework_of(sites._coords).is_exporting():
        for key, plan in list(sites._cache.items()):
            if key[0] == SUBMANIFOLD:
                center = plan.taps.table.shape[0] // 2
                return plan.taps.table[center : center + 1]
    return None


def _reused(taps: Taps, lean: bool = False) -> Taps:
    """A map that is asked for again repays a schedule."""
    if "schedule" not in taps.layouts:
        taps.schedule(lean=lean)
    return taps


def _keep_while_alive(sites: SitesBase, kind: str, window: Window, other: SitesBase, plan: Plan) -> None:
    owner = weakref.ref(sites)

    def forget(reference: Any) -> None:
        if (survivor := owner()) is not None:
            survivor._cache.pop((kind, window, reference), None)

    sites._cache[kind, window, weakref.ref(other, forget)] = plan


def _sites_of(caller: str, onto: Any, source: SitesBase) -> SitesBase:
    target = onto if isinstance(onto, SitesBase) else getattr(onto, "sites", None)
    if not isinstance(target, SitesBase):
        raise TypeError(f"{caller}: onto is of type {type(onto).__name__}. Pass Sites or a SparseTensor.")
    common_framework(caller, x=source._coords, onto=target._coords)
    mine, theirs = source._coords.shape[1], target._coords.shape[1]
    if mine != theirs:
        raise ValueError(f"{caller}: x has {mine} axes, but onto has {theirs}. Use one lattice for both.")
    return target
