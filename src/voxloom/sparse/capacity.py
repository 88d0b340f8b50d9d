"""Scans at a fixed size: padding one, and copying one into another's buffers, which a CUDA graph then reads."""

from collections.abc import Callable, Iterator

from voxloom.frameworks import Array, Op, Spec
from voxloom.primitives import Taps
from voxloom.runtime.buffers import arange, full, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse import plans
from voxloom.sparse.limits import check_capacity
from voxloom.sparse.sites import Sites

Copies = Iterator[tuple[Array, Array]]

_LAYOUTS: dict[str, Callable[[Taps], Array]] = {
    "table": lambda taps: taps.table,
    "schedule": Taps.schedule,
    "pairs": Taps.pairs,
    "columns": lambda taps: taps.csr().columns,
}


def _pad(coords: Buffer, batch: Buffer, *, capacity: int) -> tuple[Buffer, ...]:
    rows, ndim = coords.shape
    xp, spare = namespace(batch), check_capacity(rows, capacity) - rows
    nothing = full((spare,), -1, batch)
    padded = xp.concatenate([coords, full((spare, ndim), 0, coords)])
    return padded, xp.concatenate([batch, nothing]), xp.concatenate([arange(rows, batch), nothing])


def _pad_shapes(coords: Spec, batch: Spec, *, capacity: int) -> tuple[Spec, Spec, Spec]:
    return Spec((capacity, coords.shape[1]), "int32"), Spec((capacity,), "int32"), Spec((capacity,), "int32")


_padded = Op("pad_sites", _pad, _pad_shapes)


def pad_sites(sites: Sites, capacity: int) -> tuple[Sites, Array]:
    """Return the sites with rows of batch -1 up to a capacity, and the row that each comes from, or -1."""
    coords, batch, rows = _padded(sites._coords, sites._batch, capacity=capacity)
    return sites._derive(coords, batch, sites.shape), rows


def copy_sites(sites: Sites, source: Sites) -> None:
    """Overwrite PyTorch sites, and all that is planned on them, with others on the same grid that fit in their rows."""
    from voxloom.runtime.torch_internals import copy_each

    levels: list[Sites] = []
    source = pad_sites(source.to(sites._coords.device), len(sites))[0]
    copy_each(*zip(*_site_copies(sites, source, levels)))  # all planning comes first, as it may raise
    for level in levels:
        level._last_cloud = source._last_cloud  # not overwritten, as other sites may share it
        for key, plan in list(level._cache.items()):
            if key[0] in (plans.ONTO, plans.FROM):
                inputs, outputs = (level, key[2]()) if key[0] == plans.ONTO else (key[2](), level)
                fresh = Taps.from_table(plans.table_between(inputs, outputs, key[1]), inputs._batch)
                copy_each(*zip(*_map_copies(plan.taps, fresh)))


def _site_copies(sites: Sites, source: Sites, levels: list[Sites]) -> Copies:
    """Pair each array of `sites` with its new value, planning on the source what is planned on them."""
    levels.append(sites)
    yield from ((sites._coords, source._coords), (sites._batch, source._batch))
    for key, entry in list(sites._cache.items()):
        if key == plans.INDEX:
            yield entry, plans.indexed(source)[2]
        elif key[0] == plans.SUBMANIFOLD:
            yield from _map_copies(entry.taps, plans.submanifold(source, key[1]))
        elif key[0] == plans.GENERATED:
            outputs, taps = plans.generated("copy_", source, key[1], key[2], len(entry.sites))
            yield from _map_copies(entry.taps, taps)
            yield from _site_copies(entry.sites, outputs, levels)


def _map_copies(taps: Taps, source: Taps) -> Copies:
    for layouts, fresh in (taps.layouts, source), (taps.reversed_layouts, source.reversed()):
        if "splits" in layouts:  # a CPU's lists vary in size, and are made again on demand
            del layouts["splits"], layouts["columns"]
        yield from [
            (array, _LAYOUTS[name](fresh)) for name, array in layouts.items() if name in _LAYOUTS and array is not None
        ]
