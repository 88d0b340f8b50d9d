"""Commands on a large LAS file whose points come in no order, beside PDAL if `pdal` is on the PATH.

VOXLOOM_SURVEY_POINTS sets the size, 40 million by default. The files go to TMPDIR, which needs 250 bytes a point.
Each command runs once, in a process of its own, whose start-up counts and whose whole peak memory is given.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import laspy
import numpy as np

from benchmarks.harness import Row, Timing

POINTS = int(os.environ.get("VOXLOOM_SURVEY_POINTS", 40_000_000))
_SIDE, _CORNER = 500, np.array([500_000, 4_000_000, 100])
_BLOCK = 1_000_000
_FOLDER = tempfile.TemporaryDirectory()
_VOXLOOM = (sys.executable, "-m", "voxloom")
# A child's peak starts at its parent's size, so a small process stands between this one and the command.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print((time.perf_counter() - start) * 1e3, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"""


def _block(header, start, count):
    """Terraced ground with houses, in one layer of 500 x 500 voxels of a metre. Every usual field varies."""
    random = np.random.default_rng(start)
    x, y = random.integers(0, _SIDE * 1000, (2, count))
    if start == 0:
        x[0] = y[0] = 500  # PDAL centres its grid on the first point
    house = (x // 20_000 % 3 == 1) & (y // 20_000 % 3 == 1)
    noise = np.where(np.arange(start, start + count) > 0, random.integers(-30, 30, count), 0)
    points = laspy.PackedPointRecord.zeros(count, header.point_format)
    points["X"], points["Y"], points["Z"] = x, y, 500 + 1000 * (x // 60_000 + 8 * house) + noise
    points["classification"] = np.where(random.random(count) < 0.05, 1, np.where(house, 6, 2))
    points["number_of_returns"], points["return_number"] = np.full(count, 2), random.integers(1, 3, count)
    points["gps_time"], points["point_source_id"] = 3e8 + y / 1e4 + x / 1e9, 1 + x // 100_000
    for name in ("intensity", "red", "green", "blue"):
        points[name] = 256 * random.integers(40, 120, count) + 20_000 * house
    return points


@functools.cache
def _survey(count):
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.scales, header.offsets, header.global_encoding.wkt = np.full(3, 0.001), _CORNER, True
    path = Path(_FOLDER.name, f"{count}.las")
    with laspy.open(path, "w", header=header) as writer:
        for start in range(0, count, _BLOCK):
            writer.write_points(_block(header, start, min(_BLOCK, count - start)))
    return path


def _run(*words):
    """Return a command's timing, and what it printed."""
    *printed, figures = subprocess.check_output([sys.executable, "-c", _MEASURE, *map(str, words)]).splitlines()
    milliseconds, peak = map(float, figures.split())
    return Timing(milliseconds, 0, milliseconds, peak), b"".join(printed)


def _row(name, count, ours, peers):
    row = Row(f"{name}, {count / 1e6:g} million shuffled points", ours, peers, target=1 if peers else None)
    print(row, flush=True)
    return row


def _beside_pdal(name, command, options, pdal_options, agree):
    """Yield a row at a quarter of the size, to show how time and memory grow, and one beside PDAL at the full size."""
    ours, theirs = (Path(_FOLDER.name, name) for name in ("ours.laz", "theirs.laz"))
    _run(*_VOXLOOM, command, _survey(1000), ours, "--overwrite", *options)  # compiles the kernels
    for count in (POINTS // 4, POINTS):
        timing, peers = _run(*_VOXLOOM, command, _survey(count), ours, "--overwrite", *options)[0], {}
        if count == POINTS and shutil.which("pdal"):
            words = ["translate", _survey(count), theirs, *pdal_options, "--writers.las.forward=all", "--stream"]
            peers["PDAL"] = _run("pdal", *words)[0]
            agree(ours, theirs)
        yield _row(name, count, timing, peers)


def _same_records(ours, theirs):
    with laspy.open(ours) as one, laspy.open(theirs) as other:
        assert one.header.point_count == other.header.point_count == POINTS
        for start in (0, max(POINTS - _BLOCK, 0)):
            one.seek(start), other.seek(start)
            assert np.array_equal(one.read_points(_BLOCK).array, other.read_points(_BLOCK).array)


def _same_voxels(ours, theirs):
    one, other = (np.unique(np.floor(laspy.read(path).xyz), axis=0) for path in (ours, theirs))
    assert np.array_equal(one, other)


def cpu_info():
    timing, printed = _run(*_VOXLOOM, "info", _survey(POINTS), "--json")
    assert json.loads(printed)["points"] == POINTS
    yield _row("`info`", POINTS, timing, {})


def cpu_convert():
    yield from _beside_pdal("`convert` to LAZ", "convert", [], [], _same_records)


def cpu_downsample():
    """PDAL's quickest filter keeps each voxel's first point, where voxloom merges all its points' values."""
    pdal = ["voxeldownsize", "--filters.voxeldownsize.cell=1", "--filters.voxeldownsize.mode=first"]
    yield from _beside_pdal("`downsample` to 250,000 voxels", "downsample", ["--voxel-size", 1], pdal, _same_voxels)


def cpu_segment():
    model, output = Path(_FOLDER.name, "model.safetensors"), Path(_FOLDER.name, "labelled.las")
    _run(*_VOXLOOM, "train", _survey(500_000), "-o", model, "--voxel-size", 1, "--steps", 20, "--device", "cpu")
    timing, printed = _run(
        *_VOXLOOM, "segment", model, _survey(POINTS), "-o", output, "--views", 1, "--device", "cpu", "--json"
    )
    assert json.loads(printed)["points"] == POINTS
    yield _row("`segment` with voxels of 1 m and one view", POINTS, timing, {})
