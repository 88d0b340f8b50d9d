"""A residual U-Net on sparse tensors."""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import torch
from torch import nn

from voxloom.frameworks.checks import as_integer, as_integers
from voxloom.nn._blocks import Residual, Step, Unit
from voxloom.nn._convolution import SparseConv, SparseConvTranspose, SubMConv, check_axes
from voxloom.primitives import Taps
from voxloom.sparse import Sites, SparseTensor
from voxloom.sparse.convolution import prepare
from voxloom.sparse.tensor import check_tensor, trusted_tensor
from voxloom.sparse.window import centered_window, make_window


class _Level(NamedTuple):
    near: Step
    same: Step


class SparseUNet(nn.Module):
    """A residual U-Net that gives `out_channels` values for each input site, in the input's order.

    Each level below the first halves the resolution with a convolution of size and stride 2.
    `channels=(32, 32, 64, 128, 256), up_channels=(256, 128, 96, 96), blocks=2` is MinkUNet-18.

    Args:
        in_channels: Features per input site.
        out_channels: Values per output site, such as one logit per class.
        channels: The width of each level on the way down, finest first.
        up_channels: The width of each level on the way up, coarsest first, one fewer. By default as on the way down.
        blocks: Residual blocks per level, each way.
        ndim: The number of axes.

    >>> import torch, voxloom as vl
    >>> x = vl.SparseTensor(torch.ones(3, 4), torch.tensor([[0, 0, 0], [0, 0, 1], [9, 0, -5]]))
    >>> vl.nn.SparseUNet(4, 19, channels=(8, 16))(x).features.shape
    torch.Size([3, 19])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        channels: Sequence[int] = (16, 32, 64, 128),
        up_channels: Sequence[int] | None = None,
        blocks: int = 1,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        if not isinstance(channels, Sized) or not 1 <= len(channels) <= 16:
            raise ValueError(f"SparseUNet: channels is {channels!r}. Pass a width for each of 1 to 16 levels.")
        down = as_integers("SparseUNet", "channels", channels, len(channels), 1)
        up = (
            down[-2::-1]
            if up_channels is None
            else _per_step("SparseUNet", "up_channels", up_channels, len(down) - 1, 1)
        )
        in_channels = as_integer("SparseUNet", "in_channels", in_channels, 1)
        blocks, ndim = as_integer("SparseUNet", "blocks", blocks, 1, 64), as_integer("SparseUNet", "ndim", ndim, 1, 4)

        def stage(inputs: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(Residual(outputs if block else inputs, outputs, ndim) for block in range(blocks))

        self._near = centered_window("SparseUNet", ndim, 3, 1)
        self._halve = make_window("SparseUNet", ndim, 2, 2, 0, 1)
        self.stem = nn.ModuleList(Unit(SubMConv(c, down[0], 3, bias=False, ndim=ndim)) for c in (in_channels, down[0]))
        self.down = nn.ModuleList(Unit(SparseConv(c, c, 2, stride=2, bias=False, ndim=ndim)) for c in down[:-1])
        self.encoder = nn.ModuleList(stage(a, b) for a, b in zip(down, down[1:]))  # noqa: RUF007
        self.up = nn.ModuleList(
            Unit(SparseConvTranspose(a, b, 2, stride=2, bias=False, ndim=ndim)) for a, b in zip((down[-1], *up), up)
        )
        self.decoder = nn.ModuleList(stage(width + skip, width) for width, skip in zip(up, down[-2::-1]))
        self.head = nn.Linear((*down, *up)[-1], as_integer("SparseUNet", "out_channels", out_channels, 1))

    def plan(self, sites: Sites, *, capacities: Sequence[int] | None = None) -> Sites:
        """Plan every kernel map now, so that a call on these sites only applies them. Returns `sites`.

        Args:
            sites: The input's sites.
            capacities: For each level below the first, the number of rows to pad it to.
        """
        if not isinstance(sites, Sites):
            raise TypeError(f"SparseUNet.plan: sites is of type {type(sites).__name__}. Pass Sites, such as x.sites.")
        check_axes("SparseUNet.plan", sites, len(self._near.kernel))
        if capacities is not None:
            level = sites
            for capacity in _per_step("SparseUNet.plan", "capacities", capacities, len(self.down), 0):
                level = level.downsample(2, capacity=capacity)
        levels, steps = self._plans(sites)
        for _, _, taps in (*(level.near for level in levels), *steps, *(step.reversed() for step in steps)):
            taps.table, taps.schedule, self.training and taps.pairs  # noqa: B018 (each is built when first read)
        return sites

    def forward(self, x: SparseTensor) -> SparseTensor:
        check_tensor("SparseUNet", x, planning=True)
        check_axes("SparseUNet", x.sites, len(self._near.kernel))
        levels, steps = self._plans(x.sites)
        y, skips = prepare("SparseUNet", x.features, self.stem[0].conv.weight, None, 1)[0], []  # type: ignore[union-attr]
        for unit in self.stem:
            y = unit(y, levels[0].near)
        for unit, stage, level, step in zip(self.down, self.encoder, levels[1:], steps):
            skips.append(y)
            y = unit(y, step)
            for block in stage:  # type: ignore[attr-defined]
                y = block(y, *level)
        for unit, stage, level, step in zip(self.up, self.decoder, levels[-2::-1], steps[::-1]):
            y = torch.cat([unit(y, step.reversed()), skips.pop()], 1)
            for block in stage:  # type: ignore[attr-defined]
                y = block(y, *level)
        return trusted_tensor(self.head(y), x.sites)

    def _plans(self, sites: Sites) -> tuple[list[_Level], list[Step]]:
        """Each level's plans, and those between levels.

        Generating sites waits for the GPU, so it comes before any convolution. Meanwhile the GPU maps the level above.
        """
        levels, steps = [self._level(sites)], []
        for _ in self.down:
            steps.append(Step(sites, *sites._plan_generated("SparseUNet", self._halve, None)))
            sites = steps[-1].target
            levels.append(self._level(sites))
        return levels, steps

    def _level(self, sites: Sites) -> _Level:
        near = sites._plan_submanifold(self._near)
        center, _ = near.table.shape[0] // 2, near.schedule  # made now, as many layers will read it
        same = Taps.from_table(near.table[center : center + 1], sites.batch, symmetric=True)
        return _Level(Step(sites, sites, near), Step(sites, sites, same))


def _per_step(caller: str, name: str, values: Sequence[int], steps: int, low: int) -> tuple[int, ...]:
    if not isinstance(values, Sized) or len(values) != steps:
        raise ValueError(f"{caller}: {name} is {values!r}. Pass {steps} integers, one fewer than there are levels.")
    return as_integers(caller, name, values, steps, low)
