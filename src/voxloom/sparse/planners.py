"""The operators that work out, from coordinates alone, which site feeds which.

Each takes sites as int32 `coords` and `batch`. Rows with batch -1 are padding: they feed nothing, and nothing feeds
them. An `index` speeds up look-ups, in a layout that is each back end's own. Where none can be kept, as inside
`jax.jit`, a planner builds one for the length of the call. A table is (taps, outputs), as `Taps` takes it.

The kernels beneath take each set of sites as (index, coords, batch), and the geometry as one `Window`.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from voxloom.frameworks import Op, Spec
from voxloom.runtime.buffers import cast, full, namespace
from voxloom.runtime.dispatch import Buffer, Kernel, backend_for
from voxloom.sparse.counting import check_generated
from voxloom.sparse.limits import check_table
from voxloom.sparse.window import Axes, Window

_index_sites = Kernel("index_sites", "voxloom.sparse.{}.index")
_plan_submanifold = Kernel("plan_submanifold", "voxloom.sparse.{}.lookup")
_plan_onto = Kernel("plan_onto", "voxloom.sparse.{}.lookup")
_find_sites = Kernel("find_sites", "voxloom.sparse.{}.lookup")
_plan_generated = Kernel("plan_generated", "voxloom.sparse.{}.generate")


def start_indexing(coords: Buffer, *others: Any) -> tuple[tuple[Buffer, ...], Callable[[], None]] | None:
    """The function of this name in `cuda.index`, or None if a registered back end may lay indexes out otherwise."""
    return _cuda_index().start_indexing(coords, *others) if backend_for("cuda") is None else None


@cache
def _cuda_index() -> Any:
    return import_module("voxloom.sparse.cuda.index")


def _indexed(coords: Buffer, batch: Buffer, index: Buffer) -> tuple[Buffer, ...]:
    return _index_sites(coords, batch, shape=None, batch_size=None) if index is None else (index, coords, batch)


def _index_spec(kept: bool) -> Spec:
    return Spec((None if kept else 0,), "int32")


def _table_spec(kernel: Axes, outputs: Any) -> Spec:
    return Spec((math.prod(kernel), outputs), "int32")


def _index_shapes(
    coords: Spec, batch: Spec | None, *, shape: Axes | None, batch_size: int | None, keep_index: bool
) -> tuple[Spec, Spec, Spec]:
    return Spec(coords.shape, "int32"), Spec(coords.shape[:1], "int32"), _index_spec(keep_index)


def _index(coords: Buffer, batch: Buffer, *, keep_index: bool, **limits: Any) -> tuple[Buffer, ...]:
    """Check sites of int32 or int64, with any strides. Returns copies of them, and their index."""
    index, coords, batch = _index_sites(coords, batch, **limits)
    return coords, batch, index if keep_index else index[:0]


def _submanifold_shapes(
    coords: Spec, batch: Spec, index: Spec | None, *, kernel: Axes, stride: Axes, padding: Axes, dilation: Axes
) -> tuple[Spec]:
    return (_table_spec(kernel, batch.shape[0]),)


def _submanifold(*sites: Buffer, **window: Axes) -> tuple[Buffer, ...]:
    """The table of a centred window, from the sites to themselves."""
    return _plan_submanifold(*_indexed(*sites), window=Window(**window))


def _onto_shapes(
    coords: Spec,
    batch: Spec,
    index: Spec | None,
    target_coords: Spec,
    target_batch: Spec,
    target_index: Spec | None,
    *,
    kernel: Axes,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
) -> tuple[Spec]:
    return (_table_spec(kernel, target_batch.shape[0]),)


def _onto(*sites: Buffer, **window: Axes) -> tuple[Buffer, ...]:
    """The table from one set of sites to another."""
    check_table(math.prod(window["kernel"]), sites[1].shape[0])  # of the reversed map
    return _plan_onto(*_indexed(*sites[:3]), *_indexed(*sites[3:]), window=Window(**window))


def _find_shapes(
    coords: Spec, batch: Spec, index: Spec | None, queries: Spec, query_batch: Spec | None, *, kernel: Axes
) -> tuple[Spec]:
    return (_table_spec(kernel, queries.shape[0]),)


def _find(
    coords: Buffer, batch: Buffer, index: Buffer, queries: Buffer, query_batch: Buffer, *, kernel: Axes
) -> tuple[Buffer, ...]:
    """The table onto a block of voxels from each query on. Queries may repeat, and may be any int32 or int64."""
    check_table(math.prod(kernel), queries.shape[0])
    clouds = full((queries.shape[0],), 0, queries) if query_batch is None else query_batch
    narrow, narrow_clouds = cast(queries, "int32"), cast(clouds, "int32")
    if (narrow.dtype, narrow_clouds.dtype) != (queries.dtype, clouds.dtype):
        fits = (narrow == queries).all(1) & (narrow_clouds == clouds)
        narrow_clouds = namespace(queries).where(fits, narrow_clouds, -1)
    ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
    return _find_sites(*_indexed(coords, batch, index), narrow, narrow_clouds, window=Window(kernel, ones, zeros, ones))


def _generated_shapes(
    coords: Spec,
    batch: Spec,
    index: Spec | None,
    *,
    kernel: Axes,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    transposed: bool,
    shape: Axes | None,
    capacity: int | None,
) -> tuple[Spec, Spec, Spec, Spec]:
    sites = Spec((capacity, len(kernel)), "int32"), Spec((capacity,), "int32"), _index_spec(index is not None)
    return *sites, _table_spec(kernel, capacity)


def _generated(
    coords: Buffer,
    batch: Buffer,
    index: Buffer,
    *,
    transposed: bool,
    shape: Axes | None,
    capacity: int | None,
    **geometry: Axes,
) -> tuple[Buffer, ...]:
    """Every site within `shape` that some input feeds, as coords, batch and index; and the table onto them.

    They are sorted by (batch, *coords), then padded with zero coords up to any `capacity`.
    """
    window = Window(**geometry)
    check_table(math.prod(window.kernel), capacity or 0)
    check_generated(coords, batch, window, transposed, shape)
    options = {"window": window, "transposed": transposed, "shape": shape, "capacity": capacity}
    new_index, *sites, table = _plan_generated(*_indexed(coords, batch, index), **options)
    return *sites, new_index[:0] if index is None else new_index, table


index_sites = Op("index_sites", _index, _index_shapes, strided=(0, 1))
plan_submanifold = Op("plan_submanifold", _submanifold, _submanifold_shapes)
plan_onto = Op("plan_onto", _onto, _onto_shapes)
find_sites = Op("find_sites", _find, _find_shapes)
plan_generated = Op("plan_generated", _generated, _generated_shapes)
