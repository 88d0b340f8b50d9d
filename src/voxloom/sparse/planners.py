"""The operators that work out, from coordinates alone, which site feeds which.

A set of sites is (index, coords, batch), all int32. The index speeds up look-ups, in a layout that is each back
end's own. Rows with batch -1 are padding: they feed nothing, and nothing feeds them. A `window` is a plain tuple
with the fields of `Window`. A table is (taps, outputs), as `Taps` takes it.
"""

import math
from typing import Any

from voxloom.frameworks import Op, Spec
from voxloom.runtime.dispatch import Kernel

_INDEX = Spec((None,), "int32")


def _sites_specs(rows: Any, ndim: int) -> tuple[Spec, ...]:
    return _INDEX, Spec((rows, ndim), "int32"), Spec((rows,), "int32")


def _index_shapes(coords: Spec, batch: Spec | None, **options: Any) -> tuple[Spec, ...]:
    return *_sites_specs(*coords.shape), Spec((None, 0), "int32")


def _table_shapes(*sites: Spec, window: Any) -> tuple[Spec]:
    return (Spec((math.prod(window[0]), sites[-1].shape[0]), "int32"),)


def _generated_shapes(*sites: Spec, window: Any, capacity: int | None, **options: Any) -> tuple[Spec, ...]:
    return *_sites_specs(capacity, len(window[0])), Spec((math.prod(window[0]), capacity), "int32")


# (coords, batch or None, *, shape, batch_size) -> (index, coords, batch, padding). Takes int32 or int64, checks
# the sites, and returns copies. `padding` has no columns, and at least one row if any site is padding.
index_sites = Op("index_sites", Kernel("index_sites", "voxloom.sparse.{}.index"), _index_shapes)

# (*sites, *, window) -> (table,), for a centred window from the sites to themselves.
plan_submanifold = Op("plan_submanifold", Kernel("plan_submanifold", "voxloom.sparse.{}.lookup"), _table_shapes)

# (*input sites, *output sites, *, window) -> (table,)
plan_onto = Op("plan_onto", Kernel("plan_onto", "voxloom.sparse.{}.lookup"), _table_shapes)

# (*sites, *, window, transposed, shape, capacity) -> (*output sites, table). The outputs are all that some input
# feeds within their `shape`, sorted by (batch, *coords), then padded with zero coords up to any `capacity`.
plan_generated = Op("plan_generated", Kernel("plan_generated", "voxloom.sparse.{}.generate"), _generated_shapes)
