"""SparseTensor: a row of features for each of a set of sites."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_same_rows
from voxloom.frameworks.trees import register_torch_tree, register_tree
from voxloom.primitives import CSR, Adjacency, gather, spmm
from voxloom.sparse import flattening, plans, rows
from voxloom.sparse.capacity import copy_sites, pad_sites
from voxloom.sparse.parts import Parts
from voxloom.sparse.sites import Sites, require_torch
from voxloom.sparse.window import Axes, Size, make_window


@dataclass(init=False, repr=False, eq=False)  # DistributedDataParallel looks for outputs inside dataclasses
class SparseTensor:
    """Features on the occupied voxels of one or more clouds. Only `copy_` changes it.

    `+` and `-` of two tensors give the union of their sites, and `*` the first one's: a missing site counts as zero.
    `*` and `/` also take a number, or an array that broadcasts to the features.

    Args:
        features: (M, C) floats.
        coords: (M, D) integer voxel indices, or `Sites`, whose planned maps are then shared.
        batch: As for `Sites`.
        shape: As for `Sites`.
        batch_size: As for `Sites`.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[5.0], [7.0]]), np.array([[2], [0]]), shape=(4,))
    >>> x.dense().tolist()
    [[[7.0, 0.0, 5.0, 0.0]]]
    """

    __slots__ = ("__weakref__", "_features", "_sites")
    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to this class
    _features: Array

    def __init__(
        self,
        features: Array,
        coords: Array | Sites,
        *,
        batch: Array = None,
        shape: Size | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not isinstance(coords, Sites):
            coords = Sites(coords, batch=batch, shape=shape, batch_size=batch_size)
        elif batch is not None or shape is not None or batch_size is not None:
            raise TypeError("SparseTensor: coords is Sites, which has its own batch, shape and batch_size. Omit them.")
        _check_features(features, coords)
        self._features, self._sites = features, coords

    @property
    def features(self) -> Array:
        return self._features

    @property
    def sites(self) -> Sites:
        return self._sites

    @property
    def coords(self) -> Array:
        return self._sites.coords

    @property
    def batch(self) -> Array:
        return self._sites.batch

    @property
    def shape(self) -> Axes | None:
        """The size of the grid, if it has one."""
        return self._sites.shape

    @property
    def batch_size(self) -> int | None:
        return self._sites.batch_size

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._features, self._sites = state[1]["_features"], state[1]["_sites"]  # 0.1.0 pickled a third slot

    def __repr__(self) -> str:
        channels = getattr(self._features, "shape", "?")[-1]  # frameworks print trees of placeholders
        return f"SparseTensor(channels={channels}, sites={self._sites})"

    def with_features(self, features: Array) -> "SparseTensor":
        """Other features on the same sites."""
        return SparseTensor(features, self._sites)

    def detach(self) -> "SparseTensor":
        """The same tensor, without a gradient."""
        return _wrap(framework_of(self._features).stop_gradient(self._features), self._sites)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """`torch.Tensor.to` on the features. The sites and their planned maps follow them to their device."""
        require_torch("to", self._features)
        features = self._features.to(*args, **kwargs)
        return SparseTensor(features, self._sites.to(features.device, non_blocking=kwargs.get("non_blocking", False)))

    def pin_memory(self) -> "SparseTensor":
        """This tensor and its planned maps, in page-locked memory. A DataLoader calls this."""
        require_torch("pin_memory", self._features)
        return SparseTensor(
            self._features.pin_memory(), flattening.moved(self._sites, lambda array: array.pin_memory())
        )

    def pad(self, capacity: int) -> "SparseTensor":
        """These rows, then rows of zeros with batch -1, up to `capacity`. Pad first, and plan afterwards.

        >>> import numpy as np, voxloom as vl
        >>> x = vl.SparseTensor(np.array([[5.0]]), np.array([[2]])).pad(3)
        >>> x.features.tolist(), x.batch.tolist()
        ([[5.0], [0.0], [0.0]], [0, -1, -1])
        """
        check_tensor("pad", self)
        sites, origins = pad_sites(self._sites, as_integer("pad", "capacity", capacity, 0, MAX_ROWS))
        return trusted_tensor(gather(self._features, origins), sites)

    def copy_(self, source: "SparseTensor") -> "SparseTensor":
        """Overwrite a PyTorch tensor, and every map planned on it, with another scan. Returns `self`.

        No buffer moves, so a CUDA graph captured on this tensor can be replayed on the new scan. The source is moved,
        padded and planned as needed. If it does not fit, nothing is overwritten. No gradient is recorded.
        """
        if not isinstance(source, SparseTensor):
            raise TypeError(f"copy_: source is of type {type(source).__name__}. Pass a SparseTensor.")
        for x in self, source:
            check_tensor("copy_", x)
            require_torch("copy_", x._features)
        mine, theirs = ((x._features.shape[1], x._sites.ndim, x.shape, x.batch_size) for x in (self, source))
        if mine != theirs:
            raise ValueError(
                f"copy_: channels, axes, shape and batch_size are {mine} here, but {theirs} in source. Make them equal."
            )
        copy_sites(self._sites, source._sites)
        count = len(source._sites)
        features = self._features.detach()
        features[:count], features[count:] = source._features.detach(), 0
        return self

    def prune(self, keep: Array) -> "SparseTensor":
        """The rows where `keep`, (M,) bool, is true, in their order."""
        check_tensor("prune", self)
        framework = common_framework("prune", features=self._features, keep=keep)
        check_array("prune", "keep", framework, keep, ("M",), ("bool",))
        check_same_rows("prune", "keep", keep, "features", self._features)
        (kept,) = rows.true_rows(keep)
        return trusted_tensor(gather(self._features, kept), self._sites._derive(*_take(self._sites, kept), self.shape))

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        return _on_union("add", operator.add, self, other) if isinstance(other, SparseTensor) else NotImplemented

    def __sub__(self, other: "SparseTensor") -> "SparseTensor":
        return _on_union("subtract", operator.sub, self, other) if isinstance(other, SparseTensor) else NotImplemented

    def __neg__(self) -> "SparseTensor":
        return self.with_features(-self._features)

    def __mul__(self, other: "SparseTensor | Array | float") -> "SparseTensor":
        if isinstance(other, SparseTensor):
            _check_alike("multiply", self, other)
            other = other._features if other._sites is self._sites else _features_on(other, self._sites)
        return self.with_features(self._features * self._factor("multiply", other))

    __rmul__ = __mul__

    def __truediv__(self, other: Array | float) -> "SparseTensor":
        if isinstance(other, SparseTensor):
            return NotImplemented
        return self.with_features(self._features / self._factor("divide", other))

    def _factor(self, caller: str, factor: Any) -> Any:
        if isinstance(factor, Real):
            return float(factor)
        common_framework(caller, x=self._features, factor=factor)
        sizes = list(zip(tuple(factor.shape)[::-1], tuple(self._features.shape)[::-1]))
        if len(factor.shape) > 2 or not all(None in pair or 1 in pair or pair[0] == pair[1] for pair in sizes):
            raise ValueError(
                f"{caller}: the factor has shape {tuple(factor.shape)}, and features {tuple(self._features.shape)}. "
                "Pass a number, or an array of shape (C,), (M, 1) or (M, C)."
            )
        return factor

    def dense(self) -> Array:
        """The features on the whole grid, (B, C, *shape), with zeros at empty voxels."""
        shape, framework = self._required_shape("dense"), framework_of(self._features)
        sites = self._sites._coords, self._sites._batch, self._sites._last_cloud
        cell_rows, cells = rows.dense_cells(*sites, shape=shape, batch_size=self.batch_size)
        clouds, channels, volume = framework.rows(cell_rows), self._features.shape[1], math.prod(shape)
        adjacency = Adjacency(CSR(None, framework.reshape(cell_rows, (-1, 1))), cells, CSR(None, cells[:, None]))
        grid = framework.reshape(spmm(self._features, None, adjacency), (clouds, volume, channels))
        flat = framework.reshape(framework.permute(grid, (0, 2, 1)), (clouds, channels * volume))  # now contiguous
        return framework.reshape(flat, (clouds, channels, *shape))

    @classmethod
    def from_dense(cls, dense: Array) -> "SparseTensor":
        """The voxels of a (B, C, *shape) array where any channel is not zero, sorted."""
        framework = common_framework("from_dense", dense=dense)
        axes = min(max(len(dense.shape) - 2, 1), 4)
        check_array("from_dense", "dense", framework, dense, ("B", "C", *"XYZT"[:axes]), FLOAT_TYPES)
        clouds, channels, *shape = dense.shape
        if (clouds or 1) * math.prod(shape) > MAX_ROWS:
            raise ValueError(f"from_dense: shape {tuple(dense.shape)} has over {MAX_ROWS:,} cells. Split the batch.")
        cells, coords, batch, last_cloud = rows.occupied_cells(dense)
        by_cell = framework.permute(dense, (0, *range(2, 2 + axes), 1))
        features = gather(framework.reshape(by_cell, (framework.rows(dense) * math.prod(shape), channels)), cells)
        x = cls(features, coords, batch=batch, shape=shape, batch_size=clouds)
        if clouds is None:  # a traced array, whose last clouds may be empty
            x._sites._last_cloud = last_cloud
        return x

    def to_sparse_coo(self) -> Any:
        """A PyTorch COO tensor of size (B, *shape, C). The features must be a PyTorch tensor."""
        import torch

        shape = self._required_shape("to_sparse_coo")
        if not torch.is_tensor(self._features):
            raise TypeError(f"to_sparse_coo: features is a {framework_of(self._features).name} array. Use PyTorch.")
        x = self.prune(self._sites._batch >= 0)
        size = len(rows.clouds(x.batch, x._sites._last_cloud, batch_size=x.batch_size)[0]), *shape, x._features.shape[1]
        indices = torch.cat([x.batch[None], x.coords.T]).long()
        return torch.sparse_coo_tensor(indices, x._features, size, check_invariants=True)

    @classmethod
    def from_sparse_coo(cls, coo: Any) -> "SparseTensor":
        """The entries of a PyTorch COO tensor of size (B, *shape, C), dense in C. Duplicates are summed."""
        import torch

        if not torch.is_tensor(coo) or not coo.is_sparse or coo.dense_dim() != 1 or coo.sparse_dim() < 2:
            raise TypeError(
                "from_sparse_coo: coo is not a PyTorch COO tensor of size (B, *shape, C) with only C dense. "
                "Make one with dense.to_sparse(dense.ndim - 1)."
            )
        coo = coo.coalesce()
        indices = coo.indices()
        return cls(coo.values(), indices[1:].T, batch=indices[0], shape=coo.shape[1:-1], batch_size=coo.shape[0])

    # What any library's sparse tensor offers: see `sparse.parts`.

    _with = with_features

    @property
    def _row_batch(self) -> Array:
        return self._sites._batch

    def _apart(self) -> Parts:
        return Parts.on(self._features, self._sites)

    @classmethod
    def _together(cls, features: Array, sites: Sites, context: None) -> "SparseTensor":
        return SparseTensor(features, sites)

    def _required_shape(self, caller: str) -> Axes:
        check_tensor(caller, self)
        if self.shape is None:
            raise ValueError(
                f"{caller}: this tensor has no shape, so its grid is unbounded. Pass shape when making it."
            )
        return self.shape


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Join the channels of tensors that have the same sites. The rows come in the order of the first.

    >>> import numpy as np, voxloom as vl
    >>> x = vl.SparseTensor(np.array([[1.0], [2.0]]), np.array([[0], [5]]))
    >>> vl.cat([x, 10 * x]).features.tolist()
    [[1.0, 10.0], [2.0, 20.0]]
    """
    if not isinstance(tensors, tuple | list) or not tensors:
        raise TypeError(f"cat: tensors is {tensors!r}. Pass a list of one or more SparseTensors.")
    for x in tensors:
        check_tensor("cat", x)
    sites, columns = tensors[0]._sites, []
    for x in tensors:
        if x._sites is sites:
            columns.append(x._features)
        else:
            _check_alike("cat", tensors[0], x)
            (order,) = rows.matched_rows(_same_site(x._sites, sites), sites._batch, x._sites._batch, caller="cat")
            columns.append(gather(x._features, order))
    return _wrap(framework_of(columns[0]).concat(columns, 1), sites)


