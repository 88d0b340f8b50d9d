"""Sites for callers whose rows may repeat a site, which `Sites` refuses."""

from typing import Any

from voxloom.frameworks import Array, Op, Spec, framework_of
from voxloom.keys.layout import key_layout, pack_field
from voxloom.primitives import CSR, Adjacency, gather, segment_max, spmm
from voxloom.runtime.buffers import arange, cast, namespace, stable_order
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse import Sites, plans
from voxloom.sparse.limits import DuplicateSiteError


class Distinct:
    """Rows of (batch, *coords), of which all but the lowest on each site are padding.

    Attributes:
        sites: With a row for each of the caller's.
        lowest: (N,) the lowest row on each row's site, or None if no site repeats.
    """

    def __init__(self, sites: Sites, lowest: Array = None) -> None:
        self.sites, self.lowest = sites, lowest

    @classmethod
    def of(cls, caller: str, coords: Array, batch: Array, shape: Any, batch_size: int) -> "Distinct":
        try:
            found = cls(Sites(coords, batch=batch, shape=shape, batch_size=batch_size))
            plans.verify(found.sites)
        except DuplicateSiteError:  # raised after the other checks, so the sites fit in a key
            lowest, kept = _lowest_rows(coords, batch)
            found = cls(Sites(coords, batch=kept, shape=shape, batch_size=batch_size), lowest)
        if not framework_of(batch).is_exporting() and batch.shape[0] and int(batch.min()) < 0:
            raise ValueError(f"{caller}: a row has batch index -1. Number the clouds from 0 to {batch_size - 1}.")
        return found

    def spread(self, y: Array) -> Array:
        """Give every row the value of the lowest row on its site."""
        return y if self.lowest is None else gather(y, self.lowest)

    def sum(self, x: Array) -> Array:
        """Give the lowest row on each site the sum of all that are there, and the others 0."""
        return x if self.lowest is None else spmm(x, None, self._copies())

    def max(self, x: Array) -> Array:
        """Likewise. Every tied row gets the whole gradient."""
        return x if self.lowest is None else segment_max(x, self._copies(), every_tie=True)

    def _copies(self) -> Adjacency:
        to_lowest = CSR(None, framework_of(self.lowest).reshape(self.lowest, (-1, 1)))
        splits, members, _ = Adjacency(to_lowest, self.lowest).backward
        return Adjacency(CSR(splits, members), self.lowest, to_lowest)


def _lowest_rows_forward(coords: Buffer, batch: Buffer) -> tuple[Buffer, Buffer]:
    xp, columns = namespace(batch), [cast(batch, "int64"), *cast(coords, "int64").T]
    low, high = xp.stack([xp.stack([column.min(), column.max()]) for column in columns], 1).tolist()
    keys: Buffer = sum(map(pack_field, columns, key_layout(low, high).fields))
    order = stable_order(keys)
    lowest = cast(order[xp.searchsorted(keys[order], keys)], "int32")
    return lowest, xp.where(lowest == arange(len(lowest), lowest), cast(batch, "int32"), -1)


def _lowest_rows_shapes(coords: Spec, batch: Spec) -> tuple[Spec, Spec]:
    return Spec(batch.shape, "int32"), Spec(batch.shape, "int32")


# Returns the lowest row on each row's site; and the batch, with -1 for every other row.
_lowest_rows = Op("lowest_rows", _lowest_rows_forward, _lowest_rows_shapes)
