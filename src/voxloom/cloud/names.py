"""Recognises an attribute under the spellings that programs give it."""

import re
from collections.abc import Mapping

import numpy as np


def simplified(name: str) -> str:
    """Reduce a name to lower-case letters and digits, less any unit in brackets."""
    return re.sub(r"[(\[][^()\[\]]*[)\]]|[\W_]", "", name).lower()


def meaning(name: str) -> str:
    """Simplify an attribute's name, and drop the prefix that CloudCompare gives it."""
    return simplified(name).removeprefix("scalar")


def find_attribute(attributes: Mapping[str, np.ndarray], *meanings: str) -> str | None:
    """Return the name of the column of numbers with the first of these meanings, in any spelling."""
    names = [name for name, values in attributes.items() if values.ndim == 1 and values.dtype.kind in "biuf"]
    lookup = {meaning(name): name for name in reversed(names)} | {name: name for name in names}
    return next((lookup[wanted] for wanted in meanings if wanted in lookup), None)


def confidence_of(name: str) -> str:
    """Return the name of the attribute that goes with predicted labels, and shows them to be that."""
    return f"{name}_confidence"


def find_confidence(attributes: Mapping[str, np.ndarray], name: str) -> str | None:
    """Return the name of the column that holds the confidence in this one's labels, if there is one."""
    spellings = (confidence_of(name), confidence_of(name)[:31])  # LAS cuts names short
    others = {other: values for other, values in attributes.items() if other != name}
    return find_attribute(others, spellings[0], *map(meaning, spellings))
