"""Joining samples into a batch, for a DataLoader."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from voxloom.sparse import Sites, SparseTensor


def collate(samples: Sequence[Any], *, plan: Callable[[Sites], Any] | None = None) -> Any:
    """Join samples into one batch of PyTorch tensors. Pass it to a DataLoader as `collate_fn`.

    Sparse tensors become one, with their clouds numbered in order. Arrays are joined along their
    first axis, so that a label per site stays beside its site. Numbers are stacked. Tuples, lists and
    dicts are joined entry by entry, and anything else is listed.

    Args:
        samples: Alike in structure. Their arrays may be NumPy's or PyTorch's.
        plan: Called on each joined tensor's sites, such as `SparseUNet.plan`. Bind it with
            `functools.partial`, and the loader's workers plan while the model trains.

    >>> import torch, voxloom as vl
    >>> sample = vl.SparseTensor(torch.ones(2, 1), torch.tensor([[0], [1]])), torch.tensor([7, 8])
    >>> x, labels = vl.nn.collate([sample, sample])
    >>> x.batch.tolist(), labels.tolist()
    ([0, 0, 1, 1], [7, 8, 7, 8])
    """
    if not len(samples):
        raise ValueError("collate: samples is empty. Pass at least one.")
    first = samples[0]
    layouts = [_layout(sample) for sample in samples]
    for place, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(f"collate: sample 0 has {layouts[0]}, but sample {place} has {layout}. Make them alike.")
    if isinstance(first, SparseTensor):
        x = _join(samples)
        if plan is not None:
            plan(x.sites)
        return x
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples], plan=plan) for key in first}
    if isinstance(first, tuple | list):
        entries = [collate(column, plan=plan) for column in zip(*samples)]
        return getattr(first, "_make", type(first))(entries)
    if isinstance(first, Number | np.bool_ | np.ndarray | torch.Tensor):
        return torch.cat([torch.atleast_1d(_tensor(sample)) for sample in samples])
    return list(samples)


def _layout(sample: Any) -> str:
    """What samples must have in common."""
    if isinstance(sample, SparseTensor):
        channels, axes = sample.features.shape[1], sample.sites.ndim
        return f"a SparseTensor of {channels} channels, {axes} axes and shape {sample.shape}"
    if isinstance(sample, Mapping):
        return f"the keys {sorted(map(repr, sample))}"
    if isinstance(sample, tuple | list):
        return f"{len(sample)} entries"
    if isinstance(sample, np.ndarray | torch.Tensor) and sample.ndim:
        return f"rows of shape {tuple(sample.shape[1:])}"
    return "a single value"


def _tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)  # it may be reversed or read-only


def _join(tensors: Sequence[SparseTensor]) -> SparseTensor:
    batches, clouds = [], 0
    for x in tensors:
        batch = _tensor(x.batch)
        batches.append(torch.where(batch < 0, batch, batch + clouds))
        clouds += int(x.sites._last_cloud[0]) + 1 if x.batch_size is None else x.batch_size
    features, coords = (
        torch.cat([_tensor(x.features) for x in tensors]),
        torch.cat([_tensor(x.coords) for x in tensors]),
    )
    return SparseTensor(features, coords, batch=torch.cat(batches), shape=tensors[0].shape, batch_size=clouds)
