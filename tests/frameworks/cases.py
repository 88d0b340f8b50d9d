"""A call of every native function, each beside a plain NumPy reference."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import voxloom as vl
from tests.boxes.cases import BOX_CASES

_random = np.random.default_rng(0)


def floats(*shape):
    return _random.normal(size=shape).astype(np.float32)


SHAPE = (4, 4, 4)
_sites = _random.permutation(np.argwhere(_random.random((2, *SHAPE)) < 0.25)).astype(np.int32)
BATCH, COORDS, FEATURES = _sites[:, 0].copy(), _sites[:, 1:].copy(), floats(len(_sites), 4)
POINTS, QUERIES, VALUES, LABELS = floats(40, 3), floats(9, 3), floats(40, 4), _random.integers(0, 2, 40, np.int32)
CUBE, HALVING, BIAS = floats(3, 3, 3, 4, 6), floats(2, 2, 2, 4, 4), floats(6)
CSR = _random.integers(0, 40, 30, np.int32), _random.integers(0, 8, 30, np.int32), np.int32([0, 7, 7, 20, 30])


class Case(NamedTuple):
    """`call` and `reference` take the variables, then the constants, and return a tuple of arrays.

    The first of those has gradients in the variables. `static` says that sizes follow from the constants.
    """

    call: Callable
    reference: Callable
    variables: tuple
    constants: tuple = ()
    static: bool = True


def sparse(features, coords, batch):
    return vl.SparseTensor(features, coords, batch=batch, shape=SHAPE, batch_size=2)


def grid(features, coords, batch):
    dense = np.zeros((2, *SHAPE, features.shape[1]))
    dense[(batch, *coords.T)] = features
    return dense


def blocks(dense):
    """(B, X, Y, Z, C) as (B, X / 2, Y / 2, Z / 2, 8, C)."""
    return dense.reshape(2, 2, 2, 2, 2, 2, 2, -1).transpose(0, 1, 3, 5, 2, 4, 6, 7).reshape(2, 2, 2, 2, 8, -1)


def occupancy(coords, batch):
    return blocks(grid(np.ones((len(batch), 1)), coords, batch))


def subm_reference(features, weight, bias, coords, batch):
    padded = np.pad(grid(features, coords, batch), [(0, 0), *[(1, 1)] * 3, (0, 0)])
    return (
        bias + sum(padded[(batch, *(coords + tap).T)] @ weight[tap] for tap in itertools.product(range(3), repeat=3)),
    )


def grouped_reference(features, weight, coords, batch):
    halves = zip(np.split(features, 2, 1), np.split(weight, 2, -1))
    return (np.hstack([subm_reference(*half, 0, coords, batch)[0] for half in halves]),)


def strided(features, weight, coords, batch):
    y = vl.sparse_conv(sparse(features, coords, batch), weight, stride=2)
    return y.features, y.coords, y.batch


def strided_reference(features, weight, coords, batch):
    sites = np.argwhere(occupancy(coords, batch).any((4, 5)))
    values = np.einsum("mtc,tcd->md", blocks(grid(features, coords, batch))[tuple(sites.T)], weight.reshape(8, 4, 4))
    return values, sites[:, 1:], sites[:, 0]


def round_trip(features, weight, coords, batch):
    x = sparse(features, coords, batch)
    return (vl.sparse_conv_transpose(vl.sparse_pool(x, 2, reduce="sum"), weight, stride=2, onto=x).features,)


def round_trip_reference(features, weight, coords, batch):
    sums = blocks(grid(features, coords, batch)).sum(4)[(batch, *(coords // 2).T)]
    return (np.einsum("mc,mcd->md", sums, weight[tuple((coords % 2).T)]),)


def pool_case(reduce):
    def reference(features, coords, batch):
        stored = occupancy(coords, batch) > 0
        values = np.where(stored, blocks(grid(features, coords, batch)), np.nan)[stored.any((4, 5))]
        return (getattr(np, f"nan{reduce}")(values, 1),)

    return Case(lambda *a: (vl.sparse_pool(sparse(*a), 2, reduce=reduce).features,), reference, (FEATURES,), SITES)


def csr_reference(features, weight, indices, taps, splits):
    terms = np.einsum("ec,ecd->ed", features[indices], weight.reshape(8, 4, 4)[taps])
    return (np.stack([terms[a:b].sum(0) for a, b in itertools.pairwise(splits)]),)


def voxels(points, batch):
    cells, inverse = np.unique(np.column_stack([batch, np.floor(points / 1.5)]), axis=0, return_inverse=True)
    return cells.astype(int), inverse, [np.flatnonzero(inverse == voxel) for voxel in range(len(cells))]


def voxel_case(reduce):
    def call(features, points, batch):
        pooled = vl.voxel_pool(points, features, 1.5, batch=batch, reduce=reduce)
        return pooled.features, pooled.points, pooled.coords, pooled.batch, pooled.inverse

    def reference(features, points, batch):
        cells, inverse, members = voxels(points, batch)
        merged = np.stack([getattr(np, reduce)(features[rows], 0) for rows in members])
        return merged, np.stack([points[rows].mean(0) for rows in members]), cells[:, 1:], cells[:, 0], inverse

    return Case(call, reference, (VALUES,), (POINTS, LABELS))


def voxelize_reference(features, points, batch):
    padded = np.vstack([features, np.zeros((1, 4))])
    return (np.stack([padded[[*rows, -1][:2]] for rows in voxels(points, batch)[2]]),)


def distances(points, queries):
    table = np.linalg.norm(queries[:, None] - points, axis=2)
    return np.sort(table, 1), np.argsort(table, 1)


def knn(points, queries):
    found = vl.PointIndex(points).knn(queries, 3)
    return found.distances, found.indices


def radius(points, queries):
    found = vl.PointIndex(points).radius(queries, 1.0)
    return found.distances, found.indices, found.splits


def radius_reference(points, queries):
    lengths, rows = distances(points, queries)
    return lengths[lengths <= 1], rows[lengths <= 1], np.r_[0, (lengths <= 1).sum(1).cumsum()]


def interpolate_reference(features, points, queries):
    lengths, rows = (table[:, :3] for table in distances(points, queries))
    return ((features[rows] / lengths[..., None]).sum(1) / (1 / lengths).sum(1, keepdims=True),)


def farthest_reference(points):
    rows = [0]
    while len(rows) < 6:
        rows.append(distances(points[rows], points)[0][:, 0].argmax())
    return (np.array(rows),)


def normals_reference(points):
    return (abs(np.stack([np.linalg.eigh(np.cov(points[r[:8]].T))[1][:, 0] for r in distances(points, points)[1]])),)


def sum_of_parts(features, coords, batch):
    """Two overlapping parts, added on the union of their sites."""
    x = sparse(features, coords, batch)
    return ((x.prune(coords[:, 0] < 3) + x.prune(coords[:, 0] > 0)).dense(),)


def sum_of_parts_reference(features, coords, batch):
    return (np.moveaxis(grid(features, coords, batch), -1, 1) * np.array([1, 2, 2, 1])[:, None, None],)


SITES = COORDS, BATCH
CASES = {
    "subm_conv": Case(
        lambda f, w, b, *sites: (vl.subm_conv(sparse(f, *sites), w, b).features,),
        subm_reference,
        (FEATURES, CUBE, BIAS),
        SITES,
    ),
    "grouped_conv": Case(
        lambda f, w, *sites: (vl.subm_conv(sparse(f, *sites), w, groups=2).features,),
        grouped_reference,
        (FEATURES, floats(3, 3, 3, 2, 6)),
        SITES,
    ),
    "sparse_conv": Case(strided, strided_reference, (FEATURES, HALVING), SITES),
    "sparse_conv_transpose": Case(round_trip, round_trip_reference, (FEATURES, HALVING), SITES),
    "sparse_pool_max": pool_case("max"),
    "sparse_pool_mean": pool_case("mean"),
    "global_pool": Case(
        lambda *arrays: (vl.global_pool(sparse(*arrays), reduce="mean"),),
        lambda f, coords, batch: (np.stack([f[batch == cloud].mean(0) for cloud in range(2)]),),
        (FEATURES,),
        SITES,
    ),
    "prune_add_dense": Case(sum_of_parts, sum_of_parts_reference, (FEATURES,), SITES, static=False),
    "from_dense": Case(
        lambda *arrays: (vl.SparseTensor.from_dense(sparse(*arrays).dense()).features,),
        lambda f, coords, batch: (f[np.lexsort([*coords.T[::-1], batch])],),
        (FEATURES,),
        SITES,
        static=False,
    ),
    "pad": Case(
        lambda *arrays: (sparse(*arrays).pad(50).features,),
        lambda f, *_: (np.pad(f, [(0, 50 - len(f)), (0, 0)]),),
        (FEATURES,),
        SITES,
    ),
    "csr_conv": Case(lambda *arrays: (vl.csr_conv(*arrays),), csr_reference, (VALUES, HALVING), CSR),
    "voxel_pool_mean": voxel_case("mean"),
    "voxel_pool_max": voxel_case("max"),
    "voxel_pool_points": Case(
        lambda points, batch: (vl.voxel_pool(points, None, 1.5, batch=batch).points,),
        lambda points, batch: (np.stack([points[rows].mean(0) for rows in voxels(points, batch)[2]]),),
        (POINTS,),
        (LABELS,),
        static=False,
    ),
    "voxelize": Case(
        lambda f, points, batch: (vl.voxelize(points, f, 1.5, max_points=2, batch=batch).features,),
        voxelize_reference,
        (VALUES,),
        (POINTS, LABELS),
    ),
    "knn": Case(knn, lambda *clouds: tuple(table[:, :3] for table in distances(*clouds)), (POINTS, QUERIES)),
    "radius": Case(radius, radius_reference, (POINTS, QUERIES), static=False),
    "interpolate": Case(
        lambda f, points, queries: (vl.interpolate(points, f, queries),),
        interpolate_reference,
        (VALUES,),
        (POINTS, QUERIES),
    ),
    "farthest_points": Case(lambda points: (vl.farthest_points(points, 6),), farthest_reference, (), (POINTS,)),
    "estimate_normals": Case(lambda p: (abs(vl.estimate_normals(p, k=8)),), normals_reference, (), (POINTS,)),
}


SEGMENTS = _random.integers(-1, 5, 40, np.int32)


def segment_case(reduce):
    return Case(
        lambda f, index: (vl.segment_reduce(f, index, 5, reduce=reduce),),
        lambda f, index: (np.stack([getattr(np, reduce)(f[index == segment], 0) for segment in range(5)]),),
        (VALUES,),
        (SEGMENTS,),
    )


def softmax_reference(features, index):
    return (np.exp(features) / ((index[:, None] == index) @ np.exp(features)) * (index >= 0)[:, None],)


CASES |= {
    "segment_mean": segment_case("mean"),
    "segment_max": segment_case("max"),
    "segment_softmax": Case(lambda f, i: (vl.segment_softmax(f, i, 5),), softmax_reference, (VALUES,), (SEGMENTS,)),
}


def devoxelize_reference(features, coords, batch, points, labels):
    weights = np.prod(np.clip(1 - abs(points[:, None] + 2 - (coords + 0.5)), 0, None), 2) * (labels[:, None] == batch)
    return (weights @ features / np.maximum(weights.sum(1, keepdims=True), 1e-30),)


def devoxelize(features, coords, batch, points, labels):
    x = sparse(features, coords, batch)
    return (vl.devoxelize(vl.cat([(3 * x - x) / 2]), points, 1, batch=labels, origin=-2),)


CASES["devoxelize"] = Case(devoxelize, devoxelize_reference, (FEATURES,), (COORDS, BATCH, POINTS, LABELS))
CASES |= {name: Case(*fields) for name, fields in BOX_CASES.items()}
