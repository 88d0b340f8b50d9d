"""The name of a set of coordinates in its manager."""

from typing import Any


class CoordinateMapKey:
    """A tensor stride and a string. Given only the number of columns, it is left for an operator to set."""

    def __init__(self, tensor_stride: Any, string_id: str = "") -> None:
        self.name: Any = None
        if isinstance(tensor_stride, int):
            self._columns = tensor_stride
        else:
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        tensor_stride, string_id = tensor_stride if string_id is None else (tensor_stride, string_id)
        self.name, self._columns = (tuple(map(int, tensor_stride)), string_id), len(tensor_stride) + 1

    def is_key_set(self) -> bool:
        return self.name is not None

    def get_key(self) -> tuple[list[int], str]:
        return list(self.name[0]), self.name[1]

    def get_tensor_stride(self) -> list[int]:
        return list(self.name[0])

    def get_coordinate_size(self) -> int:
        return self._columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"CoordinateMapKey{self.get_key() if self.name else (self._columns,)}"
