"""torch_cluster's functions for PyTorch Geometric 2.8 and later, which looks for them in pyg-lib instead."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from voxloom.compat import torch_cluster

_LIBRARY = torch.library.Library("pyg", "FRAGMENT")
_CLOUDS = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"


def _labels(ptr: Tensor | None) -> Tensor | None:
    return None if ptr is None else torch.repeat_interleave(ptr.diff())


def _fps(src: Tensor, ptr: Tensor, ratio: float, random_start: bool) -> Tensor:
    return torch_cluster.fps(src, None, ratio, random_start, ptr=ptr)


def _knn(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, k: int, cosine: bool, workers: int) -> Tensor:
    return torch_cluster.knn(x, y, k, _labels(ptr_x), _labels(ptr_y), cosine)


def _radius(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, r: float, cap: int, workers: int, skip: bool) -> Tensor:
    return torch_cluster.radius(x, y, r, _labels(ptr_x), _labels(ptr_y), cap, ignore_same_index=skip)


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor) -> Tensor:
    return torch_cluster.nearest(x, y, _labels(ptr_x), _labels(ptr_y))


_OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {
    "fps": ("Tensor src, Tensor ptr, float ratio, bool random_start", _fps),
    "grid_cluster": ("Tensor pos, Tensor size, Tensor? start, Tensor? end", torch_cluster.grid_cluster),
    "knn": (f"{_CLOUDS}, int k, bool cosine, int num_workers", _knn),
    "nearest": (_CLOUDS, _nearest),
    "radius": (f"{_CLOUDS}, float r, int max_num_neighbors, int num_workers, bool ignore_same_index", _radius),
}


def complete(typing: ModuleType) -> None:
    """Supply the operators that `torch_geometric.typing` found missing, and leave the rest of pyg-lib as it is."""
    for name, (arguments, function) in _OPERATORS.items():
        if not getattr(typing, flag := f"WITH_{name.upper()}", True):
            _LIBRARY.define(f"{name}({arguments}) -> Tensor")
            _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
            setattr(typing, flag, True)
