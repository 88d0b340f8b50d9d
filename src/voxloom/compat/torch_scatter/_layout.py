"""A tensor of any shape, with an index broadcast along one axis, as rows in segments."""

import math

import torch
from torch import Tensor

from voxloom.compat.torch_scatter.utils import broadcast
from voxloom.frameworks import common_framework
from voxloom.frameworks.base import INTEGER_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array
from voxloom.primitives.maxima import segment_argmax
from voxloom.primitives.reduction import FEATURE_TYPES, WIDER
from voxloom.segments.grouping import Segments, group_rows


class Layout:
    """Axes on which the index is constant become channels. Every place on the others is a lane, with its own segments.

    Attributes:
        rows: (length · lanes, channels): `src`, with the lanes of each place along `dim` side by side.
        segments: Likewise (count · lanes) of them.
    """

    def __init__(
        self, caller: str, src: Tensor, index: Tensor, dim: int, count: int | None, indptr: Tensor | None = None
    ) -> None:
        """If `index` was made from an `indptr`, it may hold -1, and needs no sorting."""
        framework = common_framework(caller, src=src, index=index)
        check_array(caller, "src", framework, src, ("N",) * max(src.dim(), 1), (*FEATURE_TYPES, "bool"))
        check_array(caller, "index", framework, index, ("N",) * index.dim(), INTEGER_TYPES)
        dim = as_integer(caller, "dim", dim, -src.dim(), src.dim() - 1) % src.dim()
        count = None if count is None else as_integer(caller, "dim_size", count, 0, MAX_ROWS)
        varying = []
        if index.shape != src.shape[dim : dim + 1]:
            index = broadcast(index, src, dim)
            varying = [axis for axis in range(src.dim()) if axis != dim and index.stride(axis) and src.size(axis) != 1]
            kept = sorted([dim, *varying])
            index = index[tuple(slice(None if axis in kept else 1) for axis in range(src.dim()))].movedim(dim, 0)
        self._axes = [dim, *varying, *(axis for axis in range(src.dim()) if axis != dim and axis not in varying)]
        self._rest = [src.size(axis) for axis in self._axes[1:]]
        self._lanes, self._channels = math.prod(self._rest[: len(varying)]), math.prod(self._rest[len(varying) :])
        self.length, self.dtype = src.size(dim), src.dtype
        self.rows = self.flatten(src.long() if src.dtype == torch.bool else src)
        if not src.numel() or self._lanes > 1:
            self.count = count if count is not None else int(index.max()) + 1 if index.numel() else 0
            self.segments = self._lane_by_lane(caller, index, skipping=indptr is not None)
            return
        if indptr is None:
            self.segments = group_rows(caller, index.flatten(), count, skipping=False)
        else:
            splits = indptr[(0,) * (indptr.dim() - 1)].to(torch.int32, copy=True)
            order = torch.arange(self.length, dtype=torch.int32, device=src.device)
            self.segments = Segments(splits, order, index.int().view(-1, 1), splits.diff())
        self.count = len(self.segments.counts)

    def _lane_by_lane(self, caller: str, index: Tensor, *, skipping: bool) -> Segments:
        as_integer(caller, "the number of values", len(self.rows), 0, MAX_ROWS)
        count = as_integer(caller, "the number of results", self.count * self._lanes, 0, MAX_ROWS)
        lanes = torch.arange(self._lanes, device=index.device)
        index = index.reshape(self.length, -1).long() if self.rows.numel() else lanes.new_zeros(self.length, 1)
        return group_rows(caller, (index * self._lanes + lanes).flatten().clamp_(min=-1), count, skipping=skipping)

    def flatten(self, tensor: Tensor) -> Tensor:
        """A tensor shaped like `src` or like the result, as rows."""
        tensor = tensor.permute(self._axes)
        return tensor.reshape(len(tensor) * self._lanes, self._channels)

    def unflatten(self, rows: Tensor, length: int) -> Tensor:
        """The inverse of `flatten`, for a tensor of this length along `dim`."""
        return rows.reshape(length, *self._rest).movedim(tuple(range(len(self._axes))), self._axes).contiguous()

    def sum(self) -> Tensor:
        return self.unflatten(self.segments.reduce(self.rows, "sum").to(self.dtype), self.count)

    def counts(self) -> Tensor:
        """How many values each result has, but at least 1."""
        return self.unflatten(self.segments.counts.clamp(min=1)[:, None].expand(-1, self._channels), self.count)

    def mean(self, out: Tensor | None, rounding: str) -> Tensor:
        """What `out` holds is added before the division."""
        if out is None and self.dtype.is_floating_point:
            return self.unflatten(self.segments.reduce(self.rows, "mean"), self.count)
        total = self.sum() if out is None else out.add_(self.sum())
        return total.div_(self.counts(), rounding_mode=None if self.dtype.is_floating_point else rounding)

    def extreme(self, reduce: str) -> Tensor:
        return self.unflatten(self.segments.reduce(self.rows, reduce).to(self.dtype), self.count)

    def extreme_with_places(self, reduce: str, out: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also where each lies along `dim`. That is the length if there is none, or if `out` holds one as good."""
        wider = WIDER.get(str(self.dtype).removeprefix("torch."))
        rows = self.rows.to(getattr(torch, wider)) if wider else self.rows
        values, winners = segment_argmax(rows, self.segments.adjacency, smallest=reduce == "min")
        places = winners.long().div_(max(self._lanes, 1), rounding_mode="floor").masked_fill_(winners < 0, self.length)
        values, places = self.unflatten(values.to(self.dtype), self.count), self.unflatten(places, self.count)
        if out is None:
            return values, places
        kept = (places == self.length) | (out <= values if reduce == "min" else out >= values)
        return out.copy_(torch.where(kept, out, values)), places.masked_fill_(kept, self.length)


def indexed(caller: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> Layout:
    """The layout of a call whose result has the size of `out`, or else `dim_size`."""
    return Layout(caller, src, index, dim, dim_size if out is None else out.size(dim))
