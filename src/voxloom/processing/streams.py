"""Reads and writes a file in chunks, and tells of the progress."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from voxloom.cloud import PointCloud
from voxloom.io import count_points, read_chunks, write
from voxloom.processing.chunks import finite
from voxloom.processing.progress import Report

CHUNK_ROWS = 500_000


def stream(path: Path, reading: Mapping[str, Any], report: Report, stage: str = "reading") -> Iterator[PointCloud]:
    """Yield a file's chunks, given the options of `read`, and at the end refuse one without a finite point."""
    total, done, any_finite = count_points(path, **reading), 0, False
    for chunk in read_chunks(path, CHUNK_ROWS, **reading):
        any_finite = any_finite or bool(finite(chunk.points).any())
        report(stage, done := done + len(chunk), total)
        yield chunk
    if not any_finite:
        raise ValueError(f"{path}: it holds no {'finite ' * bool(done)}points.")


def save(path: Path, chunks: Iterable[PointCloud], report: Report, **options: Any) -> int:
    """Write chunks, given the options of `write`, and return the number of their points."""
    total = done = 0

    def counted() -> Iterator[PointCloud]:
        nonlocal total
        for chunk in chunks:
            total += len(chunk)
            yield chunk

    def written(points: int) -> None:
        nonlocal done
        report("writing", done := done + points, total)

    write(path, counted(), progress=written, **options)
    return total


def spill_folder(output: Path) -> Path:
    """Return where to put temporary data: beside the output, as /tmp may be small or in memory, or in TMPDIR."""
    return Path(os.environ.get("TMPDIR") or output.parent)
