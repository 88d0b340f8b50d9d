"""The drop-in for `open3d.ml.tf`, against Open3D's own operators."""

import inspect
import itertools

import numpy as np
import open3d.ml.tf as theirs
import pytest
import tensorflow as tf
from tensorflow import keras

import voxloom.compat.open3d.ml.tf as ours
from tests.frameworks.suite import close

random = np.random.default_rng(0)
POINTS, QUERIES, FEATURES = (random.normal(size=shape).astype(np.float32) for shape in [(60, 3), (20, 3), (60, 4)])
CELLS = (np.argwhere(random.random((5, 5, 5)) < 0.3) + 0.5).astype(np.float32)
POINT_SPLITS, QUERY_SPLITS = np.int64([0, 25, 60]), np.int64([0, 12, 20])


def convolution_arguments(function, dtype=tf.float32, taps=np.uint8):
    """Lists in which no output has a tap twice, where Open3D's filter gradient is wrong."""
    random = np.random.default_rng(1)
    outputs, kernel_index = np.nonzero(random.random((20, 8)) < 0.4)
    index = np.concatenate([random.permutation(60)[:count] for count in np.bincount(outputs)]).astype(np.int32)
    importance = random.uniform(0.5, 1.5, len(index))
    real = {
        "filters": random.normal(size=(8, 4, 5)),
        "inp_features": FEATURES,
        "inp_importance": random.uniform(0.5, 1.5, 60),
        "out_importance": random.uniform(0.5, 1.5, 20),
        "neighbors_importance": importance,
        "inp_neighbors_importance_sum": np.bincount(index, importance, 60),
        "out_features_gradient": random.normal(size=(20, 5)),
    }
    arguments = {name: tf.cast(array, dtype) for name, array in real.items()} | {
        "neighbors_index": index,
        "neighbors_kernel_index": kernel_index.astype(taps),
        "neighbors_row_splits": np.searchsorted(outputs, np.arange(21)),
        "inp_neighbors_index": outputs[np.argsort(index, kind="stable")].astype(np.int32),
        "inp_neighbors_row_splits": np.searchsorted(np.sort(index), np.arange(61)),
    }
    return {name: arguments[name] for name in inspect.signature(function).parameters if name in arguments}


def by_position(positions, *arrays):
    order = np.lexsort(np.asarray(positions).T)
    return [np.asarray(array)[order] for array in (positions, *arrays)]


def as_lists(found):
    rows = [slice(*pair) for pair in itertools.pairwise(found.neighbors_row_splits.numpy())]
    order = np.concatenate([row.start + np.argsort(found.neighbors_index[row]) for row in rows])
    return found.neighbors_row_splits, found.neighbors_index.numpy()[order], found.neighbors_distance.numpy()[order]


@pytest.mark.parametrize("name", ours.ops.__all__)
def test_parameters_are_open3ds(name):
    mine, original = (list(inspect.signature(getattr(package.ops, name)).parameters) for package in (ours, theirs))
    assert mine == original


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", ["sparse_conv", "sparse_conv_transpose"])
def test_convolutions_and_their_gradients(name, normalize):
    def run(package):
        function, backprop = getattr(package.ops, name), getattr(package.ops, f"{name}_backprop_filter")
        arguments = convolution_arguments(function, taps=np.int16 if normalize else np.uint8)
        variables = [arguments["filters"], arguments["inp_features"]]
        with tf.GradientTape() as tape:
            tape.watch(variables)
            y = function(*arguments.values(), tf.float32, normalize, 1)
        return y, *tape.gradient(y, variables, y), backprop(**convolution_arguments(backprop), normalize=normalize)

    for mine, graph, original in zip(run(ours), tf.function(run)(ours), run(theirs), strict=True):
        close(mine, original.numpy())
        close(graph, original.numpy())


@pytest.mark.parametrize("output_type", [tf.float32, tf.bfloat16])
def test_bfloat16(output_type):
    arguments = convolution_arguments(ours.ops.sparse_conv, tf.bfloat16)
    mine, original = (package.ops.sparse_conv(**arguments, output_type=output_type) for package in (ours, theirs))
    assert mine.dtype == original.dtype == output_type
    close(tf.cast(mine, tf.float32), tf.cast(original, tf.float32).numpy(), 3e-2)