def trusted_tensor(features: Array, sites: Sites) -> SparseTensor:
    """Wrap an operator's result, which needs no checks, once its sites have passed theirs."""
    if sites._pending is not None:
        plans.verify(sites)
    return _wrap(features, sites)


def check_tensor(caller: str, x: object, *, planning: bool = False) -> None:
    """Require a valid tensor: a framework may have rebuilt it around any arrays at all.

    A caller that is `planning` a map leaves it to that step to verify the sites.
    """
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{caller}: x is of type {type(x).__name__}. Pass vl.SparseTensor(features, coords).")
    if not planning:
        plans.verify(x._sites)
    _check_features(x._features, x._sites)


def _check_features(features: Array, sites: Sites) -> None:
    if framework_of(sites._coords).plainly_features_of(features, sites._coords):
        return
    framework = common_framework("SparseTensor", features=features, coords=sites._coords)
    check_array("SparseTensor", "features", framework, features, ("M", "C"), FLOAT_TYPES)
    check_same_rows("SparseTensor", "features", features, "coords", sites._coords)


def _wrap(features: Array, sites: Sites) -> SparseTensor:
    x = SparseTensor.__new__(SparseTensor)
    x._features, x._sites = features, sites
    return x


def _check_alike(caller: str, a: SparseTensor, b: SparseTensor) -> None:
    check_tensor(caller, a)
    check_tensor(caller, b)
    common_framework(caller, x=a._features, other=b._features)
    mine, theirs = ((x._sites.ndim, x.shape) for x in (a, b))
    if mine != theirs:
        raise ValueError(f"{caller}: the tensors' axes and shapes are {mine} and {theirs}. Make them equal.")


