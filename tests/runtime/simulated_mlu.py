"""Importing this gives PyTorch a device type named "mlu", backed in Python. A process can do so only once.

Like a real accelerator's, its tensors cannot be viewed from NumPy, and do not mix with the CPU's.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mlu")

aten = torch.ops.aten
DEVICE = torch.device("mlu", 0)
TAKE_HOST_TENSORS = (aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_)


class MluTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.memory = values
        return tensor

    def __repr__(self):
        return f"MluTensor({self.memory})"

    def tolist(self):
        return self.memory.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert an mlu tensor to NumPy")
        return self.memory.detach().numpy().copy()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        hosted = [x for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor and x.ndim]
        if hosted and function.overloadpacket not in TAKE_HOST_TENSORS:
            raise RuntimeError(f"{function}: expected all tensors on one device, but found mlu:0 and cpu")
        results = on_host(function, args, kwargs)
        return return_and_correct_aliasing(function, args, kwargs, results)


def on_host(function, args, kwargs):
    args, kwargs = tree_map_only(MluTensor, lambda tensor: tensor.memory, (args, kwargs))
    device = kwargs.get("device")
    results = function(*args, **({**kwargs, "device": "cpu"} if device else kwargs))
    return results if device and device.type == "cpu" else tree_map_only(torch.Tensor, MluTensor, results)


def copy_from(source, target, non_blocking=False):
    getattr(target, "memory", target).copy_(getattr(source, "memory", source))
    return target


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start_step):
    library.impl(factory, lambda *args, factory=factory, **kwargs: on_host(factory, args, kwargs), "PrivateUse1")
