"""The operators that work out, from coordinates alone, which site feeds which.

A set of sites is (index, coords, batch), all int32. The index speeds up look-ups, in a layout that is each back
end's own. Rows with batch -1 are padding: they feed nothing, and nothing feeds them. A `window` is a plain tuple
with the fields of `Window`. A table is (taps, outputs), as `Taps` takes it.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from voxloom.frameworks import Op, Spec
from voxloom.runtime.dispatch import Buffer, Kernel, backend_for
from voxloom.sparse.census import check_generated
from voxloom.sparse.limits import check_table
from voxloom.sparse.window import Window

_INDEX = Spec((None,), "int32")


def _sites_specs(rows: Any, ndim: int) -> tuple[Spec, ...]:
    return _INDEX, Spec((rows, ndim), "int32"), Spec((rows,), "int32")


def _index_shapes(coords: Spec, batch: Spec | None, **options: Any) -> tuple[Spec, ...]:
    return *_sites_specs(*coords.shape), Spec((None, 0), "int32")


def _table_shapes(*sites: Spec, window: Any) -> tuple[Spec]:
    return (Spec((math.prod(window[0]), sites[-1].shape[0]), "int32"),)


def _generated_shapes(*sites: Spec, window: Any, capacity: int | None, **options: Any) -> tuple[Spec, ...]:
    return *_sites_specs(capacity, len(window[0])), Spec((math.prod(window[0]), capacity), "int32")


def start_indexing(coords: Buffer, *others: Any) -> tuple[tuple[Buffer, ...], Callable[[], bool]] | None:
    """The function of this name in `cuda.index`, or None if a registered back end may lay indexes out otherwise."""
    return _cuda_index().start_indexing(coords, *others) if backend_for("cuda") is None else None


@cache
def _cuda_index() -> Any:
    return import_module("voxloom.sparse.cuda.index")


def _onto(*sites: Buffer, window: Any) -> tuple[Buffer, ...]:
    check_table(math.prod(window[0]), sites[2].shape[0])  # of the reversed map
    return _onto_kernel(*sites, window=window)


def _generated(*sites: Buffer, window: Any, **options: Any) -> tuple[Buffer, ...]:
    check_table(math.prod(window[0]), options["capacity"] or 0)
    check_generated(sites[1], sites[2], Window(*window), options["transposed"], options["shape"])
    return _generated_kernel(*sites, window=window, **options)


def _check_map(table: Buffer, inputs: Buffer, outputs: Buffer, *, taps: int) -> tuple[Buffer]:
    fits = table.shape == (taps, len(outputs)) and table.dtype == inputs.dtype
    if not fits or (len(outputs) and not -1 <= table.min() <= table.max() < len(inputs)):
        raise ValueError(
            "Sites: a kernel map does not fit its sites, as happens when a function is mapped over every array of a "
            "SparseTensor. Change only the features, with with_features."
        )
    return (table + 0,)


def _checked_shapes(table: Spec, inputs: Spec, outputs: Spec, *, taps: int) -> tuple[Spec]:
    return (Spec((taps, outputs.shape[0]), "int32"),)


# (coords, batch or None, *, shape, batch_size) -> (index, coords, batch, padding). Takes int32 or int64 with any
# strides, checks the sites, and returns copies. `padding` has no columns, and at least one row if any site is padding.
index_sites = Op("index_sites", Kernel("index_sites", "voxloom.sparse.{}.index"), _index_shapes, strided=(0, 1))

# (*sites, *, window) -> (table,), for a centred window from the sites to themselves.
plan_submanifold = Op("plan_submanifold", Kernel("plan_submanifold", "voxloom.sparse.{}.lookup"), _table_shapes)

# (*input sites, *output sites, *, window) -> (table,)
_onto_kernel = Kernel("plan_onto", "voxloom.sparse.{}.lookup")
plan_onto = Op("plan_onto", _onto, _table_shapes)

# (*sites, *, window, transposed, shape, capacity) -> (*output sites, table). The outputs are all that some input
# feeds within their `shape`, sorted by (batch, *coords), then padded with zero coords up to any `capacity`.
_generated_kernel = Kernel("plan_generated", "voxloom.sparse.{}.generate")
plan_generated = Op("plan_generated", _generated, _generated_shapes)

# (table, the inputs' batch, the outputs' batch, *, taps) -> (a copy of the table,), if no kernel would stray on it.
check_map = Op("check_map", _check_map, _checked_shapes)
