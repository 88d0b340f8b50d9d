"""Broadcasting an index."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand the index `src` to the shape of `other`. A vector lies along `dim`, and more axes along the first ones."""
    leading = [1] * (dim % other.dim() if src.dim() == 1 else 0)
    trailing = [1] * (other.dim() - len(leading) - src.dim())
    return src.reshape(leading + list(src.shape) + trailing).expand(other.shape)
