"""The blocks that a `SparseUNet` saved whole by 0.1.0 names. Each turns into today's as it is loaded."""

from typing import Any

from torch import nn

from voxloom.nn._pointwise import ReLU
from voxloom.nn._unet import BasicBlock, ConvNormAct


class Unit(nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        relu = state.pop("relu")
        del state["_kind"], state["_window"], state["_shape"]
        super().__setstate__(state)
        if relu:
            self.act = ReLU().train(self.training)
        self.__class__ = ConvNormAct  # type: ignore[assignment]


class Residual(nn.Module):
    second: ConvNormAct

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.act = self.second.act  # it follows the sum
        del self.second.act
        self.__class__ = BasicBlock  # type: ignore[assignment]
