"""Taking sites and their maps apart into arrays, to move, pickle or trace them, and putting them together again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from voxloom.frameworks import Array, Op, Spec, common_framework
from voxloom.frameworks.checks import check_array, check_same_rows
from voxloom.primitives import Taps
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse.plans import GENERATED, SUBMANIFOLD, Plan, SitesBase, verify

_GIVEN = ("given batch",)  # in the cache of rebuilt sites: `tf.function` refuses an argument whose arrays change


def flatten(sites: SitesBase, *, maps: bool = True) -> tuple[list[Any], Any]:
    """The parts that mean the same on every device. Indexes and the kernels' own layouts are rebuilt on demand."""
    if sites._pending is not _check_rebuilt:  # those may hold placeholders, and will be checked where they are used
        verify(sites)
    keys = tuple(sorted((key for key in [*sites._cache] if maps and key[0] in (SUBMANIFOLD, GENERATED)), key=repr))
    children = [sites._coords, sites._batch if maps else sites._cache.get(_GIVEN, sites._batch), sites._last_cloud]
    for key in keys:
        children += sites._cache[key].sites, sites._cache[key].taps.table
    return children, (type(sites), sites._shape, sites._batch_size, keys)


def unflatten(layout: Any, children: Sequence[Any]) -> Any:
    (kind, shape, batch_size, keys), (coords, batch, last_cloud, *maps) = layout, children
    sites = object.__new__(kind)._fill(coords, batch, shape, batch_size, last_cloud)
    for key, outputs, table in zip(keys, maps[::2], maps[1::2]):
        sites._cache[key] = Plan(outputs, Taps.from_table(table, batch, symmetric=key[0] == SUBMANIFOLD))
    return sites


def rebuild(layout: Any, children: Sequence[Any]) -> Any:
    """`unflatten` for a framework, which may have mapped any function over the arrays."""
    sites = unflatten(layout, children)
    sites._pending = _check_rebuilt
    return sites


def moved(sites: SitesBase, move: Callable[[Array], Array]) -> Any:
    """The sites and their maps, with each array passed through a function that keeps its values."""
    children, layout = flatten(sites)
    parts = [c if c is None else moved(c, move) if isinstance(c, SitesBase) else move(c) for c in children]
    result = unflatten(layout, parts)
    result._states_clouds = sites._states_clouds
    return result


def _check_rebuilt(sites: SitesBase) -> None:
    """Require that no kernel would stray. What is kept are the checks' results, so that a compiler cannot drop them."""
    coords, batch = sites._coords, sites._batch
    framework = common_framework("Sites", coords=coords, batch=batch)
    check_array("Sites", "coords", framework, coords, ("M", "D"), ("int32",))
    check_array("Sites", "batch", framework, batch, ("M",), ("int32",))
    check_same_rows("Sites", "batch", batch, "coords", coords)
    (batch,) = _check_batch(batch, sites._last_cloud, batch_size=sites._batch_size)
    for key, (outputs, taps) in list(sites._cache.items()):
        rows = batch if outputs is None else outputs._batch
        (table,) = _check_table(taps.table, batch, rows, taps=math.prod(key[1].kernel))
        sites._cache[key] = Plan(outputs, Taps.from_table(table, batch, symmetric=taps.symmetric))
    sites._cache[_GIVEN], sites._batch = sites._batch, batch


def _checked(name: str, numbers: Buffer, fits: bool, end: int) -> tuple[Buffer]:
    if not fits or (0 not in numbers.shape and not -1 <= numbers.min() <= numbers.max() < end):
        raise ValueError(
            f"Sites: {name} does not fit its sites, as happens when a function is mapped over every array of a "
            "SparseTensor. Change only the features, with with_features."
        )
    return (numbers + 0,)


def _checked_batch(batch: Buffer, last_cloud: Buffer, *, batch_size: int | None) -> tuple[Buffer]:
    return _checked("the batch", batch, True, int(last_cloud.max()) + 1 if batch_size is None else batch_size)


def _checked_table(table: Buffer, inputs: Buffer, outputs: Buffer, *, taps: int) -> tuple[Buffer]:
    fits = table.shape == (taps, len(outputs)) and table.dtype == inputs.dtype
    return _checked("a kernel map", table, fits, len(inputs))


def _batch_shapes(batch: Spec, last_cloud: Spec | None, *, batch_size: int | None) -> tuple[Spec]:
    return (batch,)


def _table_shapes(table: Spec, inputs: Spec, outputs: Spec, *, taps: int) -> tuple[Spec]:
    return (Spec((taps, outputs.shape[0]), "int32"),)


_check_batch = Op("check_batch", _checked_batch, _batch_shapes)
_check_table = Op("check_table", _checked_table, _table_shapes)
