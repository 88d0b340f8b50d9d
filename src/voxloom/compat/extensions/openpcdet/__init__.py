"""Stands in for the compiled modules beneath OpenPCDet, each under its own name.

OpenPCDet's Python allocates most results and passes them in to be filled, along with sizes, which are ignored.
"""

from collections.abc import Callable


def after_sizes(count: int, operator: Callable[..., None]) -> Callable[..., None]:
    """The operator, taking so many sizes before its own arguments."""
    return lambda *arguments: operator(*arguments[count:])
