"""Inverse-distance weights."""

import numpy as np

from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel


def inverse_distance_weights(
    squared: np.ndarray, indices: np.ndarray, *, power: float, dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    weights, columns = np.empty(indices.shape, dtype), np.empty(indices.shape, np.int32)
    parallel(_weigh, len(indices), squared, indices, power / 2, weights, columns, grain=1 + 16384 // indices.shape[1])
    return weights.reshape(-1), columns


@cpu_kernel
def _weigh(
    start: int,
    stop: int,
    squared: np.ndarray,
    indices: np.ndarray,
    exponent: float,
    weights: np.ndarray,
    columns: np.ndarray,
) -> None:
    for q in range(np.uintp(start), np.uintp(stop)):
        total = 0.0
        for j in range(indices.shape[1]):
            weight = 0.0
            if indices[q, j] >= 0:
                ratio = np.float64(squared[q, 0]) / squared[q, j] if squared[q, j] > squared[q, 0] else 1.0
                weight = np.sqrt(ratio) if exponent == 0.5 else ratio if exponent == 1 else ratio**exponent
            weights[q, j], columns[q, j] = weight, indices[q, j] if weight > 0 else -1
            total += weight
        for j in range(indices.shape[1]):
            weights[q, j] /= max(total, 1.0)
