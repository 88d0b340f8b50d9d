"""Residual blocks."""

from voxloom.compat.MinkowskiEngine.modules import resnet_block, senet_block

__all__ = ["resnet_block", "senet_block"]
