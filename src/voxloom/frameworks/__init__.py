"""Arrays in and out. The adapters here know their framework, and no operator."""

from voxloom.frameworks.base import Array, Framework, Spec
from voxloom.frameworks.lookup import common_framework, framework_of
from voxloom.frameworks.op import Call, Op
from voxloom.frameworks.trees import array_tree

__all__ = ["Array", "Call", "Framework", "Op", "Spec", "array_tree", "common_framework", "framework_of"]
