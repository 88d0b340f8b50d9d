"""Reading a kernel map: as a rulebook, or as a list of links per output."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from voxloom.frameworks import Array, Op, Spec, array_tree
from voxloom.primitives import Taps
from voxloom.runtime.buffers import cast, full, namespace
from voxloom.runtime.dispatch import Buffer

if TYPE_CHECKING:
    from voxloom.sparse.sites import Sites


@array_tree()
@dataclass(frozen=True, eq=False)
class Rulebook:
    """Every link of a kernel map, sorted by tap and then input row. All are int64.

    Attributes:
        taps: (L,) numbered with the kernel's last axis fastest.
        inputs: (L,) input rows.
        outputs: (L,) output rows.
        counts: (K,) links per tap.
    """

    taps: Array
    inputs: Array
    outputs: Array
    counts: Array


@array_tree()
@dataclass(frozen=True, eq=False)
class TapLists:
    """The links of each output, in order of tap, as `csr_conv` takes them. All are int64.

    Attributes:
        indices: (L,) input rows.
        taps: (L,) the tap of each.
        splits: (M + 1,): output i owns the entries from `splits[i]` up to `splits[i + 1]`.
    """

    indices: Array
    taps: Array
    splits: Array


class KernelMap:
    """Which input row feeds which output row through which tap. `Sites` makes these.

    Attributes:
        sites: The output's sites.

    >>> import numpy as np, voxloom as vl
    >>> book = vl.Sites(np.array([[0], [1]])).subm_map(3).rulebook()
    >>> book.taps.tolist(), book.inputs.tolist(), book.outputs.tolist()
    ([0, 1, 1, 2], [0, 0, 1, 1], [1, 0, 1, 0])
    """

    def __init__(self, sites: "Sites", taps: Taps) -> None:
        self.sites, self._taps = sites, taps

    def rulebook(self) -> Rulebook:
        return Rulebook(*_rulebook(self._taps.reversed().table))

    def lists(self) -> TapLists:
        return TapLists(*_tap_lists(self._taps.table))


def _rulebook_forward(reverse: Buffer) -> tuple[Buffer, ...]:
    linked = reverse >= 0
    taps, inputs = namespace(reverse).where(linked)
    return taps + 0, inputs + 0, cast(reverse[linked], "int64"), linked.sum(1)  # + 0: the two share one buffer


def _tap_lists_forward(table: Buffer) -> tuple[Buffer, ...]:
    xp, linked = namespace(table), table.T >= 0
    splits = xp.concatenate([full((1,), 0, table, "int64"), xp.cumsum(linked.sum(1), 0)])
    return cast(table.T[linked], "int64"), xp.where(linked)[1] + 0, splits


def _rulebook_shapes(reverse: Spec) -> tuple[Spec, Spec, Spec, Spec]:
    return _LINKS, _LINKS, _LINKS, Spec(reverse.shape[:1], "int64")


def _tap_lists_shapes(table: Spec) -> tuple[Spec, Spec, Spec]:
    return _LINKS, _LINKS, _LINKS


_LINKS = Spec((None,), "int64")
_rulebook = Op("rulebook", _rulebook_forward, _rulebook_shapes)
_tap_lists = Op("tap_lists", _tap_lists_forward, _tap_lists_shapes)
