"""Voxel operators as plain loops over a dictionary of cells."""

from collections import Counter, defaultdict

import numpy as np


def members(points, size, origin=0.0, batch=None, shape=None):
    """The rows of each (cloud, x, y, z), in the order that the cells are first seen."""
    size, origin = np.asarray(size, points.dtype), np.asarray(origin, points.dtype)
    found = defaultdict(list)
    for row, cell in enumerate(np.floor((points - origin) / size)):
        if np.isfinite(cell).all() and (shape is None or ((cell >= 0) & (cell < shape)).all()):
            found[(0 if batch is None else int(batch[row]), *map(int, cell))].append(row)
    return dict(found)


def commonest(column):
    votes = Counter(column.tolist())
    return min(votes, key=lambda value: (-votes[value], value))


def voxel_pool(points, features, size, *, batch=None, reduce="mean", position="mean", origin=0.0):
    """The fields of the result, by name."""
    cells = sorted(members(points, size, origin, batch).items())
    positions, merged, inverse = [], [], np.full(len(points), -1)
    for voxel, (cell, rows) in enumerate(cells):
        centre = (np.array(cell[1:]) + 0.5) * size + origin
        nearest = rows[np.linalg.norm(points[rows] - centre, axis=1).argmin()]
        positions.append({"mean": points[rows].mean(0, float), "center": centre, "nearest": points[nearest]}[position])
        if reduce == "nearest":
            merged.append(features[nearest])
        elif reduce == "majority":
            merged.append([commonest(column) for column in features[rows].T])
        else:
            merged.append(getattr(np, reduce)(features[rows], axis=0))
        inverse[rows] = voxel
    keys = np.reshape([cell for cell, _ in cells], (-1, 4))
    return {
        "points": np.reshape(positions, (-1, 3)),
        "features": np.reshape(merged, (len(cells), features.shape[1])),
        "coords": keys[:, 1:],
        "batch": keys[:, 0],
        "counts": np.array([len(rows) for _, rows in cells]),
        "inverse": inverse,
    }


def voxelize(points, features, size, max_points, max_voxels, *, origin=0.0, shape=None, batch=None, first_seen=False):
    """The fields of the result, by name."""
    seen, cells = Counter(), []
    for cell, rows in members(points, size, origin, batch, shape).items():
        seen[cell[0]] += 1
        if max_voxels is None or seen[cell[0]] <= max_voxels:
            cells.append((cell, rows))
    cells = cells if first_seen else sorted(cells)
    filled, inverse = np.zeros((len(cells), max_points, features.shape[1]), features.dtype), np.full(len(points), -1)
    for voxel, (_, rows) in enumerate(cells):
        filled[voxel, : len(rows)] = features[rows[:max_points]]
        inverse[rows] = voxel
    keys = np.reshape([cell for cell, _ in cells], (-1, 4))
    counts = np.array([min(len(rows), max_points) for _, rows in cells])
    return {"features": filled, "coords": keys[:, 1:], "batch": keys[:, 0], "counts": counts, "inverse": inverse}


def assert_fields(result, expected, tolerance=1e-6):
    for name, wanted in expected.items():
        actual = getattr(result, name)
        if actual is None:
            assert name == "batch" and not wanted.any()
            continue
        actual = actual if isinstance(actual, np.ndarray) else actual.numpy(force=True)
        assert actual.shape == wanted.shape, name
        slack = tolerance * (actual.dtype.kind == "f")
        np.testing.assert_allclose(actual, wanted, rtol=slack, atol=slack, err_msg=name)
