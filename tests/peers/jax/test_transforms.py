"""Sites under JAX's transformations, and the route to the Triton kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import voxloom as vl
from tests.frameworks.cases import BATCH, CASES, COORDS, CUBE, FEATURES, HALVING, POINTS, QUERIES, sparse
from tests.frameworks.suite import check_gradients, close
from voxloom.frameworks import framework_of
from voxloom.runtime.dispatch import Kernel

ROUND_TRIP = CASES["sparse_conv_transpose"]


def scan(rows=None):
    return sparse(*(jnp.asarray(array[:rows]) for array in (FEATURES, COORDS, BATCH)))


def round_trip(x, weight):
    return vl.sparse_conv_transpose(vl.sparse_pool(x, 2, reduce="sum"), weight, stride=2, onto=x)


def expected(rows=None, features=FEATURES):
    return ROUND_TRIP.reference(features[:rows], HALVING, COORDS[:rows], BATCH[:rows])[0]


def test_padded_scans_share_one_compilation():
    compiled = jax.jit(round_trip)
    for rows in (30, 11, 0):
        x = scan(rows).pad(40)
        x.sites.downsample(2, capacity=16)
        close(compiled(x, jnp.asarray(HALVING)).features[:rows], expected(rows))
    assert compiled._cache_size() == 1


def test_planning_inside_jit_needs_a_capacity():
    def whole(features, coords, batch, capacity):
        x = sparse(features, coords, batch)
        x.sites.downsample(2, capacity=capacity)
        return round_trip(x, jnp.asarray(HALVING)).features

    compiled = jax.jit(whole, static_argnums=3)
    close(compiled(FEATURES, COORDS, BATCH, 16), expected())
    with pytest.raises(ValueError, match=r"sites\.downsample"):
        compiled(FEATURES, COORDS, BATCH, None)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Raise the capacity"):
        compiled(FEATURES, COORDS, BATCH, 2).block_until_ready()


def test_sites_never_cache_a_tracer():
    x, weight = scan(), jnp.asarray(HALVING)
    with jax.checking_leaks():
        jax.jit(jax.grad(lambda f: round_trip(x.with_features(f), weight).features.sum()))(x.features)
    close(round_trip(x, weight).features, expected())


def test_plans_made_inside_checkpoint_and_scan_serve_outside():
    def twice(x, weight):
        layer = lambda features: round_trip(x.with_features(features), weight).features  # noqa: E731
        inner = jax.lax.scan(lambda features, _: (jax.checkpoint(layer)(features), None), x.features, length=1)[0]
        return layer(inner)

    x = scan()
    x.sites.downsample(2)
    close(jax.jit(twice)(x, HALVING), expected(features=expected()))


def test_numpy_plans_can_be_put_on_a_device():
    x = sparse(FEATURES, COORDS, BATCH)
    x.sites.downsample(2)
    moved = jax.device_put(x)
    close(round_trip(moved, jnp.asarray(HALVING)).features, expected())
    close(vl.subm_conv(moved, jnp.asarray(CUBE)).features, vl.subm_conv(x, CUBE).features)


def test_results_are_pytrees():
    points = jnp.asarray(POINTS)
    pooled = jax.jit(lambda value: value)(vl.voxel_pool(points, None, 1.5))
    assert pooled.features is None and pooled.counts.sum() == len(POINTS)
    found = jax.jit(lambda index, queries: index.knn(queries, 3))(vl.PointIndex(points), QUERIES)
    close(found.indices, CASES["knn"].reference(POINTS, QUERIES)[1])
    close(jax.jit(lambda cloud: cloud)(vl.PointCloud(points)).points, POINTS)


def test_vmap_and_jacobians():
    x, weight = scan(6), jnp.asarray(HALVING)
    layer = lambda features: round_trip(x.with_features(features), weight).features  # noqa: E731
    columns = np.stack([expected(6, step.reshape(6, 4)) for step in np.eye(24)], -1).reshape(6, 4, 6, 4)
    close(jax.vmap(layer)(jnp.stack([x.features, -x.features])), np.stack([expected(6), -expected(6)]))
    close(jax.jacfwd(layer)(x.features), columns)
    close(jax.jacrev(layer)(x.features), columns)


def test_bfloat16_and_float64():
    for dtype, tolerance in [(jnp.bfloat16, 3e-2), (jnp.float64, 1e-12)]:
        with jax.enable_x64(dtype == jnp.float64):
            x, weight = scan(), jnp.asarray(HALVING, dtype)
            x = x.with_features(x.features.astype(dtype))
            for y in (round_trip(x, weight), jax.jit(round_trip)(x, weight)):
                assert y.features.dtype == dtype
                close(np.asarray(y.features, np.float64), expected(), tolerance)


def test_register_is_refused_under_jit():
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda points: vl.register(points, points).fitness)(POINTS)


def test_host_inputs_are_not_copied():
    array = jax.device_put(FEATURES, jax.devices("cpu")[0])
    assert framework_of(array).to_buffer(array).ctypes.data == array.unsafe_buffer_pointer()


def test_arrays_reach_the_triton_kernels_in_place(monkeypatch):
    """On a GPU, or else in Triton's interpreter: every kernel gets tensors, and the first reads JAX's own memory."""
    gpu, seen, call = jax.default_backend() == "gpu", [], Kernel.__call__
    monkeypatch.setattr("voxloom.runtime.dispatch.interpreting", not gpu)

    def spy(kernel, first, *buffers, **options):
        seen.append((first.is_cuda, first.data_ptr()))
        return call(kernel, first, *buffers, **options)

    monkeypatch.setattr(Kernel, "__call__", spy)
    x, weight = scan(), jnp.asarray(HALVING)
    for function in (round_trip, jax.jit(lambda *values: round_trip(*values))):
        seen.clear()
        close(function(x, weight).features, expected())
        assert (gpu, x.features.unsafe_buffer_pointer()) in seen and all(cuda == gpu for cuda, _ in seen)
    energy = lambda features, weight: (round_trip(x.with_features(features), weight).features ** 2).sum()  # noqa: E731
    check_gradients(ROUND_TRIP, jax.jit(jax.grad(energy, (0, 1)))(x.features, weight))


@pytest.mark.gpu
def test_streams_are_ordered():
    """The features come from slow work that JAX has only queued, and the result goes straight into more."""

    @jax.jit
    def slowly(features):
        matrix = jax.lax.fori_loop(0, 20, lambda _, m: m @ m, jnp.eye(4096) * (features[0, 0] * 0 + 1))
        return features * matrix[0, 0]

    x, weight = scan(), jnp.asarray(HALVING)
    step = lambda features: slowly(round_trip(x.with_features(slowly(features)), weight).features)  # noqa: E731
    for function in (step, jax.jit(step)):
        for scale in range(1, 4):
            close(function(x.features * scale), expected() * scale)
