"""Row counts that are unknown while tracing are compared before a kernel trusts them."""

import pytest
import tensorflow as tf

import voxloom as vl


def test_mismatched_rows_are_refused_at_run_time():
    @tf.function(input_signature=[tf.TensorSpec((None, 1)), tf.TensorSpec((None, 1), tf.int32)])
    def convolve(features, coords):
        return vl.subm_conv(vl.SparseTensor(features, coords), tf.ones((3, 1, 1))).features

    assert convolve(tf.ones((3, 1)), tf.range(3)[:, None]).numpy().tolist() == [[2], [3], [2]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        convolve(tf.ones((3, 1)), tf.range(1_000_000)[:, None])
