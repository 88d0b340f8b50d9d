"""Scans at a fixed size: padding one, and copying one into another's buffers, which a CUDA graph then reads."""

from collections.abc import Iterator

from voxloom.frameworks import Array, Op, Spec
from voxloom.primitives import Taps
from voxloom.runtime.buffers import arange, full, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse import planners
from voxloom.sparse.limits import check_capacity
from voxloom.sparse.sites import Sites

Copies = Iterator[tuple[Array, Array]]


def _pad(coords: Buffer, batch: Buffer, *, capacity: int) -> tuple[Buffer, ...]:
    rows, ndim = coords.shape
    xp, spare = namespace(batch), check_capacity(rows, capacity) - rows
    nothing = full((spare,), -1, batch)
    padded = xp.concat([coords, full((spare, ndim), 0, coords)])
    return padded, xp.concat([batch, nothing]), xp.concat([arange(rows, batch), nothing])


def _pad_shapes(coords: Spec, batch: Spec, *, capacity: int) -> tuple[Spec, ...]:
    return Spec((capacity, coords.shape[1]), "int32"), Spec((capacity,), "int32"), Spec((capacity,), "int32")


_padded = Op("pad_sites", _pad, _pad_shapes)


def pad_sites(sites: Sites, capacity: int) -> tuple[Sites, Array]:
    """Return the sites with rows of batch -1 up to a capacity, and the row that each comes from, or -1."""
    *arrays, rows = _padded(sites.coords, sites.batch, capacity=capacity)
    return sites._derived((None, *arrays), sites.shape, padded=True), rows


def copy_sites(sites: Sites, source: Sites) -> None:
    """Overwrite padded PyTorch sites, and all that is planned on them, with others on the same grid."""
    import torch

    source = source.to(sites.coords.device)
    if sites._padded and len(source) != len(sites):
        source = pad_sites(source, len(sites))[0]
    levels: list[Sites] = []
    copies = list(_site_copies(sites, source, levels))  # all planning comes first, as it may raise
    torch._foreach_copy_([tensor for tensor, _ in copies], [original for _, original in copies])
    for tensor, original in copies:
        tensor.__dict__ = dict(vars(original))  # what a back end has noted about an index
    for level in levels:
        links = [(other, level) for other in level._received or ()] + [(level, other) for other in level._sent or ()]
        for inputs, outputs in links:
            for window, taps in outputs._received[inputs].items():  # type: ignore[index]
                (table,) = inputs._run(planners.plan_onto, outputs, window=tuple(window))
                for tensor, original in _map_copies(taps, Taps.from_table(table, inputs.batch)):
                    tensor.copy_(original)


def _site_copies(sites: Sites, source: Sites, levels: list[Sites]) -> Copies:
    """Pair each array of `sites` with its new value, planning whatever the source lacks."""
    if not sites._padded:
        raise ValueError(
            f"copy_: {sites} has no capacity, so it cannot take another scan. "
            "Make it with pad(capacity), and each coarser level with downsample(..., capacity=...)."
        )
    levels.append(sites)
    source = source._fork()  # so that these capacities do not become the source's own
    yield from ((sites.coords, source.coords), (sites.batch, source.batch))
    if sites._index is not None:
        yield sites._index, source._indexed()[0]
    for window, taps in sites._submanifold.items():
        yield from _map_copies(taps, source._plan_submanifold(window))
    for key, (child, taps) in sites._generated.items():
        other, planned = source._plan_generated("copy_", *key, len(child) if child._padded else None)
        yield from _map_copies(taps, planned)
        yield from _site_copies(child, other, levels)


def _map_copies(taps: Taps, source: Taps) -> Copies:
    for side in 0, 1:
        if taps.store.get(("splits", side)) is not None:  # a CPU's lists vary in size, and are made again on demand
            del taps.store["splits", side], taps.store["columns", side]
    for (name, side), array in taps.store.items():
        if array is not None and name != "source":
            plan = source.reversed() if side else source
            yield array, plan._lists().columns if name == "columns" else getattr(plan, name)
