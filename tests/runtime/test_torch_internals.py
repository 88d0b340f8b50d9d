"""PyTorch's private names, which a release may move. One that is gone fails the import, by name."""

import re
from pathlib import Path

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import voxloom
from voxloom.runtime import torch_internals as internals


def test_no_other_module_uses_them():
    private = re.compile(
        r"(?<![\w.])torch(\.\w+)*\._[A-Za-z]|from torch\S* import _|\._(modules|parameters|buffers|version)\b"
    )
    users = {path.name for path in Path(voxloom.__file__).parent.rglob("*.py") if private.search(path.read_text())}
    assert users == {"torch_internals.py", "trees.py"}  # which names a module, to be found without importing PyTorch


def test_modes_are_seen():
    assert not (internals.is_transforming() or internals.in_forward_mode() or internals.any_autocast())
    with TorchDispatchMode(), forward_ad.dual_level(), torch.autocast("cpu"):
        assert internals.is_transforming() and internals.in_forward_mode() and internals.any_autocast()
    seen, one = [], torch.ones(())
    torch.func.jvp(
        lambda x: seen.extend([internals.forward_mode_depth(), internals.is_transforming()]) or x, (one,), (one,)
    )
    assert seen == [1, True]


def test_a_module_shows_its_parts_and_hooks():
    norm = torch.nn.BatchNorm1d(2)
    assert list(internals.children(torch.nn.Sequential(norm, norm)).values()) == [norm, norm]
    assert [*map(list, internals.own_tensors(norm))] == [["weight", "bias"], [name for name, _ in norm.named_buffers()]]
    for register in (
        norm.register_forward_hook,
        norm.register_forward_pre_hook,
        norm.register_full_backward_hook,
        norm.register_full_backward_pre_hook,
    ):
        assert internals.unobserved(norm)
        with register(print):
            assert not internals.unobserved(norm) and not internals.any_global_hook()
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert internals.any_global_hook()


def test_edits_are_counted():
    tensor = torch.zeros(2)
    before = internals.version(tensor)
    internals.copy_each([tensor], [torch.ones(2)])
    assert tensor.tolist() == [1, 1] and internals.version(tensor) > before