def test_an_empty_list_is_an_importance_of_ones():
    arguments = convolution_arguments(ours.ops.sparse_conv) | {"inp_importance": [], "neighbors_importance": []}
    close(ours.ops.sparse_conv(**arguments, name="plain"), theirs.ops.sparse_conv(**arguments).numpy())


@pytest.mark.parametrize(
    "functions", [("average", "average"), ("center", "max"), ("nearest_neighbor", "nearest_neighbor")]
)
def test_voxel_pooling_and_its_gradient(functions):
    def run(package, points, features):
        with tf.GradientTape() as tape:
            tape.watch(features)
            positions, pooled = package.ops.voxel_pooling(points, features, 0.8, *functions)
        backwards = positions[::-1], pooled[::-1]
        explicit = package.ops.voxel_pooling_grad(points, features, 0.8, *backwards, *functions)
        return positions, pooled, tape.gradient(pooled, features, pooled), explicit

    specs = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 4))
    mine = tf.function(lambda *arrays: run(ours, *arrays), input_signature=specs)(POINTS, FEATURES)
    original = run(theirs, POINTS, tf.constant(FEATURES))
    for a, b in zip([*by_position(*mine[:2]), *mine[2:]], [*by_position(*original[:2]), *original[2:]]):
        close(a, np.asarray(b))


def test_voxelize():
    arguments = POINT_SPLITS, [0.5, 0.5, 1.0], [-1.5, -1.5, -2.0], [1.5, 1.5, 2.0], 2, 15
    graph = tf.function(
        lambda points: ours.ops.voxelize(points, *arguments), input_signature=[tf.TensorSpec((None, 3))]
    )
    for mine, original in zip(graph(POINTS), theirs.ops.voxelize(POINTS, *arguments), strict=True):
        np.testing.assert_array_equal(mine, original, strict=True)


@pytest.mark.parametrize(
    ("name", "extent"),
    [
        ("KNNSearch", np.int32(3)),
        ("FixedRadiusSearch", np.float32(0.9)),
        ("RadiusSearch", np.linspace(0.5, 1, 20, dtype="f")),
    ],
)
def test_search_layers(name, extent):
    mine, original = (getattr(p.layers, name)(return_distances=True, index_dtype=tf.int64) for p in (ours, theirs))
    arguments = [tf.constant(array) for array in (extent, POINT_SPLITS, QUERY_SPLITS)]
    graph = tf.function(lambda *clouds: mine(*clouds, *arguments), input_signature=[tf.TensorSpec((None, 3))] * 2)
    found, wanted = graph(POINTS, QUERIES), original(tf.constant(POINTS), tf.constant(QUERIES), *arguments)
    assert found.neighbors_index.dtype == tf.int64
    for a, b in zip(as_lists(found), as_lists(wanted)):
        close(a, np.asarray(b))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("name", "side"), [("SparseConv", 3), ("SparseConv", 2), ("SparseConvTranspose", 2)])
def test_convolution_layers(name, side, ragged):
    rows = [tf.constant(array) for array in (FEATURES[: len(CELLS)], CELLS, CELLS[::2])]
    if ragged:
        rows = [tf.RaggedTensor.from_row_splits(array, np.int64([0, 9, len(array)])) for array in rows]
    options = {"activation": "tanh", "bias_initializer": "ones", "normalize": True, "in_channels": 4}
    mine, original = (getattr(package.layers, name)(5, [side] * 3, **options) for package in (ours, theirs))
    wanted = original(*rows, voxel_size=1.0)
    mine(*rows, 1.0)
    mine.set_weights(original.get_weights())
    assert [weight.name for weight in mine.weights] == [weight.name for weight in original.weights]
    y = mine(*rows, voxel_size=1.0)
    assert type(y) is type(wanted)
    lists = "nns" if name == "SparseConv" else "nns_inp"
    np.testing.assert_array_equal(*(getattr(layer, lists).neighbors_row_splits for layer in (mine, original)))
    close(*(np.asarray(getattr(result, "values", result)) for result in (y, wanted)))


