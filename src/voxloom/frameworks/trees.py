"""Makes voxloom's values into trees of arrays, which frameworks can pass through transformed functions."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)
Flatten = Callable[[Any], tuple[Sequence[Any], Hashable]]
Unflatten = Callable[[Any, Sequence[Any]], Any]

# The trees that each framework's registry has yet to hear of.
_waiting: dict[str, list[tuple[Any, ...]]] = {"jax.tree_util": [], "torch.utils._pytree": []}


def register_tree(cls: Any, flatten: Flatten, unflatten: Unflatten, *, uncached: Flatten | None = None) -> None:
    """Say how a value comes apart, as `(children, layout)`, and goes together again.

    Children are arrays, None or other trees. `unflatten` must not look at them: they may be placeholders.
    If `flatten` includes a cache, `uncached` must leave it out: `tf.function` refuses an argument that grows.
    """

    def for_tensorflow(value: Any) -> tuple[Hashable, tuple[Any, ...]]:
        children, layout = (uncached or flatten)(value)
        return layout, tuple(children)

    cls.__tf_flatten__ = for_tensorflow
    cls.__tf_unflatten__ = classmethod(lambda _, layout, children: unflatten(layout, children))
    _waiting["jax.tree_util"].append(((cls, flatten, unflatten), {}))
    announce_trees()


def register_torch_tree(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Likewise for `torch.func`, which takes every child for a tensor to differentiate."""

    def with_keys(value: Any) -> tuple[list[Any], Hashable]:
        (children, layout), key = flatten(value), sys.modules["torch.utils._pytree"].SequenceKey
        return [(key(place), child) for place, child in enumerate(children)], layout

    arguments = cls, flatten, lambda children, layout: unflatten(layout, children)
    _waiting["torch.utils._pytree"].append((arguments, {"flatten_with_keys_fn": with_keys}))
    announce_trees()


def announce_trees() -> None:
    """Register the waiting trees with the frameworks that have been imported by now."""
    for name, trees in _waiting.items():
        while trees and name in sys.modules:
            arguments, options = trees.pop()
            sys.modules[name].register_pytree_node(*arguments, **options)


def array_tree(*static: str) -> Callable[[Class], Class]:
    """Decorate a class whose attributes are arrays, None or containers of them, apart from the hashable `static`."""

    def decorate(cls: Class) -> Class:
        def flatten(value: Any) -> tuple[Sequence[Any], Hashable]:
            fields = vars(value)
            names = tuple(name for name in fields if name not in static)
            return [fields[name] for name in names], (names, tuple(fields[name] for name in static))

        def unflatten(layout: Any, children: Sequence[Any]) -> Any:
            value: Any = object.__new__(cls)
            vars(value).update(zip((*layout[0], *static), (*children, *layout[1])))
            return value

        register_tree(cls, flatten, unflatten)
        return cls

    return decorate
