"""Arrays in and out. The adapters here know their framework, and no operator."""

from voxloom.frameworks.base import Array, Framework, Spec
from voxloom.frameworks.lookup import common_framework, framework_of
from voxloom.frameworks.op import Call, Op

__all__ = ["Array", "Call", "Framework", "Op", "Spec", "common_framework", "framework_of"]
