"""Train a small sparse U-Net in TensorFlow to tell posts from the ground. One graph serves scans of any size."""

import tensorflow as tf
from posts import make_scan
from tensorflow import keras

import voxloom as vl

SCAN = [tf.TensorSpec((None, 1), tf.float32), tf.TensorSpec((None, 3), tf.int32), tf.TensorSpec((None,), tf.int64)]


class Network(keras.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.head = self.add_weight((3, 3, 3, 1, 8)), self.add_weight((8, 2))
        self.down, self.up = self.add_weight((2, 2, 2, 8, 8)), self.add_weight((2, 2, 2, 8, 8))

    def call(self, features, coords):
        x = vl.SparseTensor(features, coords)
        fine = x.with_features(tf.nn.relu(vl.subm_conv(x, self.first).features))
        coarse = vl.sparse_conv(fine, self.down, stride=2)
        back = vl.sparse_conv_transpose(coarse, self.up, stride=2, onto=fine)
        return (fine.features + tf.nn.relu(back.features)) @ self.head


def main():
    keras.utils.set_random_seed(0)
    model, optimizer = Network(), keras.optimizers.Adam(0.02)

    @tf.function(input_signature=SCAN)
    def step(features, coords, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(features, coords)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for scan in [make_scan(seed) for seed in range(4)] * 15:
        step(*scan)

    features, coords, labels = make_scan(100)
    print(f"accuracy on a new scan: {(model(features, coords).numpy().argmax(1) == labels).mean():.3f}")


if __name__ == "__main__":
    main()
