"""Names that a drop-in lacks. They import, so that a program which never calls them still runs."""

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported(name: str, cure: str = "Use the original library for it.") -> Any:
    """A stand-in for the function or class of this full name, which raises when called. It can be subclassed."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not supported by voxloom's drop-in. {cure}")

    members = {"__new__": refuse, "apply": refuse, "__doc__": f"Not supported. {cure}"}
    return type(name.rpartition(".")[2], (), members)


def others_unsupported(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a drop-in for this compiled module, by which every other public name is `unsupported`."""

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return unsupported(f"{module}.{name}")

    return find