def _on_union(caller: str, combine: Callable[[Array, Array], Array], x: SparseTensor, y: SparseTensor) -> SparseTensor:
    """Combine two tensors row by row: on their sites if they share one `Sites`, and else on their sorted union."""
    _check_alike(caller, x, y)
    framework, a, b = framework_of(x._features), x._sites, y._sites
    mine, theirs = ((t._features.shape[1], framework.dtype(t._features)) for t in (x, y))
    if mine != theirs:
        raise ValueError(f"{caller}: the tensors' channels and types are {mine} and {theirs}. Make them equal.")
    if a is b:
        return _wrap(combine(x._features, y._features), a)
    coords, batch = _take(b, rows.true_rows(_same_site(a, b)[0] < 0)[0])
    both = a._derive(framework.concat([a._coords, coords], 0), framework.concat([a._batch, batch], 0), a.shape)
    if a.batch_size is not None and b.batch_size is not None:
        both._batch_size, both._states_clouds = max(a.batch_size, b.batch_size), a._states_clouds or b._states_clouds
    else:
        lasts = framework.concat([sites._last_cloud for sites in (a, b) if sites.batch_size is None], 0)
        stated = (a.batch_size or b.batch_size or 0) - 1
        both._batch_size, (both._last_cloud,) = None, rows.last_cloud(framework.where(lasts < stated, stated, lasts))
    union = both.downsample(1)
    return _wrap(combine(_features_on(x, union), _features_on(y, union)), union)


def _same_site(source: Sites, target: Sites) -> Array:
    """(1, M): the source's row on each site of the target, or -1."""
    return plans.between(source, target, make_window("Sites", source.ndim, 1, 1, 0, 1)).table


def _features_on(x: SparseTensor, sites: Sites) -> Array:
    return gather(x._features, _same_site(x._sites, sites)[0])


def _take(sites: Sites, kept: Array) -> tuple[Array, Array]:
    return gather(sites._coords, kept), gather(sites._batch[:, None], kept)[:, 0]


register_tree(SparseTensor, lambda x: ((x._features, x._sites), None), lambda _, parts: _wrap(*parts))
register_torch_tree(SparseTensor, lambda x: ([x._features], x._sites), lambda sites, parts: _wrap(parts[0], sites))
