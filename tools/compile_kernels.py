"""Compile for an H100, without one, every Triton kernel variant that a test run launched.

The interpreter accepts code that the compiler rejects, so run both:

    VOXLOOM_LAUNCH_LOG=launches.jsonl pytest -k triton
    python tools/compile_kernels.py launches.jsonl
"""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")
SHARED_MEMORY = 227 * 1024


def record_launches(log: Path) -> None:
    """Append a line to `log` for each distinct launch in this process."""
    import torch

    from voxloom.runtime.launch import cuda_kernel

    launch, seen = cuda_kernel.launch_through_triton, set()

    def recorded(self: Any, grid: Any, args: Any, constants: Any) -> Any:
        function = self.function.fn
        types = [str(arg.dtype) if torch.is_tensor(arg) else None for arg in args]
        line = json.dumps([function.__module__, function.__name__, types, constants], default=lambda t: {"tl": t.name})
        if line not in seen and function.__module__.startswith("voxloom."):
            seen.add(line)
            with log.open("a") as file:
                print(line, file=file)
        return launch(self, grid, args, constants)

    cuda_kernel.launch_through_triton = recorded


def compile_launch(module: str, name: str, types: list[str | None], constants: dict[str, Any]) -> Any:
    import triton
    import triton.language as tl
    from triton._utils import canonicalize_dtype
    from triton.backends.compiler import GPUTarget

    function = getattr(importlib.import_module(module), name).function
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
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--most", type=int, default=1000, help="variants to compile per kernel")
    args = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    variants: dict[tuple[str, str], list[str]] = {}
    for line in sorted(set(args.log.read_text().splitlines())):
        variants.setdefault(tuple(json.loads(line)[:2]), []).append(line)
    lines = [line for found in variants.values() for line in found[:: -(-len(found) // args.most)]]
    failed = 0
    for line in lines:
        try:
            shared = compile_launch(*json.loads(line)).metadata.shared
            if shared > SHARED_MEMORY:
                raise MemoryError(f"needs {shared} bytes of shared memory")
        except Exception as error:
            failed += 1
            print(f"FAILED {line}\n{error}\n{error.__cause__ or ''}")
    print(f"Compiled {len(lines) - failed} of {len(lines)} variants of {len(variants)} kernels")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
