"""Kernel maps, and the rules for storing and reusing them under an `indice_key`."""

from functools import cached_property, lru_cache
from typing import Any

import torch

from voxloom.compat._distinct import Distinct
from voxloom.compat._pairs import pairs_of_table
from voxloom.compat.spconv.core import ConvAlgo
from voxloom.compat.spconv.pytorch._rows import Rows
from voxloom.compat.spconv.pytorch.core import SparseConvTensor, expand_nd
from voxloom.compat.spconv.pytorch.modules import SparseModule
from voxloom.frameworks.torch import is_exporting
from voxloom.primitives import Taps
from voxloom.runtime.torch_internals import own_tensors
from voxloom.sparse import plans
from voxloom.sparse.window import Axes, Window, centered_window, make_window

_MOST_VOXELS = "max_num_voxels_during_training"


class IndiceData:
    """An entry of `indice_dict`: the map from a layer's input rows to its output rows."""

    voxel_num = None

    def __init__(self, layer: "WindowLayer", x: SparseConvTensor) -> None:
        name, distinct = type(layer).__name__, x._distinct(type(layer).__name__)
        if distinct.sites.ndim != layer.ndim:
            raise ValueError(
                f"{name}: the input has {distinct.sites.ndim} axes, but the layer has {layer.ndim}. "
                f"Use the {distinct.sites.ndim}d layer."
            )
        self.is_subm, self.algo, self.ksize, self.dilation = layer.subm, layer.algo, layer.kernel_size, layer.dilation
        self.stride, self.padding, self.spatial_shape = layer.stride, layer.padding, list(x.spatial_shape)
        self._source, self._distinct, window = x._rows, distinct, layer._window()
        if layer.subm:
            self._target, self._taps = x._rows, plans.submanifold(distinct.sites, window, lean=_saves_memory())
            self.out_spatial_shape = self.spatial_shape
            if layer.indice_key is not None:  # more layers will use this map
                self._taps.schedule(lean=_saves_memory())
        else:
            sites, self._taps = plans.generated(name, distinct.sites, window, layer._output_padding())
            self._target, self.out_spatial_shape = Rows(None, Distinct(sites)), list(sites.shape or ())
            if _saves_memory() and x._rows.device.type == "cuda":
                plans.release_index(distinct.sites)
        self._off_center: Taps | None = None

    @property
    def indices(self) -> torch.Tensor:
        return self._source.indices

    @property
    def out_indices(self) -> torch.Tensor:
        return self._target.indices

    @property
    def pair_fwd(self) -> torch.Tensor:
        """(taps, outputs): the input row under each, or -1. Like the other arrays, it is a copy."""
        table = self._taps.table
        return table[:, self._distinct.lowest] if self.is_subm and self._distinct.lowest is not None else table.clone()

    @property
    def pair_bwd(self) -> torch.Tensor:
        """(taps, inputs): the output row that each feeds, or -1."""
        return self.pair_fwd.flip(0) if self.is_subm else self._taps.reversed().table.clone()

    @cached_property
    def _pairs(self) -> tuple[torch.Tensor, torch.Tensor]:
        return pairs_of_table(self.pair_bwd, axis=0)

    @property
    def indice_pairs(self) -> torch.Tensor:
        """(2, taps, inputs): each tap's input rows above their output rows, padded with -1."""
        return self._pairs[0]

    @property
    def indice_pair_num(self) -> torch.Tensor:
        return self._pairs[1]

    def _without_center(self) -> Taps:
        """A submanifold map, less the tap at which each row reads its own site."""
        if self._off_center is None:
            table = self._taps.table.clone()
            table[len(table) // 2] = -1
            self._off_center = Taps.from_table(table, self._distinct.lowest, symmetric=True)
        return self._off_center


class WindowLayer(SparseModule):
    """What convolutions and pools share: a window on the grid, and a key for its map."""

    subm = inverse = transposed = False
    output_padding: list[int]
    _axes: int

    def __init__(
        self, ndim: int, geometry: tuple[Any, ...], subm: bool, indice_key: Any, algo: Any, record: bool, name: Any
    ) -> None:
        super().__init__(name)
        self.ndim, self.subm, self.indice_key, self.record_voxel_count = ndim, subm, indice_key, record
        self.algo = ConvAlgo.MaskImplicitGemm if algo is None else algo
        self.kernel_size, self.stride, self.padding, self.dilation = (expand_nd(ndim, value) for value in geometry)
        self._window()
        if record and not subm:
            self.register_buffer(_MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
            self.register_load_state_dict_pre_hook(_default_voxel_count)

    @classmethod
    def _family(cls, stem: str, **attributes: Any) -> list[Any]:
        """The subclasses for 1 to 4 axes."""
        attributes |= {"__module__": cls.__module__, "__doc__": cls.__doc__}
        return [type(f"{stem}{n}d", (cls,), {**attributes, "_axes": n}) for n in range(1, 5)]

    def get_max_num_voxels(self) -> torch.Tensor | None:
        """With `record_voxel_count`, the most rows that any output has had."""
        return own_tensors(self)[1].get(_MOST_VOXELS)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, dilation={self.dilation}"

    def _window(self) -> Window:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        return _checked_window(type(self).__name__, self.ndim, self.subm, *map(tuple, geometry))

    def _output_padding(self) -> Axes | None:
        """None, unless the window is transposed."""
        if not self.transposed:
            return None
        # spconv sizes a transposed output as though the dilation were 1, and clips the rest.
        return tuple(
            extra - (k - 1) * (d - 1) for extra, k, d in zip(self.output_padding, self.kernel_size, self.dilation)
        )

    def _plan(self, x: SparseConvTensor) -> tuple[IndiceData, SparseConvTensor]:
        """Find or make the map. Returns it, and the output, which still has the input's features."""
        x._check(type(self).__name__)
        key, output = self.indice_key, x.replace_feature(x._features)
        output.indice_dict = dict(x.indice_dict)
        data = x.indice_dict.get(key)
        if data is not None or self.inverse:
            self._check_reuse(data, x)
        else:
            data = IndiceData(self, x)
            if key is not None:
                output.indice_dict[key] = data
        assert data is not None
        output._rows = data._source if self.inverse else data._target
        if not self.subm:
            output.spatial_shape = list(data.spatial_shape if self.inverse else data.out_spatial_shape)
        if self.record_voxel_count and not is_exporting() and (most := self.get_max_num_voxels()) is not None:
            most.clamp_(min=output._rows.count)
        return data, output

    def _check_reuse(self, data: IndiceData | None, x: SparseConvTensor) -> None:
        if data is None or (self.inverse and data.is_subm):
            problem = "names no strided convolution or pool before this layer. Give it the key of the one to invert"
        elif not self.inverse and not (self.subm and data.is_subm):
            problem = "is in use, and only submanifold layers can share a key. Choose another"
        elif self.kernel_size != data.ksize or (self.subm and self.dilation != data.dilation):
            problem = (
                f"holds a map of kernel size {data.ksize} and dilation {data.dilation}, but this layer has "
                f"{self.kernel_size} and {self.dilation}. Make them equal, or choose another key"
            )
        elif x._rows is data._target and x.spatial_shape == data.out_spatial_shape:
            return
        elif (x._rows.count, x.spatial_shape, x._rows.device) != (
            expected := (data._target.count, data.out_spatial_shape, data._target.device)
        ):
            problem = (
                f"holds a map for rows, shape and device {expected}, but the input has "
                f"{(x._rows.count, x.spatial_shape, x._rows.device)}. Other indices need another key"
            )
        else:
            return
        raise ValueError(f"{type(self).__name__}: indice_key {self.indice_key!r} {problem}.")


def _saves_memory() -> bool:
    """Whether to trade a little speed for memory: inference is to need no more than spconv's."""
    return not torch.is_grad_enabled() and not is_exporting()


@lru_cache(maxsize=256)
def _checked_window(
    name: str, ndim: int, subm: bool, kernel: Axes, stride: Axes, padding: Axes, dilation: Axes
) -> Window:
    if subm:  # its stride and padding are ignored
        if any(size % 2 == 0 for size in kernel):
            raise ValueError(f"{name}: kernel_size is {list(kernel)}, which has no centre. Use odd sizes.")
        return centered_window(name, ndim, kernel, dilation)
    return make_window(name, ndim, kernel, stride, padding, dilation)


def _default_voxel_count(layer: WindowLayer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.setdefault(prefix + _MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
