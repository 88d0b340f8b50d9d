"""Every private name of PyTorch's that voxloom uses: each has no public twin, or one that is microseconds slower.

What differs between the supported versions of PyTorch is here too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _pytree

from voxloom.runtime.versions import require_version

require_version("torch")
_functorch, _modules, _matmul = torch._C._functorch, torch.nn.modules.module, torch.backends.cuda.matmul

EXTENSION_FILE = torch._C.__file__
BatchNormBase, DropoutBase = _BatchNorm, _DropoutNd
any_autocast = torch._C._is_any_autocast_enabled
copy_each: Callable[..., Any] = torch._foreach_copy_
dispatch_modes = torch._C._len_torch_dispatch_stack
in_func_transform = torch._C._are_functorch_transforms_active
is_dynamo_compiling = torch.compiler.is_dynamo_compiling
is_jit_tracing = torch._C._is_tracing
is_wrapped_by_func = _functorch.is_functorch_wrapped_tensor
outside_func_transforms = torch._C._DisableFuncTorch
require = torch._check
require_true = torch._assert_async
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
unwrap_if_dead = _functorch.unwrap_if_dead

# A build of PyTorch without CUDA has neither.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

# Each falls back on what does its work in an older PyTorch.
any_global_hook: Callable[[], Any] = getattr(_modules, "_has_any_global_hook", None) or (
    lambda: (
        _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )
)
export_under_way: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)
current_stream: Callable[[int], Any] = getattr(torch._C, "_accelerator_getStream", torch.cuda.current_stream)
new_event: Callable[[Any], Any] = torch.Event if hasattr(torch, "accelerator") else lambda _: torch.cuda.Event()
_TF32_SETTING, _TF32 = ("fp32_precision", "tf32") if hasattr(_matmul, "fp32_precision") else ("allow_tf32", True)


def multiplies_in_tf32() -> bool:
    """Whether PyTorch's matrix products of float32 may use TF32."""
    return getattr(_matmul, _TF32_SETTING) == _TF32


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been edited in place."""
    return tensor._version


def children(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children by name. Unlike `named_children`, this keeps one that is there twice."""
    return module._modules


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's parameters and its buffers, by name."""
    return module._parameters, module._buffers


def parameter(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, without the failed look-up that precedes `Module.__getattr__`."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def unobserved(module: torch.nn.Module) -> bool:
    """Whether calling a module runs the `forward` of its class and nothing else, unless there is `any_global_hook`."""
    own = module.__dict__
    hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return not hooks and "forward" not in own


def trace_as_nonzero(size: torch.SymInt) -> torch.SymInt:
    """Let tracing take a size for more than 0, as it does an input's, with no check of that when the program runs."""
    shape_env = size.node.shape_env
    shape_env.axioms.update(shape_env.get_implications((size != 0).node.expr))  # type: ignore[attr-defined]
    return size


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Whether a compiler, a dispatch mode or `torch.func` looks on, so that calls are not simply run."""
    return is_dynamo_compiling() or in_func_transform() or dispatch_modes() > 0


def forward_mode_depth() -> int:
    """How many calls of `torch.func.jvp` are under way."""
    return sum(level.key() == _functorch.TransformType.Jvp for level in _functorch.get_interpreter_stack() or ())


def without_func_gradient(tensor: Any) -> Any:
    """A tensor, or None, less the wrappers in which `torch.func` tracks its gradient."""
    while tensor is not None and _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` straight in C++, without the steps that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
