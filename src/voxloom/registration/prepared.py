"""Where a `PreparedCloud` that 0.1.0 pickled looks for its class."""

from voxloom.registration.clouds import PreparedCloud

__all__ = ["PreparedCloud"]
