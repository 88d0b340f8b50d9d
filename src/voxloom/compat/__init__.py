"""Drop-ins for spconv, Open3D, mmcv and Paddle: put `voxloom.compat.` before the import, and change nothing else."""

from voxloom.compat._aliases import install

__all__ = ["install"]
