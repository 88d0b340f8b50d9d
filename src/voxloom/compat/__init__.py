"""Drop-ins for other libraries: put `voxloom.compat.` before the import, or `install` them under their own names."""

from voxloom.compat._aliases import install

__all__ = ["install"]
