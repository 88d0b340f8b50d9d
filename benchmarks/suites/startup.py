"""What a fresh process pays: the import, and first calls with an empty and with a warm kernel cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Row, Timing

_CLOUD = """
import numpy as np, voxloom as vl
points = np.random.default_rng(0).random((6000, 3), np.float32)
points[np.arange(6000), np.arange(6000) % 3] = 0
coords = np.unique((points * 50).astype(np.int32), axis=0)
features, weight = np.ones((len(coords), 16), np.float32), np.ones((3, 3, 3, 16, 16), np.float32)
"""
_OPERATORS = {
    "voxel_pool": "vl.voxel_pool(points, points, 0.05)",
    "subm_conv": "vl.subm_conv(vl.SparseTensor(features, coords), weight)",
    "sparse_pool": "vl.sparse_pool(vl.SparseTensor(features, coords), 2)",
    "PointIndex.knn": "vl.PointIndex(points).knn(points, 3)",
    "interpolate": "vl.interpolate(points, points, points)",
    "estimate_normals": "vl.estimate_normals(points)",
    "register": "vl.register(points + 0.01, points)",
}


def _timed(name: str, setup: str, statement: str, cache: str, limit: float) -> Row:
    """Time one statement, once, in a new process. The peak is that whole process's."""
    code = f"""{setup}
import re, time
start = time.perf_counter()
{statement}
elapsed = time.perf_counter() - start
print(elapsed * 1e3, int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]) / 1024)"""
    environment = {**os.environ, "VOXLOOM_CACHE_DIR": cache}
    milliseconds, peak = map(float, subprocess.check_output([sys.executable, "-c", code], env=environment).split())
    row = Row(name, Timing(milliseconds, 0, milliseconds, peak), {}, limit=limit)
    print(row, flush=True)
    return row


def cpu_import() -> Iterator[Row]:
    yield _timed("`import voxloom`", "", "import voxloom", "", 500)


def cpu_first_calls() -> Iterator[Row]:
    for name, statement in _OPERATORS.items():
        with tempfile.TemporaryDirectory() as cache:
            for state, limit in ("empty", 10_000), ("warm", 1_000):
                yield _timed(f"First `{name}`, {state} cache", _CLOUD, statement, cache, limit)
