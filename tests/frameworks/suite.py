"""The tests that every framework takes. Each framework subclasses them in its own process, and says how to call it."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import voxloom as vl
from tests.frameworks.cases import BATCH, CASES, COORDS, CUBE, FEATURES, POINTS, sparse, subm_reference

EXAMPLES = Path(__file__).parents[2] / "examples"
DIFFERENTIABLE = [name for name, case in CASES.items() if case.variables]


def close(actual, expected, tolerance=2e-4):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max(initial=0))


def directions(arrays, seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=array.shape).astype(np.float32) for array in arrays]


def slope(function, variables, steps, size=1e-6):
    """The derivative along `steps`, by central differences in float64."""
    ahead, behind = (
        function(*(x.astype(np.float64) + sign * size * step.astype(np.float64) for x, step in zip(variables, steps)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * size)


def reference_energy(case):
    """The sum of squares of the reference's first result, as a function of the variables."""
    return lambda *variables: (case.reference(*variables, *case.constants)[0] ** 2).sum()


def check_gradients(case, gradients):
    """Compare gradients of the energy with the reference's slope, along a random step in each variable."""
    for place, (gradient, step) in enumerate(zip(gradients, directions(case.variables, 1), strict=True)):
        steps = [step if other == place else np.zeros_like(x) for other, x in enumerate(case.variables)]
        expected = slope(reference_energy(case), case.variables, steps)
        assert gradient.shape == step.shape
        terms = np.asarray(gradient, np.float64) * step
        assert terms.sum() == pytest.approx(expected, abs=2e-4 * abs(terms).sum())


class Values:
    """A subclass supplies `array` and `numpy`, which convert each way, and `owns`."""

    def arrays(self, values):
        return [self.array(value) for value in values]

    def check(self, case, results):
        for result, expected in zip(results, case.reference(*case.variables, *case.constants), strict=True):
            assert self.owns(result)
            close(self.numpy(result), expected)
            assert self.numpy(result).dtype.kind == expected.dtype.kind

    @pytest.mark.parametrize("name", CASES)
    def test_values(self, name):
        case = CASES[name]
        self.check(case, case.call(*self.arrays(case.variables + case.constants)))

    def test_half_precision(self):
        features, weight = FEATURES.astype(np.float16), CUBE.astype(np.float16)
        y = vl.subm_conv(sparse(*self.arrays([features, COORDS, BATCH])), self.array(weight))
        assert self.numpy(y.features).dtype == np.float16
        close(self.numpy(y.features), subm_reference(features, weight, 0, COORDS, BATCH)[0], 2e-3)

    def test_no_rows(self):
        x = sparse(*self.arrays([FEATURES[:0], COORDS[:0], BATCH[:0]]))
        assert tuple(vl.sparse_conv(x, self.array(CUBE), stride=2).features.shape) == (0, 6)
        assert tuple(vl.voxel_pool(self.array(POINTS[:0]), None, 1.0).points.shape) == (0, 3)

    def test_register_gives_a_numpy_pose(self):
        shift = np.float32([0.02, -0.01, 0.03])
        options = {"method": "point_to_point", "voxel_size": None, "max_distance": 0.2}
        pose = vl.register(self.array(POINTS), self.array(POINTS + shift), **options).T_target_source
        assert type(pose) is np.ndarray and pose.dtype == np.float64
        np.testing.assert_allclose(pose[:3], np.column_stack([np.eye(3), shift]), atol=1e-5)

    def test_types_and_row_counts_are_checked(self):
        features, coords = self.arrays([FEATURES, COORDS.astype(np.int64)])
        close(self.numpy(vl.Sites(coords, batch=self.array(BATCH)).coords), COORDS)
        with pytest.raises(TypeError, match="coords has type float32"):
            vl.Sites(self.array(POINTS))
        with pytest.raises(ValueError, match="features has 3 rows"):
            sparse(features[:3], coords, self.array(BATCH))
        with pytest.raises(TypeError, match=r"float16.*float32"):
            vl.subm_conv(sparse(*self.arrays([FEATURES.astype(np.float16), COORDS, BATCH])), self.array(CUBE))
        with pytest.raises(ValueError, match="more than once"):
            vl.Sites(self.array(np.zeros((2, 3), np.int32))).downsample(2)


class Gradients(Values):
    """A subclass also supplies `grad`, which turns a function of arrays into one that lists its gradients."""

    example: str

    def energy(self, case):
        constants = self.arrays(case.constants)
        return lambda *variables: self.total(case.call(*variables, *constants)[0] ** 2)

    def total(self, array):
        return array.sum()

    @pytest.mark.parametrize("name", DIFFERENTIABLE)
    def test_gradients(self, name):
        case = CASES[name]
        check_gradients(case, [self.numpy(g) for g in self.grad(self.energy(case))(*self.arrays(case.variables))])

    def test_no_rows_give_a_zero_weight_gradient(self):
        x = sparse(*self.arrays([FEATURES[:0], COORDS[:0], BATCH[:0]]))
        (gradient,) = self.grad(lambda weight: self.total(vl.subm_conv(x, weight).features))(self.array(CUBE))
        close(self.numpy(gradient), np.zeros_like(CUBE))

    @pytest.mark.slow
    def test_the_example_learns(self, monkeypatch, capsys):
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / self.example), run_name="__main__")
        assert float(capsys.readouterr().out.split()[-1]) > 0.95  # the commoner class has about 0.55

    def test_frameworks_do_not_mix(self):
        with pytest.raises(TypeError, match="weight is a NumPy array"):
            vl.subm_conv(sparse(*self.arrays([FEATURES, COORDS, BATCH])), CUBE)
        with pytest.raises(TypeError, match="points is a NumPy array"):
            vl.voxel_pool(POINTS, self.array(POINTS), 1.0)


class SecondOrder(Gradients):
    @pytest.mark.parametrize("name", ["sparse_conv", "sparse_pool_max", "csr_conv", "voxel_pool_mean", "knn"])
    def test_second_order(self, name):
        case = CASES[name]
        first, second = directions(case.variables, 2), directions(case.variables, 3)
        gradient = self.grad(self.energy(case))

        def along_first(*variables):
            return sum(self.total(g * step) for g, step in zip(gradient(*variables), self.arrays(first)))

        curvature = self.grad(along_first)(*self.arrays(case.variables))
        expected = slope(lambda *x: slope(reference_energy(case), x, first, 1e-4), case.variables, second, 1e-4)
        terms = np.concatenate([(self.numpy(row) * step).ravel() for row, step in zip(curvature, second)], dtype=float)
        assert terms.sum() == pytest.approx(expected, abs=2e-4 * abs(terms).sum())


class Tangents(SecondOrder):
    """A subclass also supplies `jvp(function, primals, tangents)`, which returns the result's tangent."""

    @pytest.mark.parametrize("name", DIFFERENTIABLE)
    def test_tangents(self, name):
        case = CASES[name]
        steps, constants = directions(case.variables, 4), self.arrays(case.constants)
        tangent = self.jvp(lambda *x: case.call(*x, *constants)[0], self.arrays(case.variables), self.arrays(steps))
        close(self.numpy(tangent), slope(lambda *x: case.reference(*x, *case.constants)[0], case.variables, steps))
