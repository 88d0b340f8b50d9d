"""Run the benchmarks: `python -m benchmarks [SUITE ...] [--device cuda] [--match TEXT] [--save]`."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import voxloom as vl
from benchmarks import scenes
from voxloom.runtime.atomic import atomic_path

FOLDER = Path(__file__).parent
SUITES = sorted(path.stem for path in (FOLDER / "suites").glob("[a-z]*.py"))
PACKAGES = """voxloom numba numpy torch triton spconv spconv-cu126 spconv-triton open3d-cpu paddlepaddle pykdtree scipy
small_gicp fpsample flannrust napf cupy-cuda13x shapely opencv-python-headless kiss-matcher onnxruntime
flex_gemm""".split()  # noqa: SIM905


def setting(device: str) -> dict[str, object]:
    """What the figures depend on."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
        hardware = f"{names[0]}, {torch.backends.cpu.get_cpu_capability()}, {vl.get_num_threads()} threads"
    return {"hardware": hardware, "scenes": "real" if scenes.DATA else "generated", "versions": versions}


def run_suite(suite: str, device: str, match: str, save: bool) -> None:
    """Run a suite's workloads: its generators of rows, named cpu_* or cuda_*."""
    torch.set_num_threads(vl.get_num_threads())
    os.environ["OMP_NUM_THREADS"] = str(vl.get_num_threads())  # for peers, which suites import later
    if not scenes.DATA:
        print("VOXLOOM_DATA is not set, so these figures are for generated scenes.")
    path = FOLDER / "results" / f"{suite}-{device}.json"
    workloads = vars(importlib.import_module(f"benchmarks.suites.{suite}"))
    workloads = {name: rows for name, rows in workloads.items() if name.startswith(f"{device}_")}
    saved = json.loads(path.read_text())["rows"] if match and path.exists() else {}
    for name, rows in workloads.items():
        if re.search(match, name):
            saved[name] = [dataclasses.asdict(row) for row in rows()]
            if save:
                text = json.dumps({**setting(device), "rows": {key: saved[key] for key in workloads if key in saved}})
                rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
                with atomic_path(path) as scratch:
                    scratch.write_text(json.dumps(rounded, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--match", default="", help="run only the benchmarks whose function's name matches this regex")
    parser.add_argument("--save", action="store_true", help="keep the rows in benchmarks/results")
    args = parser.parse_args()
    if len(args.suites) == 1:
        run_suite(args.suites[0], args.device, args.match, args.save)
        return
    # A process for each, as a peer's thread pool or the GPU profiler would slow the suites that follow.
    command = [sys.executable, "-m", "benchmarks", "--device", args.device, "--match", args.match]
    command += ["--save"] * args.save
    failed = [suite for suite in args.suites or SUITES if subprocess.run([*command, suite]).returncode]
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
