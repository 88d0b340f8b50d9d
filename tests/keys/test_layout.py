"""Keys against a lexicographic sort."""

import numpy as np
import pytest

from voxloom.keys.cpu import unpack_keys
from voxloom.keys.layout import key_layout, pack_field


@pytest.mark.parametrize("spans", [(1, 1), (3, 8, 9, 1), (2, 2**32, 2**30)])
def test_keys_sort_as_their_sites_and_unpack_to_them(spans):
    sites = np.random.default_rng(0).integers(0, spans, (200, len(spans))) - np.array(spans) // 2
    layout = key_layout(sites.min(0).tolist(), sites.max(0).tolist())
    keys = sum(map(pack_field, sites.T, layout.fields))
    assert keys.min() >= 0 and int(keys.max()) < layout.end <= 2**layout.bits
    assert keys.argsort(kind="stable").tolist() == np.lexsort(sites.T[::-1]).tolist()
    coords, batch = np.empty((200, len(spans) - 1), np.int32), np.empty(200, np.int32)
    unpack_keys(keys, layout.fields, coords, batch)
    assert np.column_stack([batch, coords]).tolist() == sites.tolist()
