"""Stands in for `paddle.sparse`."""

from voxloom.compat.paddle._forward import forwarder
from voxloom.compat.paddle.sparse import nn as nn

__getattr__ = forwarder(__name__)
