"""The inputs of a case, which are the same on every device."""

from typing import Any

import numpy as np

try:
    import torch
except ImportError as error:
    raise ImportError('The conformance suite needs PyTorch. Install it with: pip install "voxloom[torch]"') from error


class Inputs:
    """Makes seeded tensors on a device, and remembers them.

    Values are multiples of 1/8, so distances are exact in any order of arithmetic, and ties are common.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.random = np.random.default_rng(0)
        self.made: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with a copy on the host

    def tensor(self, values: Any, dtype: torch.dtype, *, tracked: bool = False) -> torch.Tensor:
        original = torch.tensor(np.asarray(values)).to(dtype)
        tensor = original.to(self.device, copy=True).requires_grad_(tracked)
        self.made.append((tensor, original))
        return tensor

    def positions(self, values: Any, *, tracked: bool = False) -> torch.Tensor:
        return self.tensor(values, torch.float64 if self.dtype == torch.float64 else torch.float32, tracked=tracked)

    def points(self, count: int, *, tracked: bool = False) -> torch.Tensor:
        """A cloud with duplicates and, unless it is tracked, some rows that are not finite."""
        values = self.random.integers(-8, 9, (count, 3)) / 8
        values[count // 2 :: 7] = values[:1]
        if not tracked:
            values[5::40, 1], values[9::50, 2] = np.nan, np.inf
        return self.positions(values, tracked=tracked)

    def features(self, *shape: int) -> torch.Tensor:
        return self.tensor(self.random.integers(-8, 9, shape) / 8, self.dtype, tracked=True)

    def integers(self, choices: Any, *shape: int) -> torch.Tensor:
        return self.tensor(self.random.choice(choices, shape), torch.int64)
