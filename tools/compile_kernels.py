"""Compile for GPUs, without them, every Triton kernel variant that a test run launched, and check that it fits.

The interpreter accepts code that the compiler rejects, so run both:

    VOXLOOM_LAUNCH_LOG=launches.jsonl pytest -k triton
    python tools/compile_kernels.py launches.jsonl --target sm_75 gfx942
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")
# The KiB of shared memory that a program may take.
TARGETS = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_120": 99, "gfx942": 64}
INTERPRETED = "sm_90"  # whose tiles the interpreter uses
TILED = ("_implicit_gemm", "_split_k")


def describe_launch(kernel: Any, args: Any, constants: Any) -> str:
    import torch

    function = kernel.function.fn
    types = [str(arg.dtype) if torch.is_tensor(arg) else None for arg in args]
    return json.dumps([function.__module__, function.__name__, types, constants], default=lambda t: {"tl": t.name})


def record_launches(log: Path) -> None:
    """Append a line to `log` for each distinct launch in this process."""
    from voxloom.runtime.launch import cuda_kernel

    launch, seen = cuda_kernel.launch_through_triton, set()

    def recorded(self: Any, grid: Any, args: Any, constants: Any) -> Any:
        line = describe_launch(self, args, constants)
        if line not in seen and self.function.fn.__module__.startswith("voxloom."):
            seen.add(line)
            with log.open("a") as file:
                print(line, file=file)
        return launch(self, grid, args, constants)

    cuda_kernel.launch_through_triton = recorded


def capability(target: str) -> int | None:
    return int(target.removeprefix("sm_")) if target.startswith("sm_") else None


def largest_tiles(target: str) -> list[str]:
    """The launches of convolutions and their gradients, in each type, with the largest tiles that a target gets."""
    import torch

    from voxloom.primitives.cuda import conv, conv_weight, tiles
    from voxloom.runtime.launch import Gpu, cuda_kernel

    lines, table = [], torch.zeros((27, 1), dtype=torch.int32)
    kinds = [(torch.float16, "ieee"), (torch.float32, "ieee"), (torch.float32, "tf32"), (torch.float64, "ieee")]
    if target != "sm_75":
        kinds.append((torch.bfloat16, "ieee"))
    conv._layout.cache_clear()
    conv_weight._layout.cache_clear()
    with (
        mock.patch.object(tiles, "describe_gpu", return_value=Gpu(1024 * TARGETS[target], capability(target))),
        mock.patch.object(tiles, "precision") as precision,
        mock.patch.object(cuda_kernel, "launch_through_triton", lambda k, _, *a: lines.append(describe_launch(k, *a))),
    ):
        for dtype, precision.return_value in kinds:
            for channels in (64, 96, 256):
                x, weight = torch.empty((1, channels), dtype=dtype), torch.empty((27, channels, channels), dtype=dtype)
                conv.conv(x, weight, table, None, *[x[0]] * 5, x, groups=1, mirror=False)  # with all that fuses
                conv.conv(x, weight.mT, table, None, groups=1, mirror=True)
                conv_weight.conv_weight(x, x, table, None, groups=1, mirror=False)
    return [line for line in dict.fromkeys(lines) if json.loads(line)[1] in TILED]


def compile_launch(target: str, module: str, name: str, types: list[str | None], constants: dict[str, Any]) -> Any:
    import triton
    import triton.language as tl
    from triton._utils import canonicalize_dtype
    from triton.backends.compiler import GPUTarget

    home = importlib.import_module(module)
    function = getattr(home, name).function
    if name == "_look_up":  # the interpreter's far larger block would take minutes to compile
        constants["BLOCK"] = home._BLOCK
    options = {key: constants.pop(key) for key in OPTIONS if key in constants}
    fixed = {key: tl.dtype(value["tl"]) if isinstance(value, dict) else value for key, value in constants.items()}
    fixed = {key: tuple(value) if isinstance(value, list) else value for key, value in fixed.items()}
    signature, aligned = {}, {}
    for i, param in enumerate(function.params):
        if i < len(types) and types[i]:
            signature[param.name] = "*" + canonicalize_dtype(types[i])
            aligned[i,] = [] if param.annotation_type else [["tt.divisibility", 16]]
        elif i < len(types) and param.annotation_type:
            signature[param.name] = param.annotation_type
        else:
            signature[param.name] = "constexpr"
            fixed.setdefault(param.name, param.default if param.has_default else None)
    source = triton.compiler.ASTSource(function, signature, fixed, aligned)
    gpu = GPUTarget("cuda", capability(target), 32) if capability(target) else GPUTarget("hip", target, 64)
    return triton.compile(source, target=gpu, options=options)


def stack_bytes(kernel: Any) -> int:
    """What each thread keeps in memory: spilled registers, and some 32 bytes for a sine."""
    from triton import knobs

    if "amdgcn" in kernel.asm:
        return int(re.findall(r"ScratchSize: (\d+)", kernel.asm["amdgcn"])[-1])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def count_failures(target: str, lines: list[str]) -> int:
    failed = shared = 0
    for line in lines:
        try:
            kernel = compile_launch(target, *json.loads(line))
            if kernel.metadata.shared > 1024 * TARGETS[target]:
                raise MemoryError(f"needs {kernel.metadata.shared} bytes of shared memory")
            if kernel.metadata.num_warps * kernel.metadata.target.warp_size > 1024:
                raise MemoryError(f"needs {kernel.metadata.num_warps} warps")
        except Exception as error:
            failed += 1
            print(f"FAILED on {target}: {line}\n{error}\n{error.__cause__ or ''}")
            continue
        shared = max(shared, kernel.metadata.shared)
        if (stack := stack_bytes(kernel)) > 64:
            print(f"Spills {stack} bytes on {target}: {line}")
    kernels = {tuple(json.loads(line)[:2]) for line in lines}
    print(
        f"{target}: compiled {len(lines) - failed} of {len(lines)} variants of {len(kernels)} kernels, "
        f"in up to {shared / 1024:.1f} of its {TARGETS[target]} KiB of shared memory"
    )
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--most", type=int, default=1000, help="variants to compile per kernel")
    parser.add_argument("--target", nargs="+", choices=[*TARGETS, "all"], default=[INTERPRETED])
    args = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    variants: dict[tuple[str, str], list[str]] = {}
    for line in sorted(set(args.log.read_text().splitlines())):
        variants.setdefault(tuple(json.loads(line)[:2]), []).append(line)
    lines = [line for found in variants.values() for line in found[:: -(-len(found) // args.most)]]
    untiled, failed = [line for line in lines if json.loads(line)[1] not in TILED], 0
    for target in TARGETS if "all" in args.target else args.target:
        failed += count_failures(target, (lines if target == INTERPRETED else untiled) + largest_tiles(target))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
