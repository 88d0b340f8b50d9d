"""Launching Triton kernels at little cost on the host."""

import inspect
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("voxloom's CUDA kernels need Triton. Install it with: pip install triton") from error

Grid = int | tuple[int, ...]


def cdiv(a: int, b: int) -> int:
    """a / b, rounded up. Triton's own takes microseconds when called from Python."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


class cuda_kernel:
    """Decorates a Triton kernel, which is then called as `kernel(grid, *args, **constants)`.

    Parameters are annotated `tl.tensor` (a pointer: a tensor or None), then a scalar type such as
    `tl.int32`, with all `tl.constexpr` last; those, `num_warps` and `num_stages` go by keyword.
    Scalars are never specialised on, so a new scan compiles nothing. The kernel runs on the device
    of its first argument, in that device's current stream. An empty grid launches nothing.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
        scalars = [name for name, kind in kinds.items() if isinstance(kind, tl.dtype)]
        self.function = triton.jit(function, do_not_specialize=scalars)
        self._pointers = [i for i, kind in enumerate(kinds.values()) if kind is tl.tensor]
        self._unused = [None for kind in kinds.values() if kind is tl.constexpr]
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: Grid, *args: Any, **constants: Any) -> None:
        grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if 0 in grid:
            return
        device = args[0].get_device()
        if device < 0:  # CPU tensors, in Triton's interpreter
            self.function[grid](*args, **constants)
        elif device == torch._C._cuda_getDevice():
            self._launch(device, grid, args, constants)
        else:
            with torch.cuda.device(device):
                self._launch(device, grid, args, constants)

    def _launch(self, device: int, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        values, traits = list(args), [device, *constants.items()]
        for i in self._pointers:
            tensor = args[i]
            if tensor is None:
                traits.append(None)
            else:
                address = values[i] = tensor.data_ptr()
                traits.append((tensor.dtype, not address & 15))
        key = tuple(traits)
        compiled = self._compiled.get(key)
        if compiled is None:
            self._compiled[key] = self._compile_and_launch(grid, args, constants)
            return
        stream = torch._C._cuda_getCurrentRawStream(device)
        hooks = (None, None, None)
        compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, *hooks, *values, *self._unused)

    def _compile_and_launch(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        try:
            return self.function[grid](*args, **constants)
        except Exception as error:
            compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
            if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
                raise
            raise RuntimeError(
                "Triton could not build its launcher: it needs a C compiler and Python.h at run time. "
                "On Debian or Ubuntu, install them with: apt install gcc python3-dev"
            ) from error
