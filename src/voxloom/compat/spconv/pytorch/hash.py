"""`HashTable`, kept as sorted keys."""

import torch
from torch import Tensor

from voxloom.frameworks.checks import check_same_rows


class HashTable:
    """A map from integers to numbers, which grows as needed. Of values given for one key, the last is kept."""

    def __init__(
        self, device: torch.device, key_dtype: torch.dtype, value_dtype: torch.dtype, max_size: int = -1
    ) -> None:
        self.is_cpu, self.key_dtype, self.value_dtype = torch.device(device).type == "cpu", key_dtype, value_dtype
        self._keys, self._values = (torch.empty(0, dtype=dtype, device=device) for dtype in (key_dtype, value_dtype))

    def insert(self, keys: Tensor, values: Tensor | None = None) -> None:
        """Without values, the keys get 0."""
        values = self._values.new_zeros(len(keys)) if values is None else values.detach().to(self.value_dtype)
        check_same_rows("HashTable", "values", values, "keys", self._checked(keys))
        keys, order = torch.cat([self._keys, keys]).sort(stable=True)
        self._keys, counts = keys.unique_consecutive(return_counts=True)
        self._values = torch.cat([self._values, values])[order[counts.cumsum(0) - 1]]

    def query(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The values, and which keys are missing. For those, `values` stays as it is, or is 0."""
        places = torch.searchsorted(self._keys, self._checked(keys).contiguous())
        pad = torch.nn.functional.pad
        missing = (places == len(self._keys)) | (pad(self._keys, (0, 1))[places] != keys)
        found = torch.where(missing, 0 if values is None else values, pad(self._values, (0, 1))[places])
        return found if values is None else values.copy_(found), missing

    def insert_exist_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """Set the values of only those keys that are there. Returns 1 for each of the others, in uint8."""
        missing = self.query(keys)[1]
        self.insert(keys[~missing], values[~missing])
        return missing.byte()

    def assign_arange_(self) -> Tensor:
        """Number the keys from 0, in ascending order. Returns their count, (1,)."""
        self._values = torch.arange(len(self._keys), dtype=self.value_dtype, device=self._keys.device)
        return self._keys.new_tensor([len(self._keys)])

    def items(self, max_size: int = -1) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, their values and their count."""
        keys, values = (column[: None if max_size < 0 else max_size].clone() for column in (self._keys, self._values))
        return keys, values, keys.new_tensor([len(keys)])

    def _checked(self, keys: Tensor) -> Tensor:
        if keys.dtype != self.key_dtype or keys.ndim != 1:
            raise TypeError(f"HashTable: keys is {tuple(keys.shape)} of {keys.dtype}. Pass (N,) of {self.key_dtype}.")
        return keys
