import numpy as np
import pytest

from voxloom.segmentation.tiles import cut_tiles


@pytest.mark.parametrize("extent", [(40, 40, 3), (200, 0.1, 0.1), (0.5, 0.5, 200)])
def test_each_query_is_in_one_small_tile_with_all_its_context(extent):
    points, queries = np.random.default_rng(0).random((2, 1500, 3)) * extent + (5e5, 4e6, 0)
    queries[:2] = [[np.nan, 0, 0], [0, np.inf, 0]]
    tiles = list(cut_tiles(points, queries, 1.0, 200))
    assert sorted(np.concatenate([asked for _, asked in tiles])) == list(range(2, 1500))
    for rows, asked in tiles:
        near = (np.abs(points[:, None] - queries[asked]).max(2) <= 1).any(1)
        assert set(np.flatnonzero(near)) <= set(rows) and len(rows) <= 200


def test_a_roof_keeps_the_ground_far_below_it():
    points = np.random.default_rng(0).random((1000, 3)) * (50, 50, 0)
    tiles = list(cut_tiles(points, points + np.array([0, 0, 30]), 1.0, 100))
    assert len(tiles) > 1 and all(set(asked) <= set(rows) for rows, asked in tiles)


def test_a_stray_point_gets_its_own_tile():
    points = np.float32([[0, 0, 0], [1, 1, 0], [0, 0, 1e9], [-1e9, 0, 0]])
    assert sorted(asked.tolist() for _, asked in cut_tiles(points, points, 1.0, 100)) == [[0, 1], [2], [3]]


def test_a_dense_block_is_not_cut_into_tiles_that_each_need_all_of_it():
    points = np.random.default_rng(0).random((500, 3)) * 2.2
    assert len(list(cut_tiles(points, points, 1.0, 10))) == 1


def test_coincident_points_and_none():
    points = np.zeros((500, 3))
    assert [len(asked) for _, asked in cut_tiles(points, points, 1.0, 10)] == [500]
    assert not list(cut_tiles(points, points[:0], 1.0, 10))
