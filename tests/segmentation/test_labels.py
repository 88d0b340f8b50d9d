import numpy as np
import pytest

import voxloom as vl
from voxloom.segmentation import evaluate
from voxloom.segmentation.labels import as_codes, labels_of, read_labels, truth_attribute, with_labels


def test_semantickitti_files_lose_their_object_numbers(tmp_path):
    (np.array([40, 0, 252], "<u4") | np.array([0, 7, 65535], "<u4") << 16).tofile(tmp_path / "a.LABEL")
    assert read_labels(tmp_path / "a.LABEL", 3).tolist() == [40, 0, 252]
    with pytest.raises(ValueError, match=r"a\.LABEL: it has 12 bytes, but 4 points"):
        read_labels(tmp_path / "a.LABEL", 4)


@pytest.mark.parametrize("dtype", ["u1", ">i4", "u8", "f4"])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_arrays_of_any_number_type(tmp_path, dtype, shape):
    np.save(tmp_path / "a.npy", np.array([3, 0, 200], dtype).reshape(shape))
    assert read_labels(tmp_path / "a.npy", 3).tolist() == [3, 0, 200]


@pytest.mark.parametrize("name", ["a.ply", "a.npy"])
def test_a_labelled_cloud_serves_as_a_label_file(tmp_path, name):
    vl.write(tmp_path / name, vl.PointCloud(np.eye(3), attributes={"label": np.int32([4, 5, 6])}))
    assert read_labels(tmp_path / name, 3).tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2], "number 2, but there are 3 points"),
        ([1, 2.5, 3], "include 2.5"),
        ([1, np.inf, 3], "include inf"),
        (np.array([1, 2**63, 3], np.uint64), "fit int64"),
        (np.ones((3, 2)), r"shape \(3, 2\)"),
        (["a", "b", "c"], "whole number"),
        (7, r"shape \(\)"),
        (np.array([1, None, 3]), "no plain NumPy array"),
    ],
)
def test_bad_label_files_are_named(tmp_path, values, message):
    np.save(tmp_path / "bad.npy", values)
    with pytest.raises(ValueError, match=rf"bad\.npy: .*{message}"):
        read_labels(tmp_path / "bad.npy", 3)


def test_a_cut_label_file_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-8])
    with pytest.raises(ValueError, match="cut short"):
        read_labels(tmp_path / "a.npy", 100)


def test_nan_is_unlabelled_and_booleans_are_numbers():
    assert as_codes("labels", [np.nan, 2.0]).tolist() == [0, 2]
    assert as_codes("labels", [True, False]).dtype.kind == "i"


@pytest.mark.parametrize(
    ("names", "chosen"),
    [(["classification", "label"], 2), (["x1", "scalar_Classification"], 2), (["label", "Label"], 1)],
)
def test_which_attribute_holds_the_labels(names, chosen):
    cloud = vl.PointCloud(np.zeros((1, 3)), attributes={name: np.array([n]) for n, name in enumerate(names, 1)})
    assert labels_of("it", cloud).tolist() == [chosen]
    assert labels_of("it", cloud, names[0]).tolist() == [1]


def test_scores_match_sets_of_rows():
    predicted, truth = np.random.default_rng(0).choice([0, -3, 7, 2**40], (2, 500))
    predicted[:5], truth[:5] = 9, 7
    score, known = evaluate(predicted, truth), set(np.flatnonzero(truth))
    expected = {}
    for code in (-3, 7, 9, 2**40):
        chosen, true = (set(np.flatnonzero(labels == code)) & known for labels in (predicted, truth))
        expected[code] = len(chosen & true) / len(chosen | true)
        assert score.counts[code] == len(true)
    assert score.iou == pytest.approx(expected)
    assert score.mean_iou == pytest.approx(np.mean(list(expected.values())))
    assert score.accuracy == pytest.approx(np.mean([predicted[row] == truth[row] for row in known]))


def test_nothing_to_score():
    score = evaluate([1, 2], [0, 0])
    assert np.isnan(score.accuracy) and score.iou == {}


def test_displaced_predictions_are_no_truth_after_las_has_cut_their_names(tmp_path):
    cloud, labels = vl.PointCloud(np.eye(3)), np.array([2, 6, 2], np.uint8)
    for _ in range(2):
        cloud = with_labels(cloud, "classification", [2, 6], labels, np.ones(3, np.float32))
    with pytest.warns(UserWarning, match="original_classification_confid"):
        vl.write(tmp_path / "twice.las", cloud)
    assert truth_attribute(vl.read(tmp_path / "twice.las")) is None
