import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import voxloom as vl
from tests.neighbors import reference
from tests.neighbors.reference import KINDS, cloud, get, on_x, put

INF, NAN = np.inf, np.nan


def assert_knn(device, points, queries, k, batch=None, query_batch=None, max_distance=INF):
    p, q, pb, qb = put(device, points, queries, batch, query_batch)
    found = vl.PointIndex(p, batch=pb).knn(q, k, batch=qb, max_distance=max_distance)
    indices, distances = reference.knn(queries, points, k, query_batch, batch, max_distance)
    assert found.indices.dtype == torch.int64 and found.distances.dtype == p.dtype
    np.testing.assert_array_equal(get(found.indices), indices)
    np.testing.assert_allclose(get(found.distances), distances, rtol=np.finfo(points.dtype).eps)


def assert_radius(device, points, queries, length, batch=None, query_batch=None, max_neighbors=None):
    p, q, pb, qb = put(device, points, queries, batch, query_batch)
    found = vl.PointIndex(p, batch=pb).radius(q, length, batch=qb, max_neighbors=max_neighbors)
    indices, distances, splits = reference.radius(queries, points, length, query_batch, batch, max_neighbors)
    np.testing.assert_array_equal(get(found.splits), splits)
    np.testing.assert_array_equal(get(found.indices), indices)
    np.testing.assert_allclose(get(found.distances), distances, rtol=np.finfo(points.dtype).eps)


@pytest.mark.parametrize("kind", KINDS)
def test_searches_equal_brute_force(device, interpreted, kind):
    rng = np.random.default_rng(KINDS.index(kind))
    if interpreted and kind not in ("lattice", "holes"):
        pytest.skip("too slow in the interpreter")
    cases = [(1, 3), (16, 1), (17, 16), (129, 8), (1000, 3), (1025, 30), (5000, 16), (2500, 150)]
    for count, k in [(70, 3)] if interpreted else cases:
        dtype = np.float64 if kind == "holes" and k in (3, 150) else np.float32
        points = cloud(kind, count, rng, dtype)
        queries = np.concatenate([points[:4], cloud(kind, 4 if interpreted else 70, rng, dtype)])
        labels = rng.choice([-5, 0, 2**40], count), rng.choice([-5, 0, 7, 2**40], len(queries))
        for batches in [labels if kind == "holes" else ()] if interpreted else [(), labels]:
            assert_knn(device, points, queries, k, *batches)
            assert_radius(device, points, queries, 0.5, *batches, max_neighbors=3 if k < 100 else k)
            if not interpreted:
                assert_knn(device, points, queries, k, *batches, max_distance=0.5)
                assert_radius(device, points, queries, 0.5, *batches)


def test_a_tree_of_many_blocks_with_sorted_queries(device, interpreted, monkeypatch):
    monkeypatch.setattr("voxloom.neighbors.cuda.queries.SORT_FROM", 0)
    rng = np.random.default_rng(0)
    points = cloud("holes", 2100 if interpreted else 70_000, rng)
    queries = cloud("holes", 2 if interpreted else 100, rng)
    assert_knn(device, points, queries, 1, rng.integers(0, 3, len(points)), rng.integers(0, 3, len(queries)))


@pytest.mark.parametrize("clouds", [1, 3])
def test_merged_blocks_equal_a_device_sort(device, interpreted, monkeypatch, clouds):
    if device == "cpu" and not interpreted:
        pytest.skip("only the GPU builds in blocks")
    from voxloom.neighbors.cuda import tree

    rng, count = np.random.default_rng(0), 2100 if interpreted else 50_001
    points, batch = put(device, cloud("lattice", count, rng), np.sort(rng.integers(0, clouds, count)))
    starts, orders = torch.searchsorted(batch, batch, out_int32=True) if clouds > 1 else None, []
    for most in (32, 0):
        monkeypatch.setattr(tree, "MERGED_BLOCKS", most)
        orders.append(tree._sort_nodes(points, None, starts, 8))
    assert torch.equal(*orders)


def test_the_gpu_leaves_the_longest_lists_to_the_cpu(device, monkeypatch):
    monkeypatch.setattr("voxloom.neighbors.cuda.nearest.LONGEST_LIST", 4)
    points, batch = cloud("lattice", 20, np.random.default_rng(0)), np.arange(20) % 2
    assert_knn(device, points, points[:3], 12, batch, batch[:3])
    assert_radius(device, points, points[:3], INF, batch, batch[:3])


