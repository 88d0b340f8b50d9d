"""A residual U-Net on sparse tensors."""

from collections import OrderedDict
from collections.abc import Reversible, Sequence, Sized
from typing import Any

from torch import nn

from voxloom.frameworks.checks import as_integer, as_integers
from voxloom.nn._containers import Residual, Sequential, run
from voxloom.nn._convolution import SparseConv, SparseConvTranspose, SubMConv, check_axes
from voxloom.nn._fusion import OnFeatures
from voxloom.nn._pointwise import BatchNorm, Linear, ReLU
from voxloom.primitives import Taps
from voxloom.runtime.torch_internals import children, unobserved
from voxloom.sparse import Sites, SparseTensor, cat, plans
from voxloom.sparse.tensor import check_tensor
from voxloom.sparse.window import make_window


class ConvNormAct(Sequential):
    """A convolution, a batch norm and perhaps a ReLU. Whatever replaces the norm is given the features."""

    @classmethod
    def of(cls, convolution: Any, *, relu: bool = True) -> "ConvNormAct":
        layers = OrderedDict(conv=convolution, norm=BatchNorm(convolution.out_channels))
        return cls(OrderedDict(layers, act=ReLU()) if relu else layers)

    def _layers(self, x: SparseTensor) -> Reversible[Any]:
        layers = children(self)
        norm = layers["norm"]
        if type(norm) is nn.BatchNorm1d or (type(norm) is BatchNorm and unobserved(norm)):
            return layers.values()
        return [OnFeatures(layer) if layer is norm else layer for layer in layers.values()]


class BasicBlock(Residual):
    """Two submanifold layers, and a shortcut that is projected if the channels change. Checkpoints fix their names."""

    def __init__(self, in_channels: int, out_channels: int, ndim: int) -> None:
        nn.Module.__init__(self)
        self.first = ConvNormAct.of(SubMConv(in_channels, out_channels, 3, bias=False, ndim=ndim))
        self.second = ConvNormAct.of(SubMConv(out_channels, out_channels, 3, bias=False, ndim=ndim), relu=False)
        self.shortcut = None
        if in_channels != out_channels:
            self.shortcut = ConvNormAct.of(SubMConv(in_channels, out_channels, 1, bias=False, ndim=ndim), relu=False)
        self.act = ReLU()

    def _layers(self, x: SparseTensor) -> Reversible[Any]:
        parts = children(self)
        return parts["first"], parts["second"], self._sum(x), parts["act"]


class SparseUNet(nn.Module):
    """A residual U-Net that gives `out_channels` values for each input site, in the input's order.

    Each level below the first halves the resolution with a convolution of size and stride 2.
    `channels=(32, 32, 64, 128, 256), up_channels=(256, 128, 96, 96), blocks=2` is MinkUNet-18.

    Args:
        in_channels: Features per input site.
        out_channels: Values per output site, such as one logit per class.
        channels: The channels of each level on the way down, finest first.
        up_channels: The channels of each level on the way up, coarsest first, one fewer. By default as on the way down.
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

        def stage(c_in: int, c_out: int) -> Sequential:
            return Sequential(*[BasicBlock(c_out if block else c_in, c_out, ndim) for block in range(blocks)])

        def conv(layer: Any, c_in: int, c_out: int, size: int, **options: int) -> ConvNormAct:
            return ConvNormAct.of(layer(c_in, c_out, size, **options, bias=False, ndim=ndim))

        self._halve = make_window("SparseUNet", ndim, 2, 2, 0, 1)
        self.stem = Sequential(*[conv(SubMConv, c, down[0], 3) for c in (in_channels, down[0])])
        self.down = nn.ModuleList(conv(SparseConv, c, c, 2, stride=2) for c in down[:-1])
        self.encoder = nn.ModuleList(stage(a, b) for a, b in zip(down, down[1:]))  # noqa: RUF007
        self.up = nn.ModuleList(conv(SparseConvTranspose, a, b, 2, stride=2) for a, b in zip((down[-1], *up), up))
        self.decoder = nn.ModuleList(stage(c + skip, c) for c, skip in zip(up, down[-2::-1]))
        self.head = Linear((*down, *up)[-1], as_integer("SparseUNet", "out_channels", out_channels, 1))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("_near", None):  # saved by 0.1.0, whose stages were lists
            for stage in self.stem, *self.encoder, *self.decoder:
                stage.__class__ = Sequential

    def plan(self, sites: Sites, *, capacities: Sequence[int] | None = None) -> Sites:
        """Plan every kernel map now, so that a call on these sites only applies them. Returns `sites`.

        Args:
            sites: The input's sites.
            capacities: For each level below the first, the number of rows to pad it to.
        """
        if not isinstance(sites, Sites):
            raise TypeError(f"SparseUNet.plan: sites is of type {type(sites).__name__}. Pass Sites, such as x.sites.")
        check_axes("SparseUNet.plan", sites, len(self._halve.kernel))
        steps = len(self.down)
        rows = (
            [None] * steps if capacities is None else _per_step("SparseUNet.plan", "capacities", capacities, steps, 0)
        )
        levels, maps = [sites], list[Taps]()
        for capacity in rows:
            coarser, taps = plans.generated("SparseUNet.plan", levels[-1], self._halve, capacity=capacity)
            levels.append(coarser)
            maps += taps, taps.reversed()
        maps += [level.subm_map(size)._taps for level in levels for size in (3, 1)]
        for taps in maps:
            taps.schedule()  # makes a reversed table too
            if self.training:
                taps.pairs()
        return sites

    def forward(self, x: SparseTensor) -> SparseTensor:
        check_tensor("SparseUNet", x, planning=True)
        check_axes("SparseUNet", x.sites, len(self._halve.kernel))
        sites = x.sites
        # Generating sites waits for the GPU, so it comes before any convolution, unless a graph is being made.
        for _ in () if plans.GENERATOR in sites._cache else self.down:
            sites = plans.generated("SparseUNet", sites, self._halve).sites
        y, skips = run((self.stem,), x), []
        for down, stage in zip(self.down, self.encoder):
            skips.append(y)
            y = run((down, stage), y)
        for up, stage in zip(self.up, self.decoder):
            y = run((stage,), cat([run((up,), y, skips[-1]), skips.pop()]))
        if y.sites is not x.sites:
            raise ValueError(
                "SparseUNet: a convolution has been replaced by one that does not keep the sites of its level. "
                "Keep its stride, or build your own network from the layers of vl.nn."
            )
        return y.with_features(self.head(y.features))


def _per_step(caller: str, name: str, values: Sequence[int], steps: int, low: int) -> tuple[int, ...]:
    if not isinstance(values, Sized) or len(values) != steps:
        raise ValueError(f"{caller}: {name} is {values!r}. Pass {steps} integers, one fewer than there are levels.")
    return as_integers(caller, name, values, steps, low)
