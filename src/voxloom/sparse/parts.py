"""What the fuser, capture and export ask of a sparse tensor, ours or a drop-in's.

- `features`; and `_with(features)`, the same sites with other features.
- `_row_batch`: each row's cloud where some rows may be padding, else None.
- `_apart()`, which gives its `Parts` and never waits for a GPU.
- The class method `_together(features, sites, context)`, which makes one around padded or traced arrays.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from voxloom.frameworks import Array
from voxloom.sparse.window import Axes


class Parts(NamedTuple):
    """A sparse tensor taken apart.

    Attributes:
        features: (M, C).
        coords: (M, D) integers, with any strides. They may not have been checked yet.
        batch: (M,) likewise.
        shape: The size of the grid, or None.
        batch_size: The number of clouds, or None.
        sites: Its `Sites`, if it has them already and no site repeats; else None.
        context: Whatever else its class needs to make another.
    """

    features: Array
    coords: Array
    batch: Array
    shape: Axes | None
    batch_size: int | None
    sites: Any
    context: Hashable = None

    @classmethod
    def on(cls, features: Array, sites: Any, context: Hashable = None) -> "Parts":
        return cls(features, sites._coords, sites._batch, sites.shape, sites.batch_size, sites, context)


def is_sparse(value: object) -> bool:
    return hasattr(type(value), "_apart")