def test_one_query_may_take_a_whole_cloud(device, interpreted):
    if interpreted:
        pytest.skip("too slow in the interpreter")
    points = cloud("copies", 200_000, np.random.default_rng(0))
    assert_knn(device, points, points[:2], 150_000)
    assert_radius(device, points, points[:2], INF)


def test_many_tiny_clouds(device, interpreted):
    rng, count = np.random.default_rng(0), 24 if interpreted else 3000
    points, batch = cloud("lattice", count, rng), rng.integers(-count // 6, count // 6, count)
    batch[:4] = [-(2**63), 2**63 - 1] * 2
    assert_knn(device, points, points[:200], 3, batch, batch[:200])
    if not interpreted:
        assert_radius(device, points, points[:200], 1, batch, batch[:200])


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 1e19), (np.float32, 3e38), (np.float32, 1e-22), (np.float64, 1e154)]
)
def test_squares_may_overflow_or_underflow(device, interpreted, dtype, scale):
    points = (cloud("uniform", 18 if interpreted else 5000, np.random.default_rng(0), np.float64) * scale).astype(dtype)
    with np.errstate(all="ignore"):
        assert_knn(device, points, points[:9], 3)
        if not interpreted:
            assert_radius(device, points, points[:9], scale)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_radius_of_zero_where_subnormals_are_flushed(dtype):
    points = on_x([0, 1, 0], dtype)
    torch.set_flush_denormal(True)  # as on TensorFlow's threads
    try:
        found = vl.PointIndex(points).radius(points, 1e-300)
    finally:
        torch.set_flush_denormal(False)
    assert found.indices.tolist() == [0, 2, 1, 0, 2]


def test_a_long_list_is_found_in_rounds(device, monkeypatch):
    monkeypatch.setattr("voxloom.neighbors.cuda.nearest.LIST_SIZES", (3,))
    monkeypatch.setattr("voxloom.neighbors.cpu.nearest.LONGEST_LIST", 3)
    points = cloud("lattice", 20, np.random.default_rng(0))
    assert_knn(device, points, points[:2], 7)


@pytest.mark.parametrize("batched", [False, True])
def test_shuffled_queries_of_a_large_cloud_equal_scipy(device, interpreted, batched):
    if interpreted:
        pytest.skip("too slow in the interpreter")
    rng = np.random.default_rng(0)
    points, queries = cloud("uniform", 70_000, rng), cloud("uniform", 70_000, rng)
    labels = [rng.integers(0, 5, 70_000) * batched for _ in range(2)]
    p, q, pb, qb = put(device, points, queries, *(labels if batched else (None, None)))
    found = vl.PointIndex(p, batch=pb).knn(q, 8, batch=qb)
    apart = [array + 10.0 * label[:, None] for array, label in zip((points, queries), labels)]
    np.testing.assert_allclose(get(found.distances)[::7], KDTree(apart[0]).query(apart[1][::7], 8)[0], atol=1e-6)


def test_missing_neighbours_are_padded(device):
    points, query = put(device, on_x([0, 3]), on_x([1]))
    found = vl.PointIndex(points).knn(query, 3)
    assert found.indices.tolist() == [[0, 1, -1]] and found.distances.tolist() == [[1, 2, INF]]


@pytest.mark.parametrize(("count", "asked"), [(0, 2), (2, 0), (0, 0)])
@pytest.mark.parametrize("batched", [False, True])
def test_empty_inputs(device, count, asked, batched):
    batches = (np.zeros(count, int), np.zeros(asked, int)) if batched else ()
    assert_knn(device, on_x([0] * count), on_x([0] * asked), 3, *batches)
    assert_radius(device, on_x([0] * count), on_x([0] * asked), 1, *batches)


def test_batches_may_be_unsorted_or_absent(device):
    points, batch, queries, query_batch = put(device, on_x([0, 1, 2]), [1, 0, 1], on_x([0, 0]), [0, 2])
    assert vl.PointIndex(points, batch=batch).knn(queries, 1, batch=query_batch).indices.tolist() == [[1], [-1]]


