"""Runs every Python block of the README and the manual, a page at a time, in an empty folder."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OTHER_PACKAGES = re.compile(
    r"^\s*(?:import|from) (?:\S+\.)?(jax|tensorflow|tf|keras|paddle)\b|^\s*(?:import|from) (open3d)\b", re.M
)


def blocks(page):
    return [textwrap.dedent(block) for block in re.findall(r"^ *```python\n(.*?)^ *```", page.read_text(), re.S | re.M)]


def scripts(with_peers):
    """A script per page. Blocks that need a peer or another framework run apart, after the page's plain blocks."""
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))):
        plain, others = [], {}
        for block in blocks(page):
            if found := OTHER_PACKAGES.search(block):
                others.setdefault(found[1] or found[2], list(plain)).append(block)
            else:
                plain.append(block)
        chosen = others if with_peers else {"plain": plain}
        for package, code in chosen.items():
            if code:
                marks = () if page.name in ("README.md", "tutorial.md") else pytest.mark.slow
                yield pytest.param("\n".join(code), id=f"{page.relative_to(ROOT)}-{package}", marks=marks)


def run(code, folder):
    (folder / "page.py").write_text(code)
    return subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("code", list(scripts(with_peers=False)))
def test_page(code, tmp_path):
    result = run(code, tmp_path)
    assert result.returncode == 0, result.stderr
