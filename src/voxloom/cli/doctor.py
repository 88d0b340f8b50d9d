"""`voxloom doctor`."""

import os
import platform
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from voxloom.cli import options
from voxloom.cli.errors import EXTRAS
from voxloom.cli.output import print_fields, print_json
from voxloom.runtime.versions import LEAST, is_older

_PACKAGES = (
    *("numpy", "numba", "llvmlite", "pyarrow", "chardet", "laspy", "lazrs", "pye57", "pyproj", "python-neo-lzf"),
    *("torch", "triton", "jax", "tensorflow", "paddlepaddle", "safetensors", "matplotlib", "distributed"),
)


def _versions() -> dict[str, str | None]:
    from importlib import metadata

    import voxloom

    def version(package: str) -> str | None:
        builds = (
            found
            for kind in ("", "-cpu", "-gpu", "-rocm", "-windows")
            for found in metadata.distributions(name=package + kind)
        )
        return next((found.version for found in builds), None)

    return {"voxloom": voxloom.__version__, "python": platform.python_version(), **{p: version(p) for p in _PACKAGES}}


def _outdated(versions: dict[str, str | None]) -> list[str]:
    return [
        f'{package} {found} is too old. Run: pip install "{package}>={least}"'
        for package, least in LEAST.items()
        if (found := versions[package]) and is_older(found, least) and (package != "triton" or options.has_gpu_driver())
    ]


def _missing(versions: dict[str, str | None]) -> list[str]:
    """Each absent package, with how to get it."""
    wanted = {name: f'"voxloom[{EXTRAS[name]}]"' if name in EXTRAS else name for name in versions}
    return [f"{name} (pip install {wanted[name]})" for name, version in versions.items() if not version]


def _gpus(problems: list[str]) -> dict[str, str]:
    """Describe each CUDA device, and note what would keep its kernels from running."""
    if not options.has_gpu_driver():
        return {}
    if find_spec("torch") is None:
        problems.append('There is a GPU driver, but the GPU kernels need PyTorch. Run: pip install "voxloom[torch]"')
        return {}
    import torch

    if not torch.cuda.is_available():
        problems.append(
            f"There is a GPU driver, but PyTorch {torch.__version__} finds no GPU that it can use. "
            "Install the build for your CUDA or ROCm from https://pytorch.org/get-started/locally/"
        )
        return {}
    windows = sys.platform == "win32"  # whose Triton brings a compiler
    if find_spec("triton") is None:
        problems.append(f"The GPU kernels need Triton. Run: pip install {'triton-windows' if windows else 'triton'}")
    if not windows and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        problems.append("Triton needs a C compiler. Install gcc or clang, or set CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        problems.append("Triton needs Python.h. Install Python's development package, such as python3-dev.")
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {f"cuda:{index}": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for index, gpu in enumerate(found)}


def _cache(problems: list[str]) -> dict[str, Any]:
    from voxloom.runtime.cache import cache_folder

    folder = cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    if not writable:
        problems.append(f"{folder} is not writable, so every run compiles afresh. Set VOXLOOM_CACHE_DIR.")
    sizes = [path.stat().st_size for path in folder.glob("*.kernel")] if nearest == folder else []
    return {"folder": folder, "writable": writable, "kernels": len(sizes), "bytes": sum(sizes)}


def _report() -> dict[str, Any]:
    from llvmlite.binding import get_host_cpu_name

    from voxloom.runtime.threads import get_num_threads
    from voxloom.runtime.tracing import VECTOR_BYTES

    versions = _versions()
    problems = _outdated(versions)
    return {
        "versions": versions,
        "platform": platform.platform(),
        "vector_bits": 8 * VECTOR_BYTES,
        "threads": get_num_threads(),
        "devices": {"cpu": f"{platform.machine()}, {get_host_cpu_name()}", **_gpus(problems)},
        "cache": _cache(problems),
        "problems": problems,
    }


def command(
    compile: Annotated[
        bool, typer.Option("--compile", help="Compile the common kernels now, so that first calls need not.")
    ] = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Check the installation, and compile ahead of time.

    Shows versions, vector width, threads, devices and the cache folder.

    \b
    Examples:
      voxloom doctor
      voxloom doctor --compile
    """
    chosen, seconds = options.choose_device(device), {}
    if compile:
        from voxloom.cli.warmup import warm_up

        seconds = warm_up(chosen)
    report = _report()
    if as_json:
        print_json(report | ({"compile_seconds": seconds} if compile else {}))
        return
    versions, cache = report["versions"], report["cache"]
    print_fields(
        {
            "versions": [f"{name} {version}" for name, version in versions.items() if version],
            "not installed": _missing(versions) or "nothing",
            "platform": report["platform"],
            "vector width": f"{report['vector_bits']} bits",
            "threads": report["threads"],
            "devices": [f"{name} ({about})" for name, about in report["devices"].items()],
            "cache folder": f"{cache['folder']} ({cache['kernels']} kernels, {cache['bytes'] / 2**20:.1f} MiB)",
            "compiled": [f"{name} in {time:.1f} s" for name, time in seconds.items()],
            "problems": report["problems"] or "none found",
        }
    )
