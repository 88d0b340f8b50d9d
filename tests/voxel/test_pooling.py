"""voxel_pool against a dictionary of cells, and on the inputs that break voxel grids."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import voxloom as vl
from tests.voxel import reference
from tests.voxel.reference import assert_fields

REDUCTIONS = ["mean", "sum", "max", "min", "nearest", "majority"]
POSITIONS = ["mean", "center", "nearest"]
NAN, INF = float("nan"), float("inf")


def on_axis(xs, device, dtype=torch.float32):
    return torch.nn.functional.pad(column(xs, device, dtype), (0, 2))


def column(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device)[:, None]


def cloud(count=90, dtype="float32"):
    rng = np.random.default_rng(0)
    points = rng.normal(0, 0.6, (count, 3)).astype(dtype)
    points[3, 1], points[7, 2] = NAN, -INF
    return points, rng.integers(-2, 3, (count, 2)), rng.choice([0, 5], count)


def check(device, points, features, size, batch=None, tolerance=1e-6, **options):
    tensors = [array if array is None else torch.tensor(array, device=device) for array in (points, features, batch)]
    pooled = vl.voxel_pool(*tensors[:2], size, batch=tensors[2], **options)
    assert_fields(pooled, reference.voxel_pool(points, features, size, batch=batch, **options), tolerance)
    return pooled


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_every_reduction_with_every_position(device, reduce, position):
    points, features, batch = cloud()
    options = {"reduce": reduce, "position": position, "origin": (0.25, -1, 0)}
    pooled = check(device, points, features.astype("float32"), (1, 2, 0.5), batch, **options)
    assert pooled.coords.dtype == pooled.batch.dtype == pooled.counts.dtype == torch.int32
    assert pooled.inverse.dtype == torch.int64


@pytest.mark.slow
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("positions", "dtype"), [("float64", "float32"), ("float32", "float64"), ("float64", "int64")])
def test_types_pair_freely(device, positions, dtype, reduce):
    points, features, _ = cloud(30, positions)
    pooled = check(device, points, features.astype(dtype), 1, reduce=reduce)
    assert pooled.points.dtype == getattr(torch, positions)
    assert pooled.features.dtype == getattr(torch, "float64" if (reduce, dtype) == ("mean", "int64") else dtype)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "uint32"])
def test_integers_neither_overflow_nor_truncate(dtype, reduce):
    points, features, _ = cloud()
    features = (np.iinfo(dtype).max - 2 + features).astype(dtype)
    pooled = vl.voxel_pool(points, features, 1, reduce=reduce)
    assert_fields(pooled, reference.voxel_pool(points, features.astype("int64"), 1, reduce=reduce))
    wider = {"sum": "int64", "mean": np.promote_types(dtype, "float32")}
    assert pooled.features.dtype == wider.get(reduce, dtype)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_half_types(device, reduce):
    points, features, _ = cloud(30, "float16")
    pooled = vl.voxel_pool(*(torch.tensor(a, device=device).half() for a in (points, features)), 1, reduce=reduce)
    assert pooled.points.dtype == pooled.features.dtype == torch.float16
    assert_fields(pooled, reference.voxel_pool(points.astype("float32"), features, 1, reduce=reduce), 1e-3)


@pytest.mark.parametrize(("reduce", "position"), list(zip(REDUCTIONS[:5], POSITIONS * 2)))
def test_derivatives(device, interpreted, reduce, position):
    torch.manual_seed(0)
    inputs = [torch.randn(9, width, dtype=torch.float64).to(device).requires_grad_() for width in (3, 2)]

    def pool(points, features):
        pooled = vl.voxel_pool(points, features, 2, reduce=reduce, position=position)
        return torch.cat([pooled.points, pooled.features], 1) ** 2

    assert torch.autograd.gradcheck(pool, inputs, fast_mode=True, check_forward_ad=not interpreted)
    assert interpreted or torch.autograd.gradgradcheck(pool, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("reduce", "value", "gradient"),
    [("max", -1, [0, 0, 1, 0, 0]), ("min", -3, [0, 1, 0, 0, 0]), ("majority", -3, [0, 1, 0, 0, 0]),
     ("nearest", -1, [0, 0, 1, 0, 0])],
)  # fmt: skip
def test_ties_go_to_the_lowest_row(device, reduce, value, gradient):
    features = column([-2, -3, -1, -1, -3], device).requires_grad_()
    pooled = vl.voxel_pool(on_axis([0, 0, 0.75, 0.25, 0], device), features, 1, reduce=reduce)
    assert pooled.features.item() == value
    assert torch.autograd.grad(pooled.features, features)[0].ravel().tolist() == gradient


@pytest.mark.parametrize("reduce", ["mean", "sum", "max", "min", "majority"])
def test_a_nan_feature_reaches_its_voxel_only(device, reduce):
    pooled = vl.voxel_pool(on_axis([0, 0, 0, 1], device), column([2, NAN, 2, 3], device), 1, reduce=reduce)
    np.testing.assert_array_equal(pooled.features.cpu(), [[NAN], [3]])


@pytest.mark.parametrize("xs", [[], [NAN, INF]])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_voxels(device, xs, reduce):
    features = torch.ones(len(xs), 2, device=device, requires_grad=True)
    pooled = vl.voxel_pool(on_axis(xs, device), features, 1, reduce=reduce)
    assert pooled.points.shape == pooled.coords.shape == (0, 3) and pooled.features.shape == (0, 2)
    assert pooled.inverse.tolist() == [-1] * len(xs)
    assert torch.autograd.grad(pooled.features.sum(), features)[0].tolist() == [[0, 0]] * len(xs)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_channels(device, reduce):
    features = torch.ones(3, 0, device=device, requires_grad=True)
    pooled = vl.voxel_pool(on_axis([0, 0, 1], device), features, 1, reduce=reduce)
    assert pooled.features.shape == (2, 0) and torch.autograd.grad(pooled.features.sum(), features)[0].shape == (3, 0)


def test_subnormal_coordinates_keep_their_sign(device):
    pooled = vl.voxel_pool(on_axis([-1e-40, 1e-40], device), None, 1)
    assert pooled.coords[:, 0].tolist() == [-1, 0]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_one_value_per_point(reduce, dtype):
    points, features, _ = cloud()
    pooled = vl.voxel_pool(points, features[:, 0].astype(dtype), 1, reduce=reduce)
    expected = reference.voxel_pool(points, features.astype(dtype), 1, reduce=reduce)["features"]
    np.testing.assert_allclose(pooled.features, np.asarray(expected)[:, 0], rtol=1e-6)


@pytest.mark.parametrize("field", ["coords", "counts", "inverse"])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_an_edit_of_the_result_never_changes_the_gradient(field, reduce):
    features = column([1, 3, 5], "cpu").requires_grad_()
    pooled = vl.voxel_pool(on_axis([0, 0, 1], "cpu"), features, 1, reduce=reduce)
    getattr(pooled, field).fill_(2**30)
    if (field, reduce) == ("counts", "mean"):
        with pytest.raises(RuntimeError, match="inplace"):
            pooled.features.sum().backward()
    else:
        pooled.features.sum().backward()
        assert features.grad[:, 0].tolist() == ([0.5, 0.5, 1] if reduce == "mean" else [0, 1, 1])


def test_thinning_only(device):
    pooled = vl.voxel_pool(on_axis([0.25, 0.75], device), None, 1)
    assert pooled.points.tolist() == [[0.5, 0, 0]] and pooled.features is None and pooled.batch is None


def test_cells_are_floors_of_true_quotients(device):
    pooled = vl.voxel_pool(on_axis([-0.5, -0.0, 0.5, 1], device), None, 1)
    assert pooled.coords[:, 0].tolist() == [-1, 0, 1] and pooled.inverse.tolist() == [0, 1, 1, 2]
    assert vl.voxel_pool(on_axis([1.3], device), None, 0.1).coords[0, 0] == 12
    borders = np.arange(-450, 450, dtype="float32").reshape(-1, 3) / 10
    np.testing.assert_array_equal(
        vl.voxel_pool(torch.tensor(borders, device=device), None, 0.1).coords.cpu(), np.floor(borders / 0.1)
    )


def test_points_that_are_not_finite_are_skipped(device):
    points, features = (
        on_axis([0.1, NAN, 0.3, INF], device).requires_grad_(),
        column([1, 5, 3, 7], device).requires_grad_(),
    )
    pooled = vl.voxel_pool(points, features, 1)
    assert pooled.features.tolist() == [[2]] and pooled.inverse.tolist() == [0, -1, 0, -1]
    (pooled.features.sum() + pooled.points.sum()).backward()
    assert features.grad[:, 0].tolist() == points.grad[:, 0].tolist() == [0.5, 0, 0.5, 0]


def test_map_coordinates_keep_millimetres(device):
    points = on_axis([4e6 + 0.01, 4e6 + 0.03, 4e6 + 0.07], device, torch.float64)
    pooled = vl.voxel_pool(points, None, 0.05)
    assert pooled.coords[:, 0].tolist() == [80_000_000, 80_000_001]
    assert pooled.points[0, 0].item() == pytest.approx(4_000_000.02, abs=1e-8)
    with pytest.raises(ValueError, match=r"points\[0\].*origin"):
        vl.voxel_pool(points, None, 0.001)
    assert vl.voxel_pool(points, None, 0.001, origin=(4e6 - 0.0005, 0, 0)).coords[:, 0].tolist() == [10, 30, 70]


@pytest.mark.parametrize("x", [-3e38, -3e9, 3e9, 3e38])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_stray_point_is_named(device, x):
    with pytest.raises(ValueError, match=r"points\[2\]"):
        vl.voxel_pool(on_axis([0, NAN, x], device), None, 0.5)


def test_a_skipped_point_is_no_stray(device):
    pooled = vl.voxel_pool(torch.tensor([[1.0, 2, 3], [3e38, NAN, 0], [-1, 2, 3]], device=device), None, 1)
    assert pooled.coords.tolist() == [[-1, 2, 3], [1, 2, 3]] and pooled.inverse.tolist() == [1, -1, 0]


@pytest.mark.parametrize("reach", [1e4, 2.1e9])
def test_wide_extents_never_merge(device, reach):
    points, features, batch = cloud(40, "float64")
    points[10:20] += reach * np.random.default_rng(1).choice([-1, 1], (10, 3))
    check(device, points, features, 1, batch * 400, reduce="max")


def test_clouds_never_merge(device):
    batch = torch.tensor([2, 0, 2], dtype=torch.uint8, device=device)
    pooled = vl.voxel_pool(on_axis([1, 1, 1], device), column([1, 5, 3], device), 1, batch=batch)
    assert (pooled.batch.tolist(), pooled.features.tolist(), pooled.inverse.tolist()) == ([0, 2], [[5], [2]], [1, 0, 1])


@pytest.mark.parametrize("label", [-1, 2**31, 2**32])
def test_cloud_numbers_are_checked(device, label):
    with pytest.raises(ValueError, match=rf"batch\[1\] is {label}"):
        vl.voxel_pool(on_axis([0, 0], device), None, 1, batch=torch.tensor([0, label], device=device))


@pytest.mark.parametrize(("dtype", "channels"), [(torch.float32, 1), (torch.float32, 16), (torch.float64, 1)])
def test_the_mean_of_the_largest_numbers_is_finite(device, dtype, channels):
    largest = torch.finfo(dtype).max * 0.99
    features = torch.full((203, channels), largest, dtype=dtype, device=device)
    pooled = vl.voxel_pool(on_axis([0] * 3 + [1] * 200, device), features, 1)
    torch.testing.assert_close(pooled.features, features[:2])


def test_a_crowded_voxel_has_an_exact_mean(device, interpreted):
    count = 4500 if interpreted else 70_000
    points = on_axis([0.3] * count, device)
    pooled = vl.voxel_pool(points, torch.ones(count, 1, dtype=torch.float16, device=device), 0.1)
    assert pooled.features.tolist() == [[1]] and torch.equal(pooled.points, points[:1])


def test_majority_of_many_values(device):
    features = np.random.default_rng(0).integers(0, 40, (200, 3))
    check(device, np.repeat(np.eye(3), [150, 49, 1], 0), features, 1, reduce="majority")


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        *[({"voxel_size": size}, ValueError, "voxel_size") for size in (0, -1.0, NAN, INF, (1, 1), (1, 0, 1))],
        *[({"voxel_size": size}, TypeError, "voxel_size") for size in (None, "1", 10**400, True, 1j)],
        *[({"voxel_size": size}, ValueError, "voxel size.*float32") for size in (1e-60, 1e-40, 1e39)],
        ({"origin": -1e39}, ValueError, "float32"),
        ({"origin": NAN}, ValueError, "origin"),
        ({"reduce": "median"}, ValueError, "majority"),
        ({"position": "centre"}, ValueError, "center"),
        ({"points": np.ones((2, 3), int)}, TypeError, "points"),
        ({"points": np.ones((2, 4))}, ValueError, "points"),
        ({"features": np.ones((2, 1, 1))}, ValueError, "features"),
        ({"features": np.ones((3, 1))}, ValueError, "rows"),
        ({"features": torch.ones(2, 1)}, TypeError, "framework"),
        ({"batch": np.ones(2)}, TypeError, "batch"),
    ],
)
def test_bad_arguments(change, error, text):
    with pytest.raises(error, match=text):
        vl.voxel_pool(**{"points": np.ones((2, 3), "float32"), "features": None, "voxel_size": 1, **change})


def test_views_and_read_only_arrays():
    scan = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")[::-1]
    scan.flags.writeable = False
    assert_fields(vl.voxel_pool(scan[:, :3], scan, np.ones(3)), reference.voxel_pool(scan[:, :3], scan, 1))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**16), st.integers(0, 300), st.sampled_from([0, 1e-3, 1, 1e3]), st.integers(1, 3))
def test_clustered_duplicated_and_flat_clouds(seed, count, spread, axes):
    rng = np.random.default_rng(seed)
    points = rng.normal(0, 5, (4, 3))[rng.integers(4, size=count)] + rng.normal(0, spread, (count, 3))
    points[:, axes:] = 0
    features, batch = rng.integers(0, 5, (count, 1)), rng.integers(3, size=count)
    check("cpu", points, features, 0.7, batch, reduce=REDUCTIONS[seed % 6], position=POSITIONS[seed // 6 % 3])


@pytest.mark.parametrize(("count", "spread"), [(16384, 3), (40_000, 30), (1_200_000, 0.3), (1_200_000, 3000)])
def test_many_blocks_of_rows(device, interpreted, monkeypatch, count, spread):
    if interpreted:
        if spread != 3:
            pytest.skip("too slow in the interpreter")
        import triton.language as tl

        monkeypatch.setattr("voxloom.voxel.cuda.grouping._PROGRAMS", tl.constexpr(4))  # so that each takes several
    rng = np.random.default_rng(0)
    points = rng.normal(0, spread, (2500 if interpreted else count, 3))
    points[rng.random(len(points)) < 0.3] = NAN
    pooled = vl.voxel_pool(torch.tensor(points, device=device), None, 10 if interpreted else 1)
    real = ~np.isnan(points[:, 0])
    cells = np.floor(points[real] / (10 if interpreted else 1)).astype(int)
    _, first, inverse, counts = np.unique(cells @ [2**40, 2**20, 1], True, True, True)
    means = np.stack([np.bincount(inverse, axis) / counts for axis in points[real].T], 1)
    assert_fields(pooled, {"coords": cells[first], "counts": counts, "points": means})
    np.testing.assert_array_equal(pooled.inverse.cpu()[real], inverse)
    assert (pooled.inverse.cpu()[~real] == -1).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("count", "spread", "centre", "last"),
    [(0, 1, 0, []), (517, 3, 0, [NAN, INF]), (40_000, 2, 4e7, [NAN]), (40_000, 2, 0, [3e6]), (40_000, 50, 0, []),
     (40_000, 0, 0, range(1, 1900, 2))],
    ids=["empty", "small", "map coordinates", "too far apart", "too many", "more than the sample shows"],
)  # fmt: skip
def test_downsampling_by_hashing(dtype, count, spread, centre, last):
    points = np.random.default_rng(0).normal(centre, spread, (count, 3)).astype(dtype)
    points[count - len(last) :, 1] = last
    real = np.isfinite(points).all(1)
    cells, inverse, counts = np.unique(np.floor(points[real]), axis=0, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(inverse, axis) / counts for axis in points[real].T], 1)
    pooled = vl.voxel_pool(points, None, 1)
    np.testing.assert_array_equal(pooled.points, means.astype(dtype))
    assert pooled.coords.tolist() == cells.tolist() and pooled.counts.tolist() == counts.tolist()
    assert pooled.inverse[real].tolist() == inverse.tolist() and (pooled.inverse[~real] == -1).all()


def test_bits_do_not_depend_on_threads():
    rng = np.random.default_rng(0)
    points, features = (rng.normal(size=(150_000, width)).astype("float32") for width in (3, 9))

    def bits(_=None):
        pooled = vl.voxel_pool(points, features, 0.3)
        return pooled.points.tobytes(), pooled.features.tobytes(), pooled.inverse.tobytes()

    before = vl.get_num_threads()
    try:
        vl.set_num_threads(1)
        alone = bits()
        vl.set_num_threads(4)
        with ThreadPoolExecutor(3) as pool:
            assert set(pool.map(bits, range(3))) == {alone}
    finally:
        vl.set_num_threads(before)


@pytest.mark.gpu
def test_a_side_stream_repeats_the_bits():
    points, features = torch.randn(500_000, 3, device="cuda"), torch.randn(500_000, 32, device="cuda")
    expected = vl.voxel_pool(points, features, 0.5)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(vl.voxel_pool(points, features, 0.5).features, expected.features)
