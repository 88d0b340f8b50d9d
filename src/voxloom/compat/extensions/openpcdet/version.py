"""`pcdet.version`, which OpenPCDet imports and only its build writes."""

__version__ = "0.6.0"
