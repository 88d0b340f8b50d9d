"""Picks a kernel's implementation from the device of its buffers.

A buffer is what kernels compute on: a NumPy array on the CPU, and a PyTorch tensor anywhere else.
"""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

Buffer: TypeAlias = Any
Implementation = Callable[..., tuple[Buffer, ...]]

# Set by the tests: PyTorch's CPU tensors then stay tensors, and reach the CUDA kernels in Triton's interpreter.
interpreting = False

KERNELS: dict[str, "Kernel"] = {}
_backends: dict[str, object] = {}
_warned: set[str] = set()


class Kernel:
    """A function of buffers with one implementation per device.

    Buffers (or None) go by position, the first being a real one; options go by keyword; the result
    is a tuple of new buffers. `module` says where the built-in implementations are, as in
    "voxloom.voxel.{}.grouping": there, under `cpu` and `cuda`, each is the function called `name`.
    """

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self._module = module
        self._chosen: dict[str | None, Implementation] = {}
        KERNELS[name] = self

    def __call__(self, *buffers: Buffer, **options: Any) -> tuple[Buffer, ...]:
        first = buffers[0]
        device_type = None if type(first) is np.ndarray else "cuda" if first.is_cuda else first.device.type
        implementation = self._chosen.get(device_type)
        if implementation is None:
            implementation = self._chosen[device_type] = self._choose(device_type)
        return implementation(*buffers, **options)

    def builtin(self, folder: str) -> Implementation:
        """Return voxloom's own "cpu" or "cuda" implementation."""
        return getattr(import_module(self._module.format(folder)), self.name)

    def _choose(self, device_type: str | None) -> Implementation:
        if device_type is None:
            return self.builtin("cpu")
        # A tensor on the CPU is bound for Triton's interpreter.
        otherwise = self.builtin("cuda") if device_type in ("cuda", "cpu") else self._through_host
        supplied = getattr(backend_for(device_type), self.name, None)
        if supplied is None:
            return otherwise

        def unless_declined(*buffers: Buffer, **options: Any) -> tuple[Buffer, ...]:
            results = supplied(*buffers, **options)
            if results is NotImplemented:
                return otherwise(*buffers, **options)
            device = buffers[0].device
            if not isinstance(results, tuple) or any(getattr(result, "device", None) != device for result in results):
                raise TypeError(
                    f"The {device_type!r} back end's kernel {self.name!r} returned something other than a tuple of "
                    f"tensors on {device}. Check the back end with: python -m voxloom.conformance {device_type}"
                )
            return results

        return unless_declined

    def _through_host(self, *buffers: Buffer, **options: Any) -> tuple[Buffer, ...]:
        import torch

        device = buffers[0].device
        if device.type not in _warned:
            _warned.add(device.type)
            warnings.warn(
                f"voxloom has no {self.name!r} kernel for this call on {device.type!r} devices, so it and any other "
                "missing kernel run on the CPU, at the cost of copies. A back end can supply them: see "
                "voxloom.register_backend.",
                RuntimeWarning,
                stacklevel=2,
            )
        results = self.builtin("cpu")(*(b if b is None else host_buffer(b.cpu()) for b in buffers), **options)
        return tuple(torch.from_numpy(result).to(device) for result in results)


def host_buffer(tensor: Any) -> np.ndarray:
    """View a CPU tensor as a NumPy array; half types are widened to float32."""
    if tensor.itemsize == 2 and tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.numpy(force=True)


def backend_for(device_type: str) -> object:
    """Return the back end that is registered or installed for a device type, or None."""
    if device_type not in _backends:
        from importlib.metadata import entry_points

        found = entry_points(group="voxloom.backends", name=device_type)
        try:
            _backends[device_type] = found[device_type].load() if found else None
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"voxloom's back end for {device_type!r} devices, {found[device_type].value}, did not load: {error}. "
                f"Repair or uninstall it, or do without it by calling register_backend({device_type!r}, None)."
            ) from error
    return _backends[device_type]


def register_backend(device_type: str, backend: object) -> None:
    """Supply kernels for a PyTorch device type, such as "mlu".

    Args:
        device_type: The `tensor.device.type` that the back end serves.
        backend: A module or object with any subset of the kernels as attributes, or None for no
            kernels. The others, and calls for which a kernel returns `NotImplemented`, run on the
            CPU with one warning (on "cuda", voxloom's own kernels take them). A package can
            instead name its back end in the `voxloom.backends` entry point group, under the device type.

    Examples:
        >>> import types
        >>> import voxloom as vl
        >>> vl.register_backend("npu", types.SimpleNamespace(nearest=lambda *buffers, k, limit: NotImplemented))
    """
    if not isinstance(device_type, str) or not device_type.isidentifier() or device_type == "cpu":
        raise ValueError(
            f"register_backend: device_type is {device_type!r}. Pass the type of an accelerator, such as 'mlu', "
            "without an index."
        )
    if isinstance(backend, str | dict):
        raise TypeError(
            f"register_backend: backend is a {type(backend).__name__}. Pass a module or object whose attributes are "
            "the kernels."
        )
    _backends[device_type] = backend
    for kernel in list(KERNELS.values()):
        kernel._chosen.pop(device_type, None)
