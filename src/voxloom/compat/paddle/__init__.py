"""Stands in for the 3D convolutions and pooling of `paddle.sparse.nn`. Every other name is Paddle's own."""

try:
    import paddle as _paddle  # noqa: F401
except ImportError as error:
    raise ImportError("voxloom.compat.paddle needs Paddle. Install it with: pip install paddlepaddle") from error

from voxloom.compat.paddle import sparse as sparse
from voxloom.compat.paddle._forward import forwarder

__getattr__ = forwarder(__name__)
