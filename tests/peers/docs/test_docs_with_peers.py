"""The manual's Python blocks that import a peer or another framework."""

import pytest

from tests.test_docs import run, scripts
from tests.test_doctests import modules


@pytest.mark.parametrize("code", list(scripts(with_peers=True)))
def test_page(code, tmp_path):
    result = run(code, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", list(modules(with_peers=True)))
def test_examples(name, tmp_path):
    result = run(
        f"import doctest, importlib\nexit(doctest.testmod(importlib.import_module({name!r})).failed)", tmp_path
    )
    assert result.returncode == 0, result.stdout + result.stderr
