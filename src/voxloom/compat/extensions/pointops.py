"""`pointops._C`, beneath Pointcept. Clouds lie end to end, and `offset` holds where each one stops.

Results go into the last arguments. The sizes that come first are ignored, since the tensors tell them.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.functional import vjp

from voxloom.compat._stacks import stack_batch
from voxloom.neighbors import PointIndex
from voxloom.neighbors.sampling import sample_per_cloud
from voxloom.primitives import gather
from voxloom.segments import segment_reduce

_FAR = 1e10  # the squared distance of a missing neighbour
_SAME = 1e-5  # up to this squared distance, a point is in any ball


def _batch(offset: Tensor, rows: int) -> Tensor:
    return stack_batch("pointops, reading an offset", offset.diff(prepend=offset.new_zeros(1)), rows)


def _index(xyz: Tensor, offset: Tensor) -> PointIndex:
    return PointIndex(xyz.detach(), batch=_batch(offset, len(xyz)))


def knn_query_cuda(
    m: int, nsample: int, xyz: Tensor, new_xyz: Tensor, offset: Tensor, new_offset: Tensor, idx: Tensor, dist2: Tensor
) -> None:
    found = _index(xyz, offset).knn(new_xyz.detach(), nsample, batch=_batch(new_offset, len(new_xyz)))
    idx.copy_(found.indices)
    dist2.copy_(found.distances).square_().clamp_(max=_FAR)


def _shells(
    low: float, high: float, xyz: Tensor, new_xyz: Tensor, offset: Tensor, new_offset: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The query, point and squared distance of each pair from `low` up to `high` apart, by query and nearest first."""
    batch = _batch(new_offset, len(new_xyz))
    found = _index(xyz, offset).radius(new_xyz.detach(), max(high, _SAME**0.5), batch=batch)
    squared = found.distances.square()
    kept = (squared <= _SAME) | ((found.distances >= low) & (found.distances < high))
    return torch.repeat_interleave(found.splits.diff())[kept], found.indices[kept], squared[kept]


def _sample(queries: Tensor, points: Tensor, squared: Tensor, idx: Tensor, dist2: Tensor, *, evenly: bool) -> None:
    """Write each query's first pairs or, if it has too many, pairs spread `evenly` through them."""
    counts, width = queries.bincount(minlength=len(idx))[:, None], idx.size(1)
    places = torch.arange(width, device=idx.device)
    if evenly:
        places = (counts.clamp(min=width).float() / width * places).long()
    pairs = torch.where(places < counts, counts.cumsum(0) - counts + places, len(points))
    idx.copy_(torch.nn.functional.pad(points, (0, 1), value=-1)[pairs])
    dist2.copy_(torch.nn.functional.pad(squared.float(), (0, 1), value=_FAR)[pairs])


def ball_query_cuda(m: int, nsample: int, min_radius: float, max_radius: float, *tensors: Tensor) -> None:
    *clouds, idx, dist2 = tensors
    _sample(*_shells(min_radius, max_radius, *clouds), idx, dist2, evenly=True)


def random_ball_query_cuda(m: int, nsample: int, min_radius: float, max_radius: float, *tensors: Tensor) -> None:
    order, *clouds, idx, dist2 = tensors
    queries, points, squared = _shells(min_radius, max_radius, *clouds)
    shuffled = (queries * len(order) + order.argsort()[points]).argsort()
    _sample(queries, points[shuffled], squared[shuffled], idx, dist2, evenly=False)


def farthest_point_sampling_cuda(
    b: int, n: int, xyz: Tensor, offset: Tensor, new_offset: Tensor, tmp: Tensor, idx: Tensor
) -> None:
    counts = _batch(new_offset, len(idx)).bincount(minlength=len(offset))
    batch = _batch(offset, len(xyz))
    idx.copy_(sample_per_cloud(xyz.detach().float(), batch, None, counts, ceiling=_FAR, repeat=True)[0])


