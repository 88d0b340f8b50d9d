import pytest

from examples.pointnet2 import train


@pytest.mark.slow
def test_the_network_learns():
    assert train(50) > 0.7  # chance is 0.25
