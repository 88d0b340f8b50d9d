"""Train a small sparse U-Net in JAX to tell posts from the ground. Padded scans share one compiled step."""

import jax
import jax.numpy as jnp
from posts import make_scan

import voxloom as vl

CAPACITY = 512
SHAPES = {"first": (3, 3, 3, 1, 8), "down": (2, 2, 2, 8, 8), "up": (2, 2, 2, 8, 8), "head": (8, 2)}


def load(seed):
    features, coords, labels = map(jnp.asarray, make_scan(seed))
    x = vl.SparseTensor(features, coords).pad(CAPACITY)
    x.sites.subm_map(3)
    x.sites.downsample(2, capacity=CAPACITY)
    return x, jnp.pad(labels, (0, CAPACITY - len(labels)))


def network(weights, x):
    fine = x.with_features(jax.nn.relu(vl.subm_conv(x, weights["first"]).features))
    coarse = vl.sparse_conv(fine, weights["down"], stride=2)
    back = vl.sparse_conv_transpose(coarse, weights["up"], stride=2, onto=fine)
    return (fine.features + jax.nn.relu(back.features)) @ weights["head"]


def loss(weights, x, labels):
    scores = jnp.take_along_axis(jax.nn.log_softmax(network(weights, x)), labels[:, None], 1)[:, 0]
    return -scores.mean(where=x.batch >= 0)  # padding has batch -1


@jax.jit
def step(weights, x, labels):
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, jax.grad(loss)(weights, x, labels))


def main():
    keys = jax.random.split(jax.random.key(0), len(SHAPES))
    weights = {name: 0.2 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, SHAPES.items())}
    for x, labels in [load(seed) for seed in range(4)] * 25:
        weights = step(weights, x, labels)

    x, labels = load(100)
    print(f"accuracy on a new scan: {(network(weights, x).argmax(1) == labels).mean(where=x.batch >= 0):.3f}")


if __name__ == "__main__":
    main()
