import os

import numpy as np
import pytest

from voxloom.processing import spill
from voxloom.processing.grouping import Grouping
from voxloom.processing.tables import Sample, blocks, join


@pytest.fixture(autouse=True)
def nothing_held(monkeypatch):
    monkeypatch.setattr(spill, "_HELD_BYTES", 0)


def cut(values, *ends):
    return [{"key": part} for part in np.split(values, ends)]


def test_blocks_and_samples_do_not_depend_on_the_cuts():
    tables, sample = cut(np.arange(23), 0, 1, 13, 14, 14), Sample(6)
    assert [block["key"].tolist() for block in blocks(tables, 10)] == [[*range(10)], [*range(10, 20)], [20, 21, 22]]
    for table in tables:
        sample.add(table)
    assert sample.table["key"].tolist() == [0, 4, 8, 12, 16, 20]


def test_buckets_keep_their_order_and_the_file_has_no_name(tmp_path):
    store, values = spill.Spill(tmp_path), np.arange(1000)
    for table in cut(values, 400):
        store.scatter(table, np.arange(len(table["key"])), table["key"] % 300)
    assert join(list(store.read(299)))["key"].tolist() == [299, 599, 899]
    assert store.counts.total() == 1000 and not list(store.read(300))
    assert os.name == "nt" or not os.listdir(tmp_path)


def test_a_merge_sorts_runs_that_interleave_or_follow_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_PAGE_ROWS", 5)
    monkeypatch.setattr(spill, "_PAGES", 2)
    keys = np.unique(np.random.default_rng(0).integers(-9, 9, (600, 3)), axis=0)
    for order in (np.random.default_rng(1).permutation(len(keys)), np.arange(len(keys))[::-1]):
        sorter = spill.Sorter(tmp_path)
        for table in cut(keys[order], 1, 200, 230):
            sorter.add(table)
        tables = list(sorter)
        np.testing.assert_array_equal(join(tables)["key"], keys)
        assert max(len(table["key"]) for table in tables) <= 40


class Lists(list):
    def __init__(self, capacity):
        super().__init__([] for _ in range(capacity))

    def add(self, groups, table):
        for group, row in zip(groups, table["row"]):
            self[group].append(row)


def test_each_key_meets_one_aggregate_with_its_rows_in_order(tmp_path):
    keys = np.random.default_rng(0).integers(-15, 15, (3000, 2))
    grouping = Grouping(Lists, 4, tmp_path)
    for table in blocks([{"key": keys, "row": np.arange(3000)}], 700):
        grouping.add(table)
    found = [(key.tolist(), rows) for known, lists in grouping.finish() for key, rows in zip(known, lists)]
    assert sorted(found) == [
        (key, np.flatnonzero((keys == key).all(1)).tolist()) for key in np.unique(keys, axis=0).tolist()
    ]
