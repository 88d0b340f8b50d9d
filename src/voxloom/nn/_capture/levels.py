"""The sites inside a graph: each set is padded to a capacity, and planned without a wait."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from voxloom.frameworks.torch import graphs
from voxloom.nn._capture.watcher import Refusal, Watcher
from voxloom.sparse import Sites, plans
from voxloom.sparse.counting import check_generated
from voxloom.sparse.cuda.generate import generated_count, plan_generated, start_generating
from voxloom.sparse.cuda.index import STATUS_WORDS, check_status, enter_sites
from voxloom.sparse.limits import check_table
from voxloom.sparse.parts import Parts
from voxloom.sparse.window import Axes, Window

LEAST_CAPACITY = 1100  # so that clouds too small to fill a GPU share one graph
_HEADROOM = 1.15


class Level(NamedTuple):
    """Padded sites, and the place of the argument that they are, or were generated from."""

    coords: torch.Tensor
    batch: torch.Tensor
    shape: Axes | None
    place: int
    generated: bool

    def true_rows(self, status: list[int], parts: Parts) -> int | None:
        """After a replay, its number of rows without padding; or None if they overflowed, or the sites are bad."""
        if self.generated:
            count = generated_count(status)
            return count if count is not None and count <= self.batch.shape[0] else None
        try:
            check_status(status, parts.coords, parts.batch, parts.shape, parts.batch_size)
        except ValueError:
            return None
        return parts.batch.shape[0]

    def copy(self, count: int, parts: Parts) -> Sites:
        return _sites(self.coords[:count].clone(), self.batch[:count].clone(), self.shape, parts)


class Capacities(list[int]):
    """The rows of each level: the arguments', then those generated, in order.

    No two are equal, and each is odd, so that the length of an axis tells whether it is padded, and at which level.

    Args:
        least: Those of a graph that is being replaced.
        taken: The lengths of axes that are not padded, which no capacity may equal.
    """

    def __init__(self, least: Sequence[int], taken: set[int]) -> None:
        self._least, self._taken = list(least), taken

    def add(self, count: int) -> int:
        """Make room for the next level, given its rows in an example."""
        capacity = max(int(count * _HEADROOM), LEAST_CAPACITY, *self._least[len(self) : len(self) + 1]) | 1
        while capacity in self or capacity in self._taken:
            capacity += 2
        self.append(capacity)
        return capacity


class Planner:
    """Makes the levels of one run of a module. The run with a watcher also adds the capacities of generated levels."""

    def __init__(self, capacities: Capacities, watcher: Watcher | None) -> None:
        self.levels: list[Level] = []
        self.statuses: list[torch.Tensor] = []
        self._capacities, self._watcher = capacities, watcher
        self._entered: torch.cuda.Event | None = None
        self._tables: list[torch.Tensor] = []  # kept for `graphs.branch`

    def enter(self, place: int, coords: torch.Tensor, batch: torch.Tensor, parts: Parts) -> Sites:
        """The sites of an argument, from its padded buffers."""
        index, coords, batch = enter_sites(coords, batch)
        if self._watcher is None and index.is_cuda:
            self._entered = torch.cuda.current_stream().record_event()
        return self._adopt(_sites(coords, batch, parts.shape, parts), index, place, False)

    def _generate(
        self, place: int, sites: Sites, window: Window, transposed: bool, shape: Axes | None, stated: int | None
    ) -> tuple[Sites, torch.Tensor]:
        if stated is not None:
            raise Refusal("it gives a level a capacity of its own")
        inputs: Any = sites._cache[plans.INDEX], sites._coords, sites._batch
        check_generated(sites._coords, sites._batch, window, transposed, shape)
        if self._watcher is not None:
            with self._watcher.paused():
                table = plan_generated(*inputs, window=window, transposed=transposed, shape=shape, capacity=None)[3]
                check_table(table.shape[0], self._capacities.add(table.shape[1]))
        capacity = self._capacities[len(self.levels)]
        with nullcontext() if self._entered is None else graphs.branch(self._entered):  # beside the earlier layers
            index, coords, batch, table = start_generating(inputs, window, transposed, shape, capacity)
        self._tables.append(table)
        return self._adopt(sites._derive(coords, batch, shape), index, place, True), table

    def _adopt(self, sites: Sites, index: torch.Tensor, place: int, generated: bool) -> Sites:
        sites._cache[plans.INDEX], sites._cache[plans.GENERATOR] = index, partial(self._generate, place)
        self.levels.append(Level(sites._coords, sites._batch, sites.shape, place, generated))
        self.statuses.append(index[:STATUS_WORDS])
        return sites


def _sites(coords: torch.Tensor, batch: torch.Tensor, shape: Axes | None, like: Parts) -> Sites:
    last_cloud = None if like.sites is None else like.sites._last_cloud
    return object.__new__(Sites)._fill(coords, batch, shape, like.batch_size, last_cloud)
