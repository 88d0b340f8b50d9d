"""Trained networks as files: programs of `torch.export`, and ONNX. Import this before loading a saved program."""

from voxloom.export import operators as operators
from voxloom.export.onnx import to_onnx
from voxloom.export.program import to_program

__all__ = ["to_onnx", "to_program"]
