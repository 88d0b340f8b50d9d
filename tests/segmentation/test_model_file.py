import itertools
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

from tests.segmentation.reference import BUSH, GROUND, WALL, share_right, yard, yard_model
from voxloom.cloud import PointCloud
from voxloom.segmentation import Model
from voxloom.segmentation.features import describe

STORED = Path(__file__).with_name("stored")
KEY = "voxloom.segmentation"


def test_a_version_1_file_opens_and_gives_the_labels_it_always_gave():
    """Never rewrite these two files: they stand for the models that people have stored."""
    model, sample = Model.load(STORED / "version1.safetensors"), np.load(STORED / "version1.npz")
    assert (model.classes, model.inputs) == ((BUSH, GROUND, WALL), ("color", "intensity", "returns"))
    attributes = {name: sample[name] for name in ("intensity", "return_number", "number_of_returns")}
    cloud = PointCloud(sample["points"], colors=sample["colors"] / 255, attributes=attributes)
    labels = model.predict(cloud, views=1)
    assert (labels == sample["truth"])[sample["truth"] != 0].mean() > 0.9
    # The points without a true label are clutter, whose labels shift with any change to the features.
    assert (labels == sample["labels"]).mean() > 0.995
    features = torch.cat(list(describe(torch.from_numpy(sample["points"] * 4))), 1)
    np.testing.assert_allclose(features.mean(0), sample["feature_means"], atol=2e-3)


def test_the_tensors_are_those_that_the_manual_lists(tmp_path):
    yard_model().save(tmp_path / "model")
    weights = safetensors.numpy.load_file(tmp_path / "model")
    widths, features, classes = (16, 32, 48, 64), 41, 3
    units = {"stem.0": (3, features + 4, widths[0]), "stem.1": (3, widths[0], widths[0])}
    for level, (fine, coarse) in enumerate(itertools.pairwise(widths)):
        back = len(widths) - 2 - level
        units |= {f"down.{level}": (2, fine, fine), f"up.{back}": (2, coarse, fine)}
        for block, given, made in ((f"encoder.{level}.0", fine, coarse), (f"decoder.{back}.0", 2 * fine, fine)):
            parts = {"first": (3, given, made), "second": (3, made, made), "shortcut": (1, given, made)}
            units |= {f"{block}.{part}": sizes for part, sizes in parts.items()}
    shapes = dict.fromkeys(("mean", "scale"), (features,))
    shapes |= {"unet.head.weight": (classes, widths[0]), "unet.head.bias": (classes,)}
    for unit, (size, given, made) in units.items():
        shapes[f"unet.{unit}.conv.weight"] = (size, size, size, given, made)
        shapes |= {f"unet.{unit}.norm.{name}": (made,) for name in ("weight", "bias", "running_mean", "running_var")}
        shapes[f"unet.{unit}.norm.num_batches_tracked"] = ()
    assert {name: value.shape for name, value in weights.items()} == shapes


def test_round_trip(tmp_path):
    yard_model().save(tmp_path / "model")
    model, cloud = Model.load(tmp_path / "model"), yard(1)
    assert repr(model) == repr(yard_model()) and share_right(model.predict(cloud), cloud) > 0.95
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def rewritten(path, change):
    """Copy the stored model with a change, and with the checksum that the manual describes."""
    with safetensors.safe_open(STORED / "version1.safetensors", "np") as file:
        header = json.loads(file.metadata()[KEY])
    weights = safetensors.numpy.load_file(STORED / "version1.safetensors")
    change(header, weights)
    text = json.dumps(header["settings"], sort_keys=True).encode()
    header["crc32"] = zlib.crc32(text + b"".join(weights[name].tobytes() for name in sorted(weights)))
    safetensors.numpy.save_file(weights, path, {KEY: json.dumps(header)})
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=2), "format version is 2.*pip install --upgrade voxloom"),
        (lambda header, _: header.pop("format_version"), "no format version"),
        (lambda header, _: header["settings"].pop("unit"), "'unit' is missing"),
        (lambda header, _: header["settings"].update(voxel_size=0), "'voxel_size'"),
        (lambda header, _: header["settings"].update(inputs=[["color"]]), "'inputs'"),
        (lambda header, _: header["settings"].update(channels=[4096] * 7), "do not fit"),
        (lambda header, _: header["settings"].update(channels=[4] * 8), "'channels'"),
        (lambda header, _: header["settings"].update(voxel_size=10**400), "'voxel_size'"),
        (lambda header, _: header["settings"].update(unit=1e-320), "'unit'"),
        (lambda header, _: header["settings"].update(classes=[0, 2, 6]), "'classes'"),
        (lambda header, _: header["settings"].update(classes=[2, 2, 6]), "'classes'"),
        (lambda header, _: header["settings"].update(inputs=["color", "returns", "returns"]), "'inputs'"),
        (lambda header, _: header.update(settings=[]), "'voxel_size' is missing"),
        (lambda _, weights: weights["unet.stem.0.norm.running_var"].fill(-1), "negative"),
        (lambda _, weights: weights.pop("mean"), "do not fit"),
        (lambda _, weights: weights.update(mean=weights["mean"] * np.nan), "not finite"),
    ],
)
def test_wrong_contents_are_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"bad: .*{message}"):
        Model.load(rewritten(tmp_path / "bad", change))


def test_unknown_keys_are_ignored(tmp_path):
    model = Model.load(rewritten(tmp_path / "model", lambda header, _: header["settings"].update(remark="later")))
    assert model.classes == (BUSH, GROUND, WALL)


def test_foreign_and_missing_files(tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "other")
    with pytest.raises(ValueError, match="is no voxloom model"):
        Model.load(tmp_path / "other")
    with pytest.raises(ValueError, match="is no safetensors file"):
        Model.load(STORED / "version1.npz")
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "deep", {KEY: "[" * 100_000})
    with pytest.raises(ValueError, match="not valid JSON"):
        Model.load(tmp_path / "deep")
    with pytest.raises(TypeError, match=r"Model\.load"):
        Model()
    with pytest.raises(FileNotFoundError):
        Model.load(tmp_path / "absent")


def test_cut_and_corrupted_files_are_refused(tmp_path):
    data, random = (STORED / "version1.safetensors").read_bytes(), np.random.default_rng(0)
    harmless = range(data.index(b"written_by"), data.index(b"settings"))
    for position in [0, 5, *random.integers(0, 400, 20), *random.integers(0, len(data), 20)]:
        flipped = data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]
        for content in (data[:position], flipped)[: 1 if position in harmless else 2]:
            (tmp_path / "bad").write_bytes(content)
            with pytest.raises(ValueError, match="bad: "):
                Model.load(tmp_path / "bad")
