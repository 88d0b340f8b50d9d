"""The tiles that each kind of GPU gets."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from voxloom.primitives.cuda import tiles
from voxloom.runtime import launch


def pretend(monkeypatch, hip=None, **properties):
    """Have device 0 report these properties, and Triton's driver 64 KiB of shared memory."""
    driver = SimpleNamespace(utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 65536}))
    monkeypatch.setattr(launch.triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(tiles, "describe_gpu", launch.describe_gpu.__wrapped__)


def test_an_h100_gets_the_measured_tiles(monkeypatch):
    pretend(monkeypatch, major=9, minor=0, shared_memory_per_block_optin=232448)
    assert tiles.conv_tile(256, 256, torch.float16, "ieee", 0) == (128, 128, 64, 4, 3)
    assert tiles.weight_tile(256, 256, torch.float16, "ieee", 0) == ((128, 128, 32, 4, 3), 528)
    assert tiles.supported("tf32", 0) == "tf32"


def test_a_t4_gets_tiles_that_its_registers_hold(monkeypatch):
    pretend(monkeypatch, major=7, minor=5, shared_memory_per_block_optin=65536)
    for tile in tiles.conv_tile(256, 256, torch.half, "ieee", 0), tiles.weight_tile(256, 256, torch.half, "ieee", 0)[0]:
        assert tile.m * tile.n <= 32 * (32 * tile.warps)  # sums per thread
    assert tiles.supported("tf32", 0) == "ieee"


def test_rocm_reports_no_shared_memory_to_pytorch(monkeypatch):
    pretend(monkeypatch, hip="6.4", major=9, minor=4)
    tile = tiles.conv_tile(256, 256, torch.float16, "ieee", 0)
    assert 2 * tile.buffers * (tile.m + tile.n) * tile.k <= 65536 and tiles.supported("tf32", 0) == "ieee"
