"""Open3D's arguments: row splits, and the sizes, ranges and fillers that it passes as arrays."""

import reprlib
from typing import Any

import numpy as np

from voxloom.frameworks import Array, Framework
from voxloom.frameworks.lookup import find_framework
from voxloom.neighbors.search import list_owners
from voxloom.runtime.dispatch import Buffer


def as_constant(caller: str, name: str, framework: Framework, value: Any, like: Array, dtype: str) -> Array:
    """Numbers, or an array that may be on the host or computed by a graph, beside `like` and without gradient."""
    own = find_framework(value)
    if own is framework and framework.device(value) == framework.device(like):
        return framework.astype(framework.stop_gradient(value), dtype)
    numbers = np.array(value if own is None else own.to_numpy(value))
    if numbers.dtype.kind not in "biuf":
        raise TypeError(f"{caller}: {name} is {value!r}. Pass a number, or an array of numbers.")
    return framework.astype(framework.from_buffer(numbers, like), dtype)


def check_splits(caller: str, name: str, splits: Buffer, rows: int) -> None:
    """Require the row splits of a batch of clouds."""
    listed = splits.tolist()
    if listed[:1] != [0] or listed[-1] != rows or listed != sorted(listed):
        raise ValueError(f"{caller}: {name} is {reprlib.repr(listed)}. Pass splits that rise from 0 to {rows} rows.")


def batches_of(caller: str, **clouds: tuple[Buffer, Buffer]) -> list[Buffer]:
    """From each named pair of row splits and rows, the cloud of each row. One cloud needs no splits, and gives None."""
    sizes = {name: 1 if splits is None else len(splits) - 1 for name, (splits, _) in clouds.items()}
    for name, (splits, rows) in clouds.items():
        if splits is not None:
            check_splits(caller, name, splits, len(rows))
    if len(set(sizes.values())) > 1:
        raise ValueError(f"{caller}: the splits have different numbers of clouds, {sizes}. Split them alike.")
    return [list_owners(splits, len(rows)) if sizes[name] > 1 else None for name, (splits, rows) in clouds.items()]
