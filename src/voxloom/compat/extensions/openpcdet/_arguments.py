"""Reading the arguments that OpenPCDet passes."""

from collections.abc import Callable
from typing import Any


def after_sizes(count: int, operator: Callable[..., None]) -> Callable[..., None]:
    """The operator, taking so many sizes before its own arguments."""

    def call(*arguments: Any) -> None:
        operator(*arguments[count:])

    return call
