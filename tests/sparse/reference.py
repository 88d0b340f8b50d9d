"""Sparse operators worked out with a dictionary of sites, one link at a time."""

import itertools

import numpy as np
import torch

import voxloom as vl


def line(sites, features, device, **options):
    """A tensor of one axis and one channel."""
    values = torch.tensor(features, dtype=torch.float32, device=device).view(-1, 1).requires_grad_()
    return vl.SparseTensor(values, torch.tensor(sites, dtype=torch.int64, device=device).view(-1, 1), **options)


def random_tensor(rng, shape, channels, device, *, clouds=2, fill=0.3, low=0, bounded=True, dtype=torch.float64):
    """Shuffled rows on part of a grid."""
    cells = np.argwhere(rng.random((clouds, *shape)) < fill)
    cells = torch.from_numpy(rng.permutation(cells)).to(device)
    features = torch.from_numpy(rng.normal(size=(len(cells), channels))).to(device, dtype).requires_grad_()
    shape = shape if bounded else None
    return vl.SparseTensor(features, cells[:, 1:] + low, batch=cells[:, 0], shape=shape, batch_size=clouds)


def site_list(x):
    return [(cloud, *site) for cloud, site in zip(x.batch.tolist(), x.coords.tolist())]


def links(sites, kernel, stride, padding, dilation, transposed):
    """Every (tap, input row, output site) on an unbounded lattice."""
    for tap, offsets in enumerate(itertools.product(*map(range, kernel))):
        reach = np.array(offsets) * dilation - np.array(padding)
        for row, (cloud, *site) in enumerate(sites):
            if transposed:
                yield tap, row, (cloud, *(np.array(site) * stride + reach).tolist())
            elif not ((site - reach) % stride).any():
                yield tap, row, (cloud, *((site - reach) // stride).tolist())


def scatter(x, features=None):
    """(B, C, *shape), by indexing."""
    features = x.features if features is None else features
    grid = features.new_zeros(x.batch_size, *x.shape, features.shape[1])
    return grid.index_put((x.batch.long(), *x.coords.long().T), features).movedim(-1, 1)


def pick(dense, x):
    return dense.movedim(1, -1)[(x.batch.long(), *x.coords.long().T)]


def assert_same_with_gradients(ours, reference, inputs, tolerance=1e-9):
    torch.testing.assert_close(ours, reference, atol=tolerance, rtol=tolerance)
    g = torch.randn_like(ours)
    for a, b in zip(torch.autograd.grad(ours, inputs, g), torch.autograd.grad(reference, inputs, g)):
        torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance)
