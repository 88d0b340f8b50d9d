"""Paddle's ways of writing a padding, and the options that it accepts but does not honour."""

import warnings
from typing import Any

from voxloom.frameworks.checks import check_choice


def warn_ignored(caller: str, what: str) -> None:
    warnings.warn(f"{caller}: {what}, as in Paddle's own sparse kernels.", stacklevel=3)


def as_padding(caller: str, padding: Any, ceil_mode: bool = False) -> Any:
    """Reduce a name, 6 integers or 5 pairs to one padding for all axes, or one for each."""
    if isinstance(padding, str):
        check_choice(caller, "padding", padding.upper(), ("SAME", "VALID"))
        if padding.upper() == "SAME":
            warn_ignored(caller, "padding='SAME' means no padding")
        elif ceil_mode:
            raise ValueError(f"{caller}: padding is 'VALID' and ceil_mode is True. Drop one of them.")
        return 0
    if not isinstance(padding, list | tuple):
        return padding
    if len(padding) == 5 and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in padding):
        if any([*padding[0], *padding[4]]):
            raise ValueError(f"{caller}: padding is {padding}, which pads the batch or the channels. Make those 0.")
        padding = [side for pair in padding[1:4] for side in pair]
    if len(padding) != 6:
        return padding
    if padding[::2] == padding[1::2]:
        return padding[::2]
    warn_ignored(caller, f"the uneven padding {padding} acts as {padding[:3]}")
    return padding[:3]
