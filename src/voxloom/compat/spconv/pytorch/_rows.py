"""A tensor's `indices`, and the sites that are planned on them."""

from typing import Any

import torch

from voxloom.compat._distinct import Distinct
from voxloom.frameworks.torch import is_exporting
from voxloom.runtime.torch_internals import version


class Rows:
    """Shared by the tensors that have the same `indices`. Either form is made from the other on first use.

    Callers edit `indices` in place, so the sites hold a copy, and are made afresh once it is out of date.
    """

    def __init__(self, indices: torch.Tensor | None, distinct: Any = None) -> None:
        self._indices, self._distinct = indices, distinct
        self._column = distinct.sites._batch if indices is None else indices
        self._stamp: Any = None
        self.device = self._column.device

    @property
    def count(self) -> int:
        """Unlike `len`, this may be symbolic."""
        return self._column.shape[0]

    @property
    def indices(self) -> torch.Tensor:
        if self._indices is None:
            sites = self._distinct.sites
            with torch.inference_mode(False):  # so that it counts its edits
                self._indices = torch.cat([sites._batch[:, None], sites._coords], 1)
            self._stamp = _stamp(self._indices)
        return self._indices

    def distinct(self, caller: str, spatial_shape: list[int], batch_size: int) -> Distinct:
        if not self._current(spatial_shape, batch_size):
            indices = self.indices
            self._distinct = Distinct.of(caller, indices[:, 1:], indices[:, 0], spatial_shape, batch_size)
            self._stamp = _stamp(indices)
        return self._distinct

    def known_sites(self, spatial_shape: list[int], batch_size: int) -> Any:
        """The sites, if they have been made already and none repeats."""
        return (
            self._distinct.sites if self._current(spatial_shape, batch_size) and self._distinct.lowest is None else None
        )

    def _current(self, spatial_shape: list[int], batch_size: int) -> bool:
        found = self._distinct
        same_grid = found and (found.sites.shape, found.sites.batch_size) == (tuple(spatial_shape), batch_size)
        return same_grid and not self._edited()

    def _edited(self) -> bool:
        if self._indices is None:
            return False
        if isinstance(self._stamp, int):
            return self._stamp != version(self._indices)
        return not torch.equal(self._stamp, self._indices)


def _stamp(indices: torch.Tensor) -> Any:
    """The count of edits, or a copy where that count is not kept or could miss an edit through NumPy."""
    return indices.clone() if (indices.is_cpu and not is_exporting()) or indices.is_inference() else version(indices)
