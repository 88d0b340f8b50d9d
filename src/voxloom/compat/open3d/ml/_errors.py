"""How Open3D's compiled operators refuse."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class InvalidArgumentError(ValueError, TypeError, RuntimeError):
    """Bad input, such as malformed row splits, for which programs written for Open3D catch RuntimeError."""


def refuses_as_open3d(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def refusing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(*error.args).with_traceback(error.__traceback__) from None

    return refusing
