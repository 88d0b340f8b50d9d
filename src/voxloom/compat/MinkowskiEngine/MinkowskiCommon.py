"""What every layer shares."""

from typing import Any

import torch

from voxloom.frameworks.checks import as_integers
from voxloom.sparse.window import MAX_STEP, Axes


class MinkowskiModuleBase(torch.nn.Module):
    pass


class MinkowskiNetwork(torch.nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


def per_axis(name: str, value: Any, dimension: int, low: int = 1) -> Axes:
    """A size for each axis, from a number, a sequence or an array."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return as_integers("MinkowskiEngine", name, value, dimension, low, MAX_STEP)


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    return list(per_axis("the argument", arg, dimension, -MAX_STEP))


def convert_to_int_tensor(arg: Any, dimension: int) -> torch.Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)
