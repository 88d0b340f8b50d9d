"""SparseTensor: a row of features for each of a set of sites."""

import math
from dataclasses import dataclass
from typing import Any

from voxloom.frameworks import Array, common_framework, framework_of
from voxloom.frameworks.base import FLOAT_TYPES
from voxloom.frameworks.checks import MAX_ROWS, as_integer, check_array, check_same_rows
from voxloom.frameworks.trees import register_torch_tree, register_tree
from voxloom.primitives import CSR, Adjacency, gather, spmm
from voxloom.sparse import rows
from voxloom.sparse.capacity import copy_sites, pad_sites
from voxloom.sparse.sites import Sites, require_torch
from voxloom.sparse.window import Axes, Size, make_window


@dataclass(init=False, repr=False, eq=False)  # DistributedDataParallel looks for outputs inside dataclasses
class SparseTensor:
    """Features on the occupied voxels of one or more clouds. It is immutable.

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

    __slots__ = ("__weakref__", "_checked", "_features", "_sites")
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
        framework = common_framework("SparseTensor", features=features, coords=coords._coords)
        check_array("SparseTensor", "features", framework, features, ("M", "C"), FLOAT_TYPES)
        check_same_rows("SparseTensor", "features", features, "coords", coords._coords)
        self._features, self._sites, self._checked = features, coords, True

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

    def __repr__(self) -> str:
        channels = getattr(self._features, "shape", "?")[-1]  # frameworks print trees of placeholders
        return f"SparseTensor(channels={channels}, sites={self._sites})"

    def with_features(self, features: Array) -> "SparseTensor":
        """Other features on the same sites."""
        return SparseTensor(features, self._sites)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """`torch.Tensor.to` on the features. The sites and their planned maps follow them to their device."""
        require_torch("to", self._features)
        features = self._features.to(*args, **kwargs)
        return SparseTensor(features, self._sites.to(features.device, non_blocking=kwargs.get("non_blocking", False)))

    def pin_memory(self) -> "SparseTensor":
        """This tensor and its planned maps, in page-locked memory. A DataLoader calls this."""
        require_torch("pin_memory", self._features)
        return SparseTensor(self._features.pin_memory(), self._sites._map(lambda array: array.pin_memory()))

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
        """Overwrite a padded PyTorch tensor, and every map planned on it, with another scan. Returns `self`.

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
        coords, batch = _take(self._sites, kept)
        sites = Sites(coords, batch=batch, shape=self.shape, batch_size=self.batch_size)
        return trusted_tensor(gather(self._features, kept), sites)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        """The sum, a missing site counting as zero. Unless both share one `Sites`, it is on their sorted union."""
        if not isinstance(other, SparseTensor):
            return NotImplemented
        check_tensor("add", self)
        check_tensor("add", other)
        a, b = self._sites, other._sites
        framework = common_framework("add", x=self._features, other=other._features)
        mine, theirs = ((t._features.shape[1], framework.dtype(t._features), t._sites.ndim) for t in (self, other))
        if mine != theirs or a.shape != b.shape:
            raise ValueError(
                f"add: channels, type, axes and shape are {(*mine, a.shape)} and {(*theirs, b.shape)}. Make them equal."
            )
        if a is b:
            return trusted_tensor(self._features + other._features, a)
        same = make_window("add", a.ndim, 1, 1, 0, 1)
        coords, batch = _take(b, rows.true_rows(a._plan_onto(same, b).table[0] < 0)[0])
        clouds = None if a.batch_size is None or b.batch_size is None else max(a.batch_size, b.batch_size)
        coords, batch = framework.concat([a.coords, coords], 0), framework.concat([a.batch, batch], 0)
        union = Sites(coords, batch=batch, shape=a.shape, batch_size=clouds).downsample(1)
        first, second = (gather(t._features, t._sites._plan_onto(same, union).table[0]) for t in (self, other))
        return trusted_tensor(first + second, union)

    def dense(self) -> Array:
        """The features on the whole grid, (B, C, *shape), with zeros at empty voxels."""
        shape, framework = self._required_shape("dense"), framework_of(self._features)
        cell_rows, cells = rows.dense_cells(self.coords, self.batch, shape=shape, batch_size=self.batch_size)
        clouds, channels, volume = framework.rows(cell_rows), self._features.shape[1], math.prod(shape)
        edges = Adjacency(CSR(None, framework.reshape(cell_rows, (-1, 1))), cells, CSR(None, cells[:, None]))
        grid = framework.reshape(spmm(self._features, None, edges), (clouds, volume, channels))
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
        cells, coords, batch = rows.occupied_cells(dense)
        by_cell = framework.permute(dense, (0, *range(2, 2 + axes), 1))
        features = gather(framework.reshape(by_cell, (framework.rows(dense) * math.prod(shape), channels)), cells)
        return cls(features, coords, batch=batch, shape=shape, batch_size=clouds)

    def to_sparse_coo(self) -> Any:
        """A PyTorch COO tensor of size (B, *shape, C). The features must be a PyTorch tensor."""
        import torch

        shape = self._required_shape("to_sparse_coo")
        if not torch.is_tensor(self._features):
            raise TypeError(f"to_sparse_coo: features is a {framework_of(self._features).name} array. Use PyTorch.")
        x = self.prune(self.batch >= 0) if self._sites._padded else self
        size = len(rows.clouds(x.batch, batch_size=x.batch_size)[0]), *shape, x._features.shape[1]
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

    def _required_shape(self, caller: str) -> Axes:
        check_tensor(caller, self)
        if self.shape is None:
            raise ValueError(
                f"{caller}: this tensor has no shape, so its grid is unbounded. Pass shape when making it."
            )
        return self.shape


def trusted_tensor(features: Array, sites: Sites, checked: bool = True) -> SparseTensor:
    """Wrap an operator's result, without the checks. Unless `checked`, they are left to whatever reads it."""
    if checked:
        sites._await()
    x = SparseTensor.__new__(SparseTensor)
    x._features, x._sites, x._checked = features, sites, checked
    return x


def check_tensor(caller: str, x: object, *, planning: bool = False) -> None:
    """Require a valid tensor. A caller that is `planning` a map leaves it to that step to check the sites."""
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{caller}: x is of type {type(x).__name__}. Pass vl.SparseTensor(features, coords).")
    if not planning or not x._checked:
        x._sites._verify()
    if not x._checked:  # a framework has rebuilt it, around any features at all
        x.with_features(x._features)


register_tree(
    SparseTensor, lambda x: ((x._features, x._sites), None), lambda _, parts: trusted_tensor(parts[0], parts[1], False)
)
register_torch_tree(
    SparseTensor, lambda x: ([x._features], x._sites), lambda sites, parts: trusted_tensor(parts[0], sites, False)
)


def _take(sites: Sites, kept: Array) -> tuple[Array, Array]:
    return gather(sites.coords, kept), gather(sites.batch[:, None], kept)[:, 0]