def test_a_keras_model_trains_and_is_saved(tmp_path):
    keras.utils.set_random_seed(0)
    features, positions = keras.Input((1,)), keras.Input((3,))
    fine = ours.layers.SparseConv(8, [3, 3, 3], activation="relu")(features, positions, positions, 1.0)
    places, coarse = ours.layers.VoxelPooling()(positions, fine, 2.0)
    back = ours.layers.SparseConvTranspose(8, [3, 3, 3], offset=[0.0, 0.0, 0.0])(coarse, places, positions, 1.0)
    model = keras.Model([features, positions], keras.layers.Dense(1)(keras.layers.Concatenate()([fine, back])))
    model.compile(keras.optimizers.Adam(0.02), "mse")
    inputs = [np.ones((len(CELLS), 1), np.float32), CELLS]
    neighbours = (abs(CELLS[:, None] - CELLS).max(2) <= 1).sum(1, keepdims=True).astype(np.float32)
    losses = [float(model.train_on_batch(inputs, neighbours)) for _ in range(40)]
    assert float(tf.reduce_mean((model(inputs) - neighbours) ** 2)) < losses[0] / 20
    model.save(tmp_path / "model.keras")
    close(keras.models.load_model(tmp_path / "model.keras")(inputs), model(inputs).numpy())


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("three_nn", [(3, 5, 3), (1, 5, 3)]),
        ("three_interpolate", [(1, 3, 3), (2, 5, 3), (2, 5, 3)]),
        ("three_interpolate", [(2, 3, 3), (2, 5, 3), (2, 4, 3)]),
        ("three_interpolate_grad", [(2, 3, 4), (2, 5, 3), (2, 5, 3)]),
    ],
)
def test_sizes_that_differ_only_at_run_time_are_refused(name, shapes):
    arrays = [tf.zeros(shape, "int32" if i == 1 and len(shapes) == 3 else "float32") for i, shape in enumerate(shapes)]
    specs = [tf.TensorSpec((None, None, 3), array.dtype) for array in arrays]
    if len(shapes) == 3:
        specs[0] = tf.TensorSpec((None, 3, None))
    size = [3] if name == "three_interpolate_grad" else []
    graph = tf.function(lambda *given: getattr(ours.ops, name)(*given, *size), input_signature=specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their number of rows"):
        graph(*arrays)


def test_detection_operators_in_a_graph_equal_open3ds():
    boxes = np.float32([[[0, 1, 0, 2, 1, 3, 0.4], [9, 0, 0, 1, 1, 1, 0]]])
    corners = np.column_stack([QUERIES[:, :2], QUERIES[:, :2] + 1, QUERIES[:, 2]])

    def run(package, points, rectangles):
        thinned, lengths = package.ops.batch_grid_subsampling(points, np.int32([25, 35]), 0.9)
        pooled = package.ops.roi_pool(points[None], boxes, points[None], 5)
        return (
            tf.sort(thinned, 0),
            lengths,
            pooled.feats,
            pooled.flags,
            package.ops.nms(rectangles, FEATURES[:20, 0], 0.1),
        )

    specs = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 5))
    mine = tf.function(lambda *arrays: run(ours, *arrays), input_signature=specs)(POINTS, corners)
    for a, b in zip(mine, run(theirs, POINTS, corners), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6, strict=True)


def test_devoxelising_at_sampled_points_in_a_graph():
    """Open3D has these for a GPU only. A grid that holds its own coordinates gives each point's back."""
    grid = np.indices((4, 4, 4), np.float32)[None]

    @tf.function(input_signature=[tf.TensorSpec((1, None, 3))])
    def run(points):
        centres = tf.gather(points, ours.ops.furthest_point_sampling(points, 5), batch_dims=1)
        found = tf.gather(points, ours.ops.ball_query(points, centres, 1e-3, 1)[..., 0], batch_dims=1)
        y, indices, weights = ours.ops.trilinear_devoxelize(tf.transpose(found, (0, 2, 1)), grid, 4, True)
        return centres, y, ours.ops.trilinear_devoxelize_grad(y, indices, weights, 4)

    centres, y, gradient = run(abs(POINTS[None]) % 3)
    close(y, centres.numpy().transpose(0, 2, 1))
    close(tf.reduce_sum(gradient, 2), centres.numpy().sum(1))
