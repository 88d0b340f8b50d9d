"""Launching Triton kernels at little cost on the host."""

import inspect
import os
import shutil
import sysconfig
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voxloom.runtime.notice import announce_compiling
from voxloom.runtime.torch_internals import current_device, current_raw_stream
from voxloom.runtime.versions import require_version

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("voxloom's CUDA kernels need Triton. Install it with: pip install triton") from error
require_version("triton", "On a GPU, voxloom")

Grid = int | tuple[int, ...]
Launcher = Callable[..., None]

# Two threads would each compile a kernel, and Triton unloads the copy that it does not keep.
_compiling = threading.Lock()


def cdiv(a: int, b: int) -> int:
    """a / b, rounded up. Triton's own takes microseconds when called from Python."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


class Gpu(NamedTuple):
    """What tile sizes depend on."""

    shared_memory: int  # the bytes that one program may take
    capability: int | None  # NVIDIA's compute capability, such as 90; None for AMD's


@cache
def describe_gpu(device: int) -> Gpu:
    """What a device reports. Triton's interpreter, device -1, passes for an H100."""
    if device < 0:
        return Gpu(227 * 1024, 90)
    found = torch.cuda.get_device_properties(device)
    shared = getattr(found, "shared_memory_per_block_optin", None)
    if not shared:  # ROCm's PyTorch does not tell, nor does an older one
        _stand_in_cache()
        shared = triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"]
    return Gpu(shared, None if torch.version.hip else 10 * found.major + found.minor)


class cuda_kernel:
    """Decorates a Triton kernel, which is then called as `kernel(grid, *args, **constants)`.

    Parameters are annotated `tl.tensor` (a pointer: a tensor or None), then a scalar type such as
    `tl.int32`, with all `tl.constexpr` last; those, `num_warps` and `num_stages` go by keyword.
    Scalars are never specialised on, so a new scan compiles nothing; nor is the alignment of a pointer
    that is annotated with its type, such as `tl.pi32_t`. The kernel runs on the device of its first
    argument, in that device's current stream. An empty grid launches nothing. Products fuse with sums unless
    `enable_fp_fusion=False` is given, whichever default Triton has.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
        scalars = [name for name, kind in kinds.items() if isinstance(kind, tl.dtype)]
        self.function = triton.jit(function, do_not_specialize=scalars)
        self.pointers = [i for i, kind in enumerate(kinds.values()) if kind is tl.tensor]
        self.typed = [i for i, kind in enumerate(kinds.values()) if isinstance(kind, tl.pointer_type)]
        self.unused = [None for kind in kinds.values() if kind is tl.constexpr]
        self._variants: dict[tuple[Any, ...], Launcher] = {}

    def __call__(self, grid: Grid, *args: Any, **constants: Any) -> None:
        variant = self._variants.get(tuple(constants.items())) or self.variant(**constants)
        variant(grid, *args)

    def variant(self, **constants: Any) -> Launcher:
        """The kernel with its constants fixed, called as `variant(grid, *args)`. A caller that keeps it saves time."""
        key = tuple(constants.items())
        if key not in self._variants:
            self._variants[key] = _launcher(self, {"enable_fp_fusion": True} | constants)
        return self._variants[key]

    def launch_through_triton(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        """The slow way, which compiles or interprets. Returns the compiled kernel, if any."""
        if args[0].is_cuda:
            _stand_in_cache()
            _listen_for_compiling()
        try:
            return self.function[grid](*args, **constants)
        except Exception as error:
            compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
            if not args[0].is_cuda or (compiler and Path(sysconfig.get_path("include"), "Python.h").exists()):
                raise
            raise RuntimeError(
                "Triton could not build its launcher: it needs a C compiler and Python.h at run time. "
                "On Debian or Ubuntu, install them with: apt install gcc python3-dev"
            ) from error


@cache
def _stand_in_cache() -> tempfile.TemporaryDirectory[str] | None:
    """Where Triton cannot write to its cache, which it must, give it a folder that lasts as long as this process."""
    try:
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
        return None
    except OSError:
        folder = tempfile.TemporaryDirectory(prefix="voxloom-")
        triton.knobs.cache.dir = folder.name
        return folder


@cache
def _listen_for_compiling() -> None:
    def heard(*, cache_hit: bool, **_: Any) -> None:
        if _compiling.locked() and not cache_hit:
            announce_compiling()

    if triton.knobs.compilation.listener is None:  # Triton has room for one
        triton.knobs.compilation.listener = heard


def _launcher(kernel: cuda_kernel, constants: dict[str, Any]) -> Launcher:
    pointers, typed, unused = kernel.pointers, kernel.typed, kernel.unused
    loaded: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # by device and pointer types, as Triton specialises

    def launch(grid: Grid, *args: Any) -> None:
        x, y, z = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if not (x and y and z):
            return None
        device = args[0].get_device()
        if device < 0:  # CPU tensors, in Triton's interpreter
            return kernel.launch_through_triton((x, y, z), args, constants)
        if device != current_device():
            with torch.cuda.device(device):
                return launch(grid, *args)
        values, traits = [*args, *unused], [device]
        for i in pointers:
            tensor = args[i]
            if tensor is None:
                traits.append(None)
            else:
                address = values[i] = tensor.data_ptr()
                traits.append((tensor.dtype,) if address & 15 else tensor.dtype)
        for i in typed:  # given a tensor, Triton would ask the driver about it
            values[i] = args[i].data_ptr()
        found = loaded.get(tuple(traits))
        if found is None:
            with _compiling:
                compiled = kernel.launch_through_triton((x, y, z), args, constants)
                loaded[tuple(traits)] = compiled.run, compiled.function, compiled.packed_metadata, compiled
            return None
        run, function, metadata, _owner = found  # the function's handle is valid only while its owner lives
        return run(x, y, z, current_raw_stream(device), function, metadata, None, None, None, *values)

    return launch