def test_limits_are_inclusive_and_ties_go_to_the_lowest_row(device):
    points, query = put(device, on_x([2, 1, -1, 0.5]), on_x([0]))
    index = vl.PointIndex(points)
    assert index.radius(query, 1).indices.tolist() == [3, 1, 2]
    assert index.radius(query, 1, max_neighbors=2).indices.tolist() == [3, 1]
    assert index.knn(query, 4, max_distance=1).indices.tolist() == [[3, 1, 2, -1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_returned_distance_is_a_limit_that_keeps_its_point(dtype):
    points = cloud("uniform", 200, np.random.default_rng(0), dtype)
    index = vl.PointIndex(points)
    for rank, distance in enumerate(index.knn(points[:1], 200).distances[0]):
        assert index.radius(points[:1], distance).splits[1] == rank + 1
        assert rank == 0 or index.radius(points[:1], np.nextafter(distance, dtype(0))).splits[1] == rank


def test_copies_of_one_point(device, interpreted):
    count = 40 if interpreted else 200_000
    (points,) = put(device, np.full((count, 3), 0.3, np.float32))
    index, queries = vl.PointIndex(points), points[-2:] if interpreted else points
    assert (get(index.knn(queries, 8).indices) == np.arange(8)).all()
    assert interpreted or (get(index.radius(queries, 1, max_neighbors=8).indices).reshape(-1, 8) == np.arange(8)).all()


def test_distances_that_round_alike_go_to_the_lowest_rows(device, interpreted):
    count = 40 if interpreted else 200_000  # in descending order, so a walk from left to right would visit them all
    points, queries = put(device, on_x(np.linspace(1, 0, count)), on_x([1e10] * (count // 20)))
    for k in (3,) if interpreted else (3, 100):
        assert (get(vl.PointIndex(points).knn(queries, k).indices) == np.arange(k)).all()


def test_points_that_are_not_finite_never_match(device):
    points, queries = put(device, on_x([0, NAN, 2]), on_x([1.9, NAN]))
    assert vl.PointIndex(points).knn(queries, 1).indices.tolist() == [[2], [-1]]


def test_map_coordinates_keep_their_millimetres(device, interpreted):
    points = cloud("uniform", 20 if interpreted else 3000, np.random.default_rng(0), np.float64) / 100 + [5e5, 4e6, 100]
    assert_knn(device, points, points[:9], 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_searched_in_float32(device, dtype):
    points = put(device, on_x([0, 512, 1024]))[0].to(dtype)
    found = vl.PointIndex(points).knn(points[2:], 3)
    assert found.distances.dtype == dtype and found.distances.tolist() == [[0, 512, 1024]]


def test_distances_have_first_and_second_derivatives(device, interpreted):
    if interpreted:
        pytest.skip("the derivatives are those of the primitives")
    rng = np.random.default_rng(0)
    inputs = [t.requires_grad_() for t in put(device, rng.random((7, 3)), rng.random((3, 3)))]
    for search in (lambda index, q: index.knn(q, 3), lambda index, q: index.radius(q, 0.7)):

        def distances(points, queries, search=search):
            return search(vl.PointIndex(points), queries).distances

        assert torch.equal(distances(*inputs), distances(*(t.detach() for t in inputs)))
        assert torch.autograd.gradcheck(distances, inputs, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(distances, inputs)


def test_gradients_are_zero_at_distances_zero_and_infinity(device):
    points, queries = (t.requires_grad_() for t in put(device, on_x([0, 3, NAN]), on_x([0, NAN])))
    distances = vl.PointIndex(points).knn(queries, 3).distances
    assert distances.tolist() == [[0, 3, INF], [INF] * 3]
    distances.sum().backward()
    np.testing.assert_allclose(get(points.grad), on_x([0, 1, 0]), rtol=1e-6)
    np.testing.assert_allclose(get(queries.grad), on_x([-1, 0]), rtol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
def test_an_index_outlives_edits_and_pickling(device, duplicate):
    points, batch = put(device, on_x([0, 1, 2]), [0, 1, 1])
    index = vl.PointIndex(points, batch=batch)
    points.zero_(), batch.zero_()
    for each in (index, duplicate(index)):
        assert each.knn(points[:1], 1, batch=batch[:1] + 1).distances.tolist() == [[1]]


@pytest.mark.parametrize("tracked", [False, True])
def test_edits_of_the_batch_or_of_a_result_reach_neither_index_nor_gradient(tracked):
    points, batch = torch.tensor(on_x([0, 3, 4]), requires_grad=tracked), torch.tensor([0, 0, 1])
    index, queries, labels = vl.PointIndex(points, batch=batch), torch.tensor(on_x([5])), torch.tensor([0])
    batch.fill_(7)
    for search in (partial(index.knn, k=1), partial(index.radius, radius=2)) * 2:
        found = search(queries, batch=labels)
        assert found.indices.ravel().tolist() == [1]
        for name in vars(found).keys() - {"distances"}:
            getattr(found, name).fill_(2**30)
        if tracked:
            assert torch.autograd.grad(found.distances.sum(), points)[0][:, 0].tolist() == [0, -1, 0]


def test_a_tree_from_the_other_back_end_is_rebuilt(monkeypatch):
    monkeypatch.setattr("voxloom.runtime.dispatch.interpreting", True)
    device, points = "cuda" if torch.cuda.is_available() else "cpu", cloud("uniform", 20, np.random.default_rng(0))
    monkeypatch.setattr("voxloom.neighbors.index._TINY", 0)
    host, other = vl.PointIndex(points), vl.PointIndex(*put(device, points))
    host._tree, other._tree = [get(part) for part in other._tree], put(device, *host._tree)
    host._may_move = other._may_move = True
    for index, queries in [(host, points[:3]), (other, *put(device, points[:3]))]:
        assert index.knn(queries, 1).indices.tolist() == [[0], [1], [2]]


def test_any_memory_layout_gives_the_same_result():
    scan = np.random.default_rng(0).random((100, 4), np.float32)
    scan.flags.writeable = False
    for points in (scan[:, :3], scan[::-1, 2::-1], np.asfortranarray(scan[:, :3]), scan[:, :3].astype(">f4")):
        expected = reference.knn(points, points, 4)[0]
        np.testing.assert_array_equal(vl.PointIndex(points).knn(points, 4).indices, expected)


def test_results_do_not_depend_on_threads():
    points = cloud("clustered", 20_000, np.random.default_rng(0))

    def results(_=None):
        index = vl.PointIndex(points)
        arrays = index.knn(points, 3).indices, index.radius(points, 1e-5).indices, vl.estimate_normals(points, k=5)
        return [array.tobytes() for array in arrays]

    before = vl.get_num_threads()
    try:
        vl.set_num_threads(1)
        expected = results()
        vl.set_num_threads(4)
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(results, range(2))) == [expected] * 2
    finally:
        vl.set_num_threads(before)


POINTS = on_x([0, 1, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda index: vl.PointIndex(POINTS[:, :2]), ValueError, r"shape \(3, 2\)"),
        (lambda index: vl.PointIndex(POINTS.astype(int)), TypeError, "int64"),
        (lambda index: vl.PointIndex(POINTS.tolist()), TypeError, "not an array"),
        (lambda index: vl.PointIndex(POINTS, batch=np.zeros(2, int)), ValueError, "2 rows"),
        (lambda index: vl.PointIndex(POINTS, batch=np.zeros(3)), TypeError, "float64"),
        (lambda index: index.knn(POINTS, 0), ValueError, "k is 0"),
        (lambda index: index.knn(POINTS, 1.5), TypeError, "k is 1.5"),
        (lambda index: index.knn(POINTS, 2**30), ValueError, "limit is"),
        (lambda index: index.knn(POINTS, 1, max_distance=NAN), ValueError, "max_distance is nan"),
        (lambda index: index.knn(POINTS, 1, batch=np.zeros(3, int)), ValueError, "both, or neither"),
        (lambda index: index.knn(torch.zeros(1, 3), 1), TypeError, "PyTorch"),
        (lambda index: index.radius(POINTS, True), TypeError, "radius is True"),
        (lambda index: index.radius(POINTS, -(10**400)), ValueError, "at least 0"),
        (lambda index: index.radius(POINTS, -1), ValueError, "radius is -1"),
        (lambda index: index.radius(POINTS, np.ones(3)), TypeError, "one number"),
        (lambda index: index.radius(POINTS, 1, max_neighbors=0), ValueError, "max_neighbors is 0"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(vl.PointIndex(POINTS))


def test_too_many_pairs_are_refused(device, monkeypatch):
    monkeypatch.setattr("voxloom.neighbors.arguments.MAX_ROWS", 8)
    (points,) = put(device, POINTS)
    with pytest.raises(ValueError, match="9 neighbours"):
        vl.PointIndex(points).radius(points, 5)


def test_counting_stops_once_the_result_is_too_large(device, interpreted, monkeypatch):
    for module in ("arguments", "cpu.within", "cuda.within"):
        monkeypatch.setattr(f"voxloom.neighbors.{module}.MAX_ROWS", 100 if interpreted else 10**6)
    if interpreted:
        monkeypatch.setattr("voxloom.neighbors.cuda.within._REPORT_EVERY", 1)
    count = 64 if interpreted else 100_000
    (points,) = put(device, cloud("uniform", count, np.random.default_rng(0)))
    with pytest.raises(ValueError, match="neighbours or more") as refusal:
        vl.PointIndex(points).radius(points, INF)
    assert f"{count**2:,}" not in str(refusal.value)


@pytest.mark.gpu
def test_a_side_stream_needs_no_synchronising():
    points = cloud("uniform", 5000, np.random.default_rng(0))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_knn("cuda", points, points[:100], 3)
