"""Counting the sites that a window generates, in bounded memory, so that too large a map is refused before planning."""

import math

from voxloom.keys.layout import Field, pack_field
from voxloom.runtime.buffers import arange, cast, full, namespace
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse.limits import MAX_TABLE, check_table, generated_box, site_layout
from voxloom.sparse.window import Axes, Window

_LINKS = 2**20  # listed at a time


def most_generated(links: int, taps: int) -> int:
    """The most sites that so many links can reach, once `check_generated` has passed them."""
    return min(links, max(_LINKS, MAX_TABLE // taps))


def check_generated(coords: Buffer, batch: Buffer, window: Window, transposed: bool, shape: Axes | None) -> None:
    """Raise unless the map onto every site that these feed is within the limit. Most calls need no count to tell."""
    taps = math.prod(window.kernel)
    check_table(taps, batch.shape[0])
    links = batch.shape[0] * window.fan_out(transposed)
    if links <= _LINKS or taps * links <= MAX_TABLE:  # a planner lists few links cheaply, then counts for itself
        return
    xp = namespace(batch)
    sites = cast(xp.concatenate([batch[:, None], coords], axis=1)[batch >= 0], "int64")
    if not len(sites):
        return
    low, high = box = generated_box((xp.amin(sites, 0).tolist(), xp.amax(sites, 0).tolist()), window, transposed, shape)
    fields = site_layout(box).fields
    if taps * math.prod(max(b - a + 1, 0) for a, b in zip(low, high)) <= MAX_TABLE:
        return
    found, first = full((0,), 0, batch, "int64"), 0
    while first < len(sites):
        stop = first + max(_LINKS, len(found)) // max(window.fan_out(transposed), *window.kernel)
        keys = xp.concatenate([found, _keys(sites[first:stop], fields, window, transposed)])
        found = xp.unique(keys, return_counts=True)[0]  # without the counts NumPy hashes, which is far slower
        check_table(taps, len(found))
        first = stop


def _keys(sites: Buffer, fields: tuple[Field, ...], window: Window, transposed: bool) -> Buffer:
    """For each link from some rows of (batch, *coords), its output's key."""
    keys, owners = pack_field(sites[:, 0], fields[0]), arange(len(sites), sites, "int64")
    for axis, (field, size, stride, padding, dilation) in enumerate(zip(fields[1:], *window), 1):
        values, reach = sites[:, axis, None], arange(size, sites, "int64") * dilation - padding
        outputs = values * stride + reach if transposed else (values - reach) // stride
        linked = (outputs >= field[0]) & (outputs <= field[1]) & (transposed or (values - reach) % stride == 0)
        links, taps = namespace(sites).where(linked[owners])
        owners = owners[links]
        keys = keys[links] | pack_field(outputs[owners, taps], field)
    return keys
