"""The least versions of the libraries that pip does not check, because users bring their own."""

import re
import sys

LEAST = {"torch": "2.5", "triton": "3.6", "jax": "0.10"}


def is_older(version: str, least: str) -> bool:
    """Compare major and minor numbers, so that a release candidate or a vendor's build counts as its release."""
    found, needed = ([int(number) for number in re.findall(r"\d+", text)[:2]] for text in (version, least))
    return found < needed


def require_version(package: str, feature: str = "voxloom", least: str | None = None) -> None:
    """Refuse a package, imported already, that is older than `LEAST` allows or than one feature needs."""
    version, least = sys.modules[package].__version__, least or LEAST[package]
    if is_older(version, least):
        raise ImportError(
            f"{feature} needs {package} {least} or newer, but this is {version}. "
            f'Upgrade it with: pip install "{package}>={least}"'
        )
