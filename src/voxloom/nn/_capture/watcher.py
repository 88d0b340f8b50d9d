"""Establishing that padding cannot reach a module's result, by watching each call that it makes on tensors.

voxloom's sparse operators skip padding rows. Any other code may touch a padded tensor only through functions that are
known to work row by row, and may never learn its length. Nothing at all may wait for the GPU.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from voxloom.runtime.torch_internals import tree_flatten


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SKIP_PADDING = tuple(
    f"voxloom.{name}"
    for name in _names(
        "compat._distinct compat.spconv compat.MinkowskiEngine frameworks keys nn primitives runtime sparse"
    )
)
# Functions in there that would tell their caller of padding.
_EXCEPT = _names("""__len__ __repr__ get_indice_pairs indice_pair_num indice_pairs insert on_features pair_bwd pair_fwd
    query scatter_nd select_by_index size""")

_WAITS = _names("""__bool__ __int__ __float__ __index__ item tolist cpu numpy array equal allclose nonzero argwhere
    unique unique_consecutive masked_select bincount repeat_interleave tensor as_tensor asarray from_numpy repr""")
_SAME_FOR_ANY_ROWS = _names("dim ndim dtype device layout is_cuda is_cpu is_nested is_floating_point requires_grad")
# These keep rows apart, or else lose the rows' axis, which shows in the result.
_ROW_BY_ROW = _names("""linear layer_norm group_norm rms_norm relu relu6 leaky_relu prelu elu selu celu gelu silu mish
    glu softplus hardtanh hardswish hardsigmoid logsigmoid truediv floordiv mod invert and or xor masked_fill to type
    type_as float half double bfloat16 int long bool contiguous clone detach zeros_like ones_like full_like view reshape
    flatten unflatten squeeze unsqueeze cat concat stack split chunk unbind sum mean prod max min amax amin argmax
    argmin norm std var any all logsumexp""")
_ALONG_A_DIM = {"softmax": 1, "log_softmax": 1, "normalize": 2, "cumsum": 1}  # the place of that argument
_ONLY_IN_TRAINING = {"dropout": 2, "batch_norm": 5}  # they mix rows or draw numbers; the place of `training`


class Refusal(Exception):
    """Why a module cannot be replayed, as a clause."""


class Watcher(TorchFunctionMode):
    """Raises `Refusal` for the first call that could let padding through.

    Args:
        capacities: The lengths by which a padded axis is told. The list may grow.
    """

    def __init__(self, capacities: Sequence[int]) -> None:
        super().__init__()
        self._capacities, self._paused = capacities, False
        self._refusal: Refusal | None = None

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self._refusal is not None:  # even if the module has caught it
            raise self._refusal

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def refuse(self, what: str) -> NoReturn:
        frames = takewhile(lambda frame: _module_of(frame) != __package__, _frames())
        theirs = [frame for frame in frames if not _module_of(frame).startswith(("torch.", "voxloom."))]
        place = f", at line {theirs[0].f_lineno} of {theirs[0].f_code.co_filename}" if theirs else ""
        self._refusal = self._refusal or Refusal(f"it {what}{place}")
        raise self._refusal

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, caller = kwargs or {}, None if self._paused else _caller()
        if caller is None:
            return function(*args, **kwargs)
        name = _name(function)
        if name in _WAITS or (name == "where" and len(args) + len(kwargs) == 1) or _indexes_by_mask(name, args):
            self.refuse(f"waits for the GPU ({name.strip('_')})")
        padded = [] if caller == "sparse" else self._padded((args, kwargs))
        if not padded or name in _SAME_FOR_ANY_ROWS:
            return function(*args, **kwargs)
        if name in ("shape", "size"):
            sizes = tuple(_RowCount(self) if size in self._capacities else size for size in args[0].shape)
            axis = (*args[1:], *kwargs.values())
            return sizes[axis[0]] if axis else sizes
        rows = padded[0].shape[0]
        if self._by_rows(padded, rows) and _row_by_row(name, args, kwargs, padded):
            result = function(*args, **kwargs)
            if self._by_rows([leaf for leaf in _leaves(result) if torch.is_tensor(leaf)], rows):
                return result
        self.refuse(f"calls {name} on a tensor with a row per site, which would let padding rows count")

    def _padded(self, values: Any) -> list[torch.Tensor]:
        tensors = filter(torch.is_tensor, _leaves(values))
        return [tensor for tensor in tensors if any(size in self._capacities for size in tensor.shape)]

    def _by_rows(self, tensors: list[torch.Tensor], rows: int) -> bool:
        """Whether each has these rows as its first axis, and no other that is padded."""
        return all(
            t.shape[:1] == (rows,) and not any(size in self._capacities for size in t.shape[1:]) for t in tensors
        )


class _RowCount:
    """Stands in a shape for a padded length. The others can be read, but any use of this one is refused."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def _used(self, *_: Any) -> NoReturn:
        self._watcher.refuse("reads a number of rows")

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = __repr__ = __hash__ = _used  # type: ignore[assignment]
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = _used


def _row_by_row(name: str, args: Any, kwargs: dict[str, Any], padded: list[torch.Tensor]) -> bool:
    if name in ("getitem", "setitem"):
        first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        whole = (isinstance(first, slice) and first == slice(None)) or (first is Ellipsis and args[0].ndim > 1)
        return whole and padded[0] is args[0] and not any(t is leaf for t in padded for leaf in _leaves(args[1]))
    if name in ("matmul", "mm"):
        return len(padded) == 1 and padded[0] is args[0]
    if name in _ALONG_A_DIM:
        dim = kwargs.get("dim", (*args, None, None)[_ALONG_A_DIM[name]])
        return isinstance(dim, int) and dim % args[0].ndim != 0
    if name in _ONLY_IN_TRAINING:
        return kwargs.get("training", (*args, *[None] * 5)[_ONLY_IN_TRAINING[name]]) is False
    return name in _ROW_BY_ROW or _is_pointwise(name)


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, form).tags for form in packet.overloads())


def _indexes_by_mask(name: str, args: Any) -> bool:
    return name in ("getitem", "setitem") and any(getattr(i, "dtype", None) is torch.bool for i in _leaves(args[1]))


def _leaves(values: Any) -> list[Any]:
    return tree_flatten(values)[0]


def _name(function: Any) -> str:
    """A function's plain name: "add" for `add_`, `__iadd__` and `__radd__`, and a property's own for its getter."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    if name in _WAITS:  # `__int__` is not `int`
        return name
    variant = re.fullmatch("__[ir](add|sub|mul|div|truediv|floordiv|pow|and|or)__", name)
    return variant[1] if variant else name.strip("_")


def _frames() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if _module_of(frame) != __name__:
            yield frame


def _module_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "")


def _caller() -> str | None:
    """Who makes the present call: "sparse" for code that skips padding, None for Triton, and else "other"."""
    entry = None  # the outermost of an unbroken run of voxloom's functions
    for frame in _frames():
        module = _module_of(frame)
        if entry is None and "triton" in (_module_of(f).partition(".")[0] for f in (frame, frame.f_back or frame)):
            return None  # Triton, or code that it has generated
        if module.startswith("voxloom."):
            if not module.startswith(_SKIP_PADDING):
                return "other"
            entry = frame.f_code.co_name
        elif entry is not None or not module.startswith("torch.") or module.startswith("torch.nn.modules."):
            break
    return "other" if entry is None or entry in _EXCEPT else "sparse"
