"""Initialising kernels."""

import math
from typing import Any

import torch

from voxloom.frameworks.checks import check_choice


def kaiming_normal_(tensor: torch.Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu") -> Any:
    """He's initialisation of an (offsets, Cin, Cout) kernel. A matrix counts as (Cout, Cin), as in the original."""
    check_choice("kaiming_normal_", "mode", mode.lower(), ("fan_in", "fan_out"))
    offsets, c_in, c_out = tensor.shape if tensor.ndim != 2 else (1, *tensor.shape[::-1])
    fan = offsets * (c_in if mode.lower() == "fan_in" else c_out)
    return torch.nn.init.normal_(tensor, 0, torch.nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fan))
