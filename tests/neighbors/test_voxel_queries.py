import numpy as np
import pytest

from tests.neighbors.reference import put
from voxloom.neighbors import voxel_query


@pytest.mark.parametrize(("count", "reach", "radius"), [(4, (1, 2, 3), 2.5), (90, 2**31 - 1, np.inf), (2, 0, 1.0)])
def test_neighbours_equal_a_filter_over_all_voxels(device, count, reach, radius):
    rng, table = np.random.default_rng(0), np.full((2, 5, 6, 7), -1, np.int32)
    sites = np.argwhere(rng.random(table.shape) < 0.35)
    rows, points = rng.permutation(len(sites)), np.empty((len(sites), 3), np.float32)
    table[tuple(sites.T)], points[rows] = rows, sites[:, 1:]
    cells = np.column_stack([rng.integers(-1, 3, 20), rng.integers(-2, 8, (20, 3))])
    queries = np.float32(cells[:, 1:] + (0.5, 0, 0))
    found = voxel_query(*put(device, points, table, queries, cells), count, reach=reach, radius=radius).tolist()
    for query, cell, listed in zip(queries, cells, found, strict=True):
        near = (sites[:, 0] == cell[0]) & (abs(sites - cell)[:, 1:] <= reach).all(1)
        near &= np.linalg.norm(sites[:, 1:] - query, axis=1) <= radius
        assert listed == [*rows[near], *[-1] * count][:count]


def test_a_table_with_rows_that_do_not_exist_is_refused():
    points, table, cells = np.zeros((2, 3)), np.full((1, 1, 1, 1), 2), np.zeros((2, 4), int)
    with pytest.raises(ValueError, match="table holds 2, but there are 2 points"):
        voxel_query(points, table, points, cells, 1, reach=1, radius=1)
