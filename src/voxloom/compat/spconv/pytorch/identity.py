"""`Identity`."""

from torch import nn


class Identity(nn.Identity):
    """Returns its input."""
