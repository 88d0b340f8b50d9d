"""The shared suite for TensorFlow, and what is particular to its graphs."""

import numpy as np
import pytest
import tensorflow as tf

import voxloom as vl
from tests.frameworks import suite
from tests.frameworks.cases import BATCH, CASES, COORDS, CUBE, FEATURES, HALVING, POINTS, sparse, subm_reference
from tests.frameworks.suite import check_gradients, close
from voxloom.frameworks import framework_of
from voxloom.runtime.dispatch import Kernel


def any_rows(function, arrays):
    """A graph that knows the row count of nothing but weights."""
    specs = [tf.TensorSpec(a.shape if a.ndim > 2 else (None, *a.shape[1:]), a.dtype) for a in arrays]
    return tf.function(function, input_signature=specs)


def with_gradients(case):
    def step(*arrays):
        variables = arrays[: len(case.variables)]
        with tf.GradientTape() as tape:
            tape.watch(variables)
            results = case.call(*arrays)
            energy = tf.reduce_sum(results[0] ** 2)
        return results, tape.gradient(energy, variables) if variables else ()

    return step


def scan(rows=None):
    return sparse(*(tf.constant(array[:rows]) for array in (FEATURES, COORDS, BATCH)))


def expected(rows=None, features=FEATURES):
    return subm_reference(features[:rows], CUBE, 0, COORDS[:rows], BATCH[:rows])[0]


class TestTensorFlow(suite.SecondOrder):
    example = "train_tensorflow.py"
    array, numpy, total = staticmethod(tf.constant), staticmethod(np.asarray), staticmethod(tf.reduce_sum)

    def owns(self, value):
        return isinstance(value, tf.Tensor)

    def grad(self, function):
        def gradients(*variables):
            with tf.GradientTape() as tape:
                tape.watch(variables)
                value = function(*variables)
            return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(value, variables)]

        return gradients

    @pytest.mark.parametrize("name", CASES)
    def test_function_with_unknown_rows(self, name):
        case = CASES[name]
        arrays = case.variables + case.constants
        results, gradients = any_rows(with_gradients(case), arrays)(*arrays)
        self.check(case, results)
        check_gradients(case, [tf.convert_to_tensor(gradient) for gradient in gradients])

    @pytest.mark.parametrize("name", ["sparse_conv", "sparse_pool_max", "csr_conv", "knn"])
    def test_tape_around_a_function(self, name):
        case = CASES[name]
        graph = any_rows(case.call, case.variables + case.constants)
        check_gradients(case, self.grad(self.energy(case._replace(call=graph)))(*self.arrays(case.variables)))


def test_sparse_tensors_pass_through_one_trace():
    weight = tf.Variable(CUBE)
    layer = tf.function(lambda x: vl.subm_conv(x, weight), reduce_retracing=True)
    for rows in (30, 20, 11, 0):
        close(layer(scan(rows)).features, expected(rows))
    assert layer.experimental_get_tracing_count() == 2  # the second relaxes the row count


def test_sites_never_cache_a_symbolic_tensor():
    x, weight = scan(), tf.Variable(CUBE)
    layer = lambda features: vl.sparse_pool(vl.subm_conv(x.with_features(features), weight), 2).features  # noqa: E731
    close(tf.function(layer)(x.features), layer(x.features))
    close(vl.subm_conv(x, weight).features, expected())


def test_plans_made_inside_a_branch_serve_outside():
    @tf.function
    def twice(x, flag):
        layer = lambda: vl.subm_conv(x, tf.constant(CUBE)).features  # noqa: E731
        return tf.cond(flag, layer, lambda: -layer()) + layer()

    close(twice(scan(), tf.constant(True)), 2 * expected())


def test_a_dataset_can_voxelise():
    clouds = tf.data.Dataset.from_tensors(POINTS).map(lambda points: vl.voxel_pool(points, None, 1.5).coords)
    close(next(iter(clouds)), np.unique(np.floor(POINTS / 1.5), axis=0))


def test_bfloat16():
    def layer(x):
        return vl.subm_conv(x.with_features(tf.cast(x.features, tf.bfloat16)), tf.cast(CUBE, tf.bfloat16)).features

    for y in (layer(scan()), tf.function(layer)(scan())):
        assert y.dtype == tf.bfloat16
        close(tf.cast(y, tf.float32), expected(), 3e-2)


def test_inputs_are_not_copied():
    tensor = tf.constant(FEATURES)
    assert np.shares_memory(*(framework_of(tensor).to_buffer(tensor) for _ in range(2)))


def test_what_is_not_supported_says_so(tmp_path):
    module = tf.Module()
    module.pool = any_rows(lambda points: vl.voxel_pool(points, None, 1.0).points, [POINTS])
    module.pool(POINTS)
    with pytest.raises(ValueError, match="cannot be stored in a SavedModel"):
        tf.saved_model.save(module, tmp_path)
    with pytest.raises(NotImplementedError, match="jit_compile=False"):
        tf.function(module.pool.python_function, jit_compile=True)(POINTS)
    with pytest.raises(TypeError, match=r"outside tf\.function"):
        tf.function(lambda points: vl.register(points, points).fitness)(POINTS)


def test_the_route_to_the_triton_kernels(monkeypatch):
    """DLPack both ways, eagerly and in a graph, with Triton's interpreter standing in for a GPU."""
    kinds, call, case = set(), Kernel.__call__, CASES["sparse_conv"]
    monkeypatch.setattr("voxloom.runtime.dispatch.interpreting", True)
    monkeypatch.setattr(Kernel, "__call__", lambda k, *b, **o: kinds.add(type(b[0]).__module__) or call(k, *b, **o))
    arrays = FEATURES, HALVING, COORDS, BATCH
    for step in (with_gradients(case), any_rows(with_gradients(case), arrays)):
        results, gradients = step(*map(tf.constant, arrays))
        close(results[0], case.reference(*arrays)[0])
        check_gradients(case, gradients)
    assert kinds == {"torch"}
