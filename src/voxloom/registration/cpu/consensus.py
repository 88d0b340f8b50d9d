"""Matching descriptors, and finding the matches that bear each other out."""

import math
from operator import add

import numpy as np

from voxloom.registration.costs import dot
from voxloom.runtime.jit import cpu_kernel
from voxloom.runtime.threads import parallel
from voxloom.runtime.tracing import INT64, Memory, Value, Variable, loop, set_bits, traced, when, where

_LANES = 16
_QUERIES = 6  # at once: their sums fill 12 of AVX2's registers
_PANELS = 128  # runs of `_LANES` rows that stay in the cache while the queries pass
_WORDS = 8  # of the graph, at once


def nearest_features(queries: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # |q - f|² = |q|² - 2 (q · f - |f|² / 2), so with one more channel the nearest has the greatest product.
    # Features lie by channel in panels. Padding repeats the last row, which loses the tie to it.
    (count, channels), mean = queries.shape, features.mean(0)
    features = features.take(np.arange(-(-len(features) // _LANES) * _LANES), 0, mode="clip") - mean
    features = np.c_[features, (features * features).sum(1) / -2]
    panels = features.reshape(-1, _LANES, channels + 1).swapaxes(1, 2).copy()
    padded = np.ones((-(-count // _QUERIES) * _QUERIES, channels + 1), queries.dtype)
    padded[:count, :channels] = queries - mean
    best, found = np.full((len(padded), _LANES), -np.inf, queries.dtype), np.zeros((len(padded), _LANES), np.int32)
    parallel(_nearest_features, len(padded) // _QUERIES, padded, panels, best, found, grain=1 + 512 // len(panels))
    greatest = best[:count].max(1)
    rows = np.where(best[:count] < greatest[:, None], 2**31 - 1, found[:count] * _LANES + np.arange(_LANES)).min(1)
    return rows, np.maximum(np.square(padded[:count, :channels]).sum(1) - 2 * greatest, 0)


@traced
def _compare(
    queries: Memory, first: Value, panels: Memory, panel: Value, width: Value, best: Memory, found: Memory
) -> None:
    sums = [Variable(panels.constant(0, _LANES)) for _ in range(_QUERIES)]
    with loop(0, width) as channel:
        values = panels.run((panel * width + channel) * _LANES, _LANES)
        for row, total in enumerate(sums):
            total.value += values * queries[(first + row) * width + channel]
    for row, total in enumerate(sums):
        at = (first + row) * _LANES
        better = total.value > best.run(at, _LANES)
        best[at] = where(better, total.value, best.run(at, _LANES))
        found[at] = where(~better, found.run(at, _LANES), panel)


@cpu_kernel
def _nearest_features(
    start: int, stop: int, queries: np.ndarray, panels: np.ndarray, best: np.ndarray, found: np.ndarray
) -> None:
    for first in range(0, len(panels), _PANELS):
        for group in range(start, stop):
            for panel in range(first, min(first + _PANELS, len(panels))):
                _compare(queries, group * _QUERIES, panels, panel, queries.shape[1], best, found)


def consistent_matches(matches: np.ndarray, *, slack: float, partners: int) -> tuple[np.ndarray]:
    count = matches.shape[1]
    table = np.full((12, -(-count // (64 * _WORDS)) * 64 * _WORDS), math.nan, np.float32)
    table[:, :count] = matches
    graph, ranks = np.empty((count, table.shape[1] // 64), np.int64), np.zeros((count, partners), np.int32)
    parallel(_build_graph, count, table, slack, graph, grain=64)
    parallel(_rank_partners, count, graph, ranks, grain=64)
    return (ranks,)


@traced
def _compatible(table: Memory, columns: Value, i: Value, first: Value, slack: Value) -> Value:
    # A bit for each of the matches from `first` on.
    p, n, q, m = ([table[(3 * part + axis) * columns + i] for axis in range(3)] for part in range(4))
    pp, nn, qq, mm = (
        [table.run((3 * part + axis) * columns + first, _LANES) for axis in range(3)] for part in range(4)
    )
    d, e = [a - b for a, b in zip(pp, p)], [a - b for a, b in zip(qq, q)]
    length = ((dot(d, d) + dot(e, e)) * 0.5).call("sqrt")

    def differ(a: Value, b: Value) -> Value:
        return (a.call("fabs") - b.call("fabs")).call("fabs")

    kept = ((dot(d, d) - dot(e, e)).call("fabs") < 2 * length) & (length > 2) & (differ(dot(n, nn), dot(m, mm)) < slack)
    slants = differ(dot(n, d), dot(m, e)), differ(dot(nn, d), dot(mm, e))
    return (kept & (slants[0] < length * slack) & (slants[1] < length * slack)).mask()


@cpu_kernel
def _build_graph(start: int, stop: int, table: np.ndarray, slack: float, graph: np.ndarray) -> None:
    for i in range(start, stop):
        for word in range(graph.shape[1]):
            bits = 0
            for bit in range(0, 64, _LANES):
                bits |= _compatible(table, table.shape[1], i, 64 * word + bit, slack) << bit
            graph[i, word] = bits


@traced
def _rank_row(graph: Memory, count: Value, words: Value, i: Value, ranks: Memory, partners: Value) -> None:
    ours, ranks = graph + i * words, ranks + i * partners
    with loop(0, words) as word, set_bits(ours[word]) as bit:
        j, shared = 64 * word + bit, Variable(graph.constant(0, _WORDS))
        with loop(0, words, _WORDS) as at:
            shared.value += (ours.run(at, _WORDS) & graph.run(j * words + at, _WORDS)).call("ctpop")
        rank = Variable((shared.value.across(add)[0] + 1) * count - 1 - j)
        with when(rank.value > ranks[partners - 1], likely=False), loop(0, partners) as place:
            held = ranks[place].to(INT64)
            ranks[place] = where(rank.value > held, rank.value, held)
            rank.value = where(rank.value > held, held, rank.value)


@cpu_kernel
def _rank_partners(start: int, stop: int, graph: np.ndarray, ranks: np.ndarray) -> None:
    for i in range(start, stop):
        _rank_row(graph, len(graph), graph.shape[1], i, ranks, ranks.shape[1])
