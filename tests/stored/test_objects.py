"""Objects that 0.1.0 saved whole with `torch.save`, beside the results that it gave for them."""

from pathlib import Path

import numpy as np
import pytest
import torch

import voxloom as vl


@pytest.fixture
def stored():
    return torch.load(Path(__file__).with_name("objects-0.1.0.pt"), weights_only=False)


@pytest.mark.parametrize("name", ["unet", "layers", "spconv"])
def test_a_network_and_its_input_give_what_they_gave(stored, name):
    case = stored[name]
    net = case["net"]
    assert list(net.state_dict()) == case["names"]
    with torch.no_grad():
        torch.testing.assert_close(net(case["input"]).features, case["inference"])
    torch.testing.assert_close(net.train()(case["input"]).features, case["training"])


def test_a_u_net_is_made_of_todays_blocks(stored):
    def kinds(net):
        return {name: type(part) for name, part in net.named_modules() if not name.endswith(("norm", "head"))}

    assert kinds(stored["unet"]["net"]) == kinds(vl.nn.SparseUNet(3, 2, channels=(2, 3)))


def test_clouds_keep_their_points(stored):
    points, cloud = stored["points"], stored["cloud"]
    np.testing.assert_array_equal(cloud.points, points)
    assert (cloud.crs, cloud.attributes["label"].tolist()) == ("EPSG:26910", list(range(20)))
    assert stored["index"].knn(points, 1).indices[:, 0].tolist() == list(range(20))
    assert vl.registration.evaluate(points, stored["prepared"], max_distance=1e-6).fitness == 1
