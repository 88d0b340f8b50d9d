"""The spconv drop-in against a CUDA build of spconv, in half precision."""

import numpy as np
import pytest
import spconv.pytorch as theirs
import torch

import voxloom.compat.spconv.pytorch as ours
from benchmarks.networks import SpconvUNet
from tests.compat.backbone import second_backbone, settle_norms


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "shape"), [(SpconvUNet, [96, 96, 32]), (second_backbone, [41, 96, 96])])
def test_a_checkpoint_gives_the_same_logits(build, shape):
    torch.manual_seed(0)
    cells = torch.randperm(2 * int(np.prod(shape)))[:40_000]
    grid = torch.stack(torch.unravel_index(cells, (2, *shape)), 1).int().cuda(), shape, 2
    features, real, mine = torch.randn(len(cells), 4).cuda().half(), build(theirs).cuda().half(), build(ours)
    mine.load_state_dict(settle_norms(real, theirs.SparseConvTensor(features, *grid)).state_dict())
    with torch.no_grad():
        actual = mine.cuda().half().eval()(ours.SparseConvTensor(features, *grid)).float()
        half = real(theirs.SparseConvTensor(features, *grid)).float()
        single = real.float()(theirs.SparseConvTensor(features.float(), *grid))
    assert (actual - half).norm() < 0.02 * half.norm()
    assert (actual - single).norm() < 0.005 * single.norm()
