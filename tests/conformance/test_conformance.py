"""The conformance suite, on voxloom's own CUDA back end. `tests/runtime/on_mlu.py` shows that it catches faults."""

import pytest

from voxloom.conformance import check_device


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_cuda_conforms(dtype):
    assert check_device("cuda", dtype=dtype).failures == {}


@pytest.mark.parametrize(
    ("device", "options", "text"),
    [
        ("cpu", {}, "accelerator"),
        ("abacus", {}, "sets up the device"),
        ("cuda", {"dtype": "int8"}, "dtype"),
        ("cuda", {"match": "nothing"}, "voxel/mean"),
    ],
)
def test_bad_arguments(device, options, text):
    with pytest.raises(ValueError, match=text):
        check_device(device, **options)
