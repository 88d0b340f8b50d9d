"""The manual's lists of names, against the code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_api_reference_lists_every_public_name():
    pattern = r"^(?:voxloom\.)?(?:(?:boxes|compat|export|neighbors|nn|registration|segmentation)\.)?(\w+)[(.:]"
    public = set(re.findall(pattern, (ROOT / "tests/public_api.txt").read_text(), re.M))
    assert set(re.findall(r"^::: \S+\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)) == public


def test_the_devices_page_lists_every_kernel():
    source = "".join(path.read_text() for path in (ROOT / "src/voxloom").rglob("*.py"))
    section = (ROOT / "docs/devices.md").read_text().split("| Kernels | Module |")[1].split("\n\n")[0]
    listed = {name for row in section.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert listed | {"schedule_taps", "pair_taps"} == set(re.findall(r'\bKernel\(\s*"(\w+)"', source))
