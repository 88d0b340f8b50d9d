"""The examples in docstrings."""

import doctest
import importlib
from pathlib import Path

import pytest

import voxloom
from tests.test_docs import OTHER_PACKAGES

PACKAGE = Path(voxloom.__file__).parent


def modules(with_peers):
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text()
        if ">>> " in source and bool(OTHER_PACKAGES.search(source.replace(">>> ", ""))) == with_peers:
            yield ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules(with_peers=False)))
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS)
    assert attempted and not failed
