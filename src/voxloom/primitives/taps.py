"""Taps: for each output row and kernel tap, the one input row that feeds it, if any."""

from voxloom.frameworks import Array, Op, Spec, framework_of
from voxloom.frameworks.eager import capturing, check_not_capturing, launches_eagerly
from voxloom.primitives.adjacency import CSR, Adjacency
from voxloom.runtime.dispatch import Kernel


def _reversed_shapes(table: Spec, source: Spec) -> tuple[Spec]:
    return (Spec((table.shape[0], source.shape[0]), "int32"),)


def _layout_shapes(table: Spec, **options: bool) -> tuple[Spec]:
    return (Spec((None,), "int32"),)


def _list_shapes(table: Spec) -> tuple[Spec, Spec]:
    rows = table.shape[1]
    return Spec((None if rows is None else rows + 1,), "int32"), Spec((None,), "int32")


# (table,) -> (splits, columns), never on CUDA
_list = Op("list_taps", Kernel("list_taps", "voxloom.primitives.{}.taps"), _list_shapes)

# (table, source) -> (table,)
_reverse = Op("reverse_taps", Kernel("reverse_taps", "voxloom.primitives.{}.taps"), _reversed_shapes, strided=(1,))

# (table,) -> (layout,): the forms of a table that the Triton kernels read, each packed into one array.
# `schedule_taps` also takes `lean`, and `pair_taps` takes `symmetric`.
_schedule = Op("schedule_taps", Kernel("schedule_taps", "voxloom.primitives.{}.schedule"), _layout_shapes)
_pairs = Op("pair_taps", Kernel("pair_taps", "voxloom.primitives.{}.taps"), _layout_shapes)


class Taps:
    """A plan with at most one input per output and tap, and at most one output per input and tap.

    The plan and its reversal share one store of arrays, filled on demand, and do not refer to each other.

    Args:
        store: `store["table", 0]` is (K, M) int32: the input row under each tap of each output, or -1.
            `store["source", 0]` is any array with a row per input. Side 1 is the reversal.
        side: Which side of the store this plan reads.
        symmetric: Whether tap t reversed is tap K - 1 - t, so that one table serves both ways.
    """

    def __init__(self, store: dict[tuple[str, int], Array], side: int = 0, symmetric: bool = False) -> None:
        self.store, self.side, self.symmetric = store, side, symmetric
        self.lean = False  # whether to save memory on the schedule, at some cost in speed

    @classmethod
    def from_table(cls, table: Array, source: Array, *, symmetric: bool = False) -> "Taps":
        """Wrap a table, whose indices are trusted."""
        return cls({("table", 0): table, ("source", 0): source}, 0, symmetric)

    def reversed(self) -> "Taps":
        """The plan with inputs and outputs swapped. A symmetric plan has no need of one."""
        return Taps(self.store, 1 - self.side)

    @property
    def table(self) -> Array:
        store = self.store
        if self.side and ("table", 1) not in store:
            check_not_capturing(store["table", 0])
            (store["table", 1],) = _reverse(store["table", 0], store["source", 0])
        return store["table", self.side]

    @property
    def schedule(self) -> Array:
        """The table laid out for `conv` in Triton; None elsewhere, and for so few taps that it seldom pays."""
        return self._layout("schedule", _schedule, lean=self.lean) if self.table.shape[0] > 8 else None

    def schedule_if_reused(self) -> Array:
        """`schedule`, but None the first time. For one use, `conv` is quicker with a lean one of its own, or none."""
        store, key = self.store, ("schedule", self.side)
        if key in store:
            return store[key]
        if ("used", self.side) not in store and launches_eagerly(self.table):
            store["used", self.side] = None
            return None
        return self.schedule

    @property
    def pairs(self) -> Array:
        """The table laid out for `conv_weight` in Triton, or None elsewhere."""
        return self._layout("pairs", _pairs, symmetric=self.symmetric)

    def edges(self, *, reversible: bool) -> Adjacency:
        """The same links without their taps, as pooling needs them; `reversible` if a gradient will."""
        backward = (self if self.symmetric else self.reversed())._lists() if reversible else None
        return Adjacency(self._lists(), None, backward)

    def _lists(self) -> CSR:
        store, side = self.store, self.side
        if ("columns", side) not in store:
            check_not_capturing(self.table)
            framework = framework_of(self.table)
            # A GPU skips gaps for free, and a CPU mispredicts them. While tracing, the device is unknown.
            if framework.uses_triton(self.table) or framework.needs_sizes(self.table):
                lists = None, framework.copy(framework.permute(self.table, (1, 0)))
            else:
                lists = _list(self.table)  # type: ignore[assignment]
            store["splits", side], store["columns", side] = lists
        return CSR(store["splits", side], store["columns", side])

    def _layout(self, name: str, op: Op, **options: bool) -> Array:
        key = name, self.side
        if key not in self.store:
            table = self.table
            if launches_eagerly(table) and capturing(table):  # it would hold nothing until the graph is replayed
                return None
            self.store[key] = op(table, **options)[0] if framework_of(table).uses_triton(table) else None
        return self.store[key]