def _take(values: Tensor, idx: Tensor) -> Tensor:
    """values[idx], with zeros for -1."""
    if ((idx < -1) | (idx >= len(values))).any():
        raise ValueError(
            f"pointops: an index runs from {idx.min()} to {idx.max()}, for {len(values)} rows. Pass rows, or -1."
        )
    return gather(values.flatten(1), idx.flatten().int()).view(*idx.shape, *values.shape[1:])


def _add_gradients(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], seed: Tensor, *sums: Tensor) -> None:
    for total, gradient in zip(sums, vjp(function, inputs, seed)[1]):
        total.add_(gradient)


def _add_rows(total: Tensor, idx: Tensor, values: Tensor) -> None:
    total.add_(segment_reduce(values.flatten(0, idx.dim() - 1), idx.flatten(), len(total)))


def grouping_forward_cuda(m: int, nsample: int, c: int, x: Tensor, idx: Tensor, out: Tensor) -> None:
    out.copy_(_take(x, idx))


def grouping_backward_cuda(m: int, nsample: int, c: int, grad_out: Tensor, idx: Tensor, grad_x: Tensor) -> None:
    _add_rows(grad_x, idx, grad_out)


def interpolation_forward_cuda(n: int, c: int, k: int, x: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    out.add_((_take(x, idx) * weight[..., None]).sum(1))


def interpolation_backward_cuda(
    n: int, c: int, k: int, grad_out: Tensor, idx: Tensor, weight: Tensor, grad_x: Tensor
) -> None:
    _add_rows(grad_x, idx, grad_out[:, None] * weight[..., None])


def subtraction_forward_cuda(n: int, nsample: int, c: int, a: Tensor, b: Tensor, idx: Tensor, out: Tensor) -> None:
    out.copy_(a[:, None] - _take(b, idx))


def subtraction_backward_cuda(
    n: int, nsample: int, c: int, idx: Tensor, grad_out: Tensor, grad_a: Tensor, grad_b: Tensor
) -> None:
    grad_a.add_(grad_out.sum(1))
    _add_rows(grad_b, idx, -grad_out)


def _aggregation(x: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    shared = torch.arange(x.size(1), device=x.device) % weight.size(2)
    return ((_take(x, idx) + position) * weight[..., shared]).sum(1)


def aggregation_forward_cuda(n: int, nsample: int, c: int, w_c: int, *tensors: Tensor) -> None:
    *inputs, out = tensors
    out.add_(_aggregation(*inputs))


def aggregation_backward_cuda(n: int, nsample: int, c: int, w_c: int, *tensors: Tensor) -> None:
    x, position, weight, idx, grad_out, *grads = tensors
    _add_gradients(partial(_aggregation, idx=idx), (x, position, weight), grad_out, *grads)


def _relation(query: Tensor, key: Tensor, weight: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
    return (_take(query, targets) * _take(key, sources) * weight).sum(2)


def attention_relation_step_forward_cuda(m: int, g: int, c: int, *tensors: Tensor) -> None:
    *inputs, out = tensors
    out.add_(_relation(*inputs))


def attention_relation_step_backward_cuda(m: int, g: int, c: int, *tensors: Tensor) -> None:
    query, grad_query, key, grad_key, weight, grad_weight, targets, sources, grad_out = tensors
    relation = partial(_relation, targets=targets, sources=sources)
    _add_gradients(relation, (query, key, weight), grad_out, grad_query, grad_key, grad_weight)


def attention_fusion_step_forward_cuda(m: int, g: int, c: int, *tensors: Tensor) -> None:
    weight, value, targets, sources, out = tensors
    _add_rows(out, targets, weight[..., None] * _take(value, sources))


def attention_fusion_step_backward_cuda(m: int, g: int, c: int, *tensors: Tensor) -> None:
    weight, grad_weight, value, grad_value, targets, sources, grad_out = tensors
    spread = _take(grad_out, targets)
    grad_weight.add_((spread * _take(value, sources)).sum(2))
    _add_rows(grad_value, sources, spread * weight[..., None])
