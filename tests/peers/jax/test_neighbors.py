import jax.numpy as jnp
import numpy as np

import voxloom as vl


def test_unsigned_labels_survive_without_64_bit_types():
    points, batch = jnp.arange(120.0).reshape(40, 3), jnp.array(np.uint32([1, 2**32 - 5] * 20))
    found = vl.PointIndex(points, batch=batch).knn(points[:2], 2, batch=batch[:2])
    assert found.indices.tolist() == [[0, 2], [1, 3]]
