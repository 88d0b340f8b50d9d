"""Kernels on a CPU with the narrowest vectors, and what importing costs."""

import os
import subprocess
import sys

import pytest

NARROW = """
import numpy as np, voxloom as vl
from voxloom.runtime.tracing import VECTOR_BYTES
rng = np.random.default_rng(0)
x, weight = rng.random((50, 19), np.float32), rng.random((3, 19, 21), np.float32)
y = vl.subm_conv(vl.SparseTensor(x, np.arange(50)[:, None]), weight).features
padded = np.pad(x, ((1, 1), (0, 0)))
np.testing.assert_allclose(y, sum(padded[t : t + 50] @ weight[t] for t in range(3)), rtol=1e-5)
points = rng.random((300, 3), np.float32)
nearest = np.linalg.norm(points[:, None] - points, axis=2).argsort(1)[:, :3]
np.testing.assert_array_equal(vl.PointIndex(points).knn(points, 3).indices, nearest)
print(VECTOR_BYTES)
"""


@pytest.mark.slow
def test_narrow_vectors():
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    assert subprocess.check_output([sys.executable, "-c", NARROW], env=environment, text=True).strip() == "16"


def test_importing_loads_nothing_heavy():
    code = "import sys, voxloom; print(sorted({'numba', 'torch', 'jax', 'tensorflow', 'paddle'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
