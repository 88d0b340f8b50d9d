"""Taps: for each output row and kernel tap (or kernel offset), the one input row that feeds it, if any."""

from typing import Any, NamedTuple

from voxloom.frameworks import Array, Op, Spec, framework_of
from voxloom.primitives.adjacency import CSR, Adjacency
from voxloom.runtime.dispatch import Kernel


class Taps(NamedTuple):
    """A kernel map: at most one input per output and tap, and at most one output per input and tap.

    It is a value, which its table defines. The other layouts follow from the table, and are made when first asked for.
    A map and its reversal share those, but do not refer to each other, so that they die without the garbage collector.

    Attributes:
        layouts: Arrays by name. "table" is (K, M) int32: the input row under each tap of each output, or -1.
        reversed_layouts: Those of the reversal. Its "outputs" is any array with a row per input of this map.
        symmetric: Whether tap t reversed is tap K - 1 - t, so that one table serves both ways.
    """

    layouts: dict[str, Array]
    reversed_layouts: dict[str, Array]
    symmetric: bool = False

    @classmethod
    def from_table(cls, table: Array, inputs: Array, *, symmetric: bool = False) -> "Taps":
        """Wrap a table, whose indices are trusted. `inputs` is any array with a row per input."""
        return cls({"table": table}, {"outputs": inputs}, symmetric)

    def reversed(self) -> "Taps":
        """The map with inputs and outputs swapped. A symmetric map has no need of one."""
        return Taps(self.reversed_layouts, self.layouts)

    @property
    def table(self) -> Array:
        layouts = self.layouts
        if "table" not in layouts:
            check_not_capturing(layouts["outputs"])
            (layouts["table"],) = _reverse(self.reversed_layouts["table"], layouts["outputs"])
        return layouts["table"]

    def schedule(self, *, lean: bool = False) -> Array:
        """The outputs in the order that suits `conv` in Triton; None elsewhere, and for too few taps to repay it.

        A `lean` one is far smaller, and a little slower to follow. Whichever is made first is kept.
        """
        if "schedule" in self.layouts:
            return self.layouts["schedule"]
        if self.table.shape[0] <= 8:
            return self.layouts.setdefault("schedule", None)
        return self._for_triton("schedule", _schedule, lean=lean)

    def pairs(self) -> Array:
        """The links of each tap, for `conv_weight` in Triton; None elsewhere."""
        if "pairs" in self.layouts:
            return self.layouts["pairs"]
        return self._for_triton("pairs", _pairs, symmetric=self.symmetric)

    def csr(self) -> CSR:
        """The inputs of each output, without their taps."""
        layouts, table = self.layouts, self.table
        if "columns" not in layouts:
            check_not_capturing(table)
            framework = framework_of(table)
            # A GPU skips gaps for free, and a CPU mispredicts them. While tracing, the device is unknown.
            if framework.uses_triton(table) or framework.needs_sizes(table) or framework.is_exporting():
                layouts["columns"] = framework.copy(framework.permute(table, (1, 0)))
            else:
                layouts["splits"], layouts["columns"] = _list(table)
        return CSR(layouts.get("splits"), layouts["columns"])

    def adjacency(self, *, reversible: bool) -> Adjacency:
        """The map as pooling needs it; `reversible` if a gradient will be asked for."""
        backward = (self if self.symmetric else self.reversed()).csr() if reversible else None
        return Adjacency(self.csr(), None, backward)

    def _for_triton(self, name: str, op: Op, **options: Any) -> Array:
        table = self.table
        framework = framework_of(table)
        if not (framework.uses_triton(table) or framework.is_exporting()) or framework.capturing(table):
            return None
        (self.layouts[name],) = op(table, **options)
        return self.layouts[name]


def check_not_capturing(array: Array) -> None:
    """Refuse to make a plan that will be cached, as it would hold garbage until the graph was replayed."""
    if framework_of(array).capturing(array):
        raise RuntimeError(
            "A kernel map is not planned yet, and cannot be while a CUDA graph is captured. Run the same step once "
            "before the capture, with its backward pass if it has one."
        )


def _list_shapes(table: Spec) -> tuple[Spec, Spec]:
    rows = table.shape[1]
    return Spec((None if rows is None else rows + 1,), "int32"), Spec((None,), "int32")


def _reversed_shapes(table: Spec, source: Spec) -> tuple[Spec]:
    return (Spec((table.shape[0], source.shape[0]), "int32"),)


def _schedule_shapes(table: Spec, *, lean: bool) -> tuple[Spec]:
    return (Spec((None,), "int32"),)


def _pairs_shapes(table: Spec, *, symmetric: bool) -> tuple[Spec]:
    return (Spec((None,), "int32"),)


# Returns (splits, columns). Never called on CUDA.
_list = Op("list_taps", Kernel("list_taps", "voxloom.primitives.{}.taps"), _list_shapes)
_reverse = Op("reverse_taps", Kernel("reverse_taps", "voxloom.primitives.{}.taps"), _reversed_shapes, strided=(1,))
_schedule = Op("schedule_taps", Kernel("schedule_taps", "voxloom.primitives.{}.schedule"), _schedule_shapes)
_pairs = Op("pair_taps", Kernel("pair_taps", "voxloom.primitives.{}.taps"), _pairs_shapes)
