"""Checks a device's back end against voxloom's CPU kernels: `python -m voxloom.conformance DEVICE`."""

from voxloom.conformance.runner import Report, check_device

__all__ = ["Report", "check_device"]
