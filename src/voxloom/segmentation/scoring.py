"""Scores a scan's predicted labels against true ones, chunk by chunk."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxloom.cloud import PointCloud
from voxloom.segmentation.labels import labels_of, read_labels, truth_attribute
from voxloom.segmentation.metrics import Score, Tally


class Scorer:
    """Takes the truth from a file of labels for `count` points, or else from the scan if it has any.

    Attributes:
        source: That file, or the scan's attribute.
    """

    def __init__(self, empty: PointCloud, path: Path | None, count: int) -> None:
        self.source = truth_attribute(empty) if path is None else str(path)
        self._given = None if path is None else read_labels(path, count, true=True)
        self._tally, self._done = Tally(), 0
        if self._given is not None and not self._given.any():
            warnings.warn(f"{path}: every label is 0, which means unlabelled, so nothing is scored.", stacklevel=1)

    def add(self, chunk: PointCloud, predicted: np.ndarray) -> np.ndarray:
        """Score the next chunk, and return its true labels, with 0 where there is none or the point is withheld."""
        truth = np.zeros(len(chunk), np.uint8)
        if self._given is not None:
            truth = self._given[self._done : self._done + len(chunk)]
        elif self.source is not None:
            try:
                truth = labels_of("it", chunk, self.source)
            except ValueError:  # the attribute holds something other than class codes
                self.source = None
        truth, self._done = np.where(chunk.withheld(), 0, truth), self._done + len(chunk)
        self._tally.add(predicted, truth)
        return truth

    def score(self, classes: Sequence[int]) -> Score | None:
        """A scan's own labels count only if they include one of the classes, as all "unclassified" ones do not."""
        true = self._tally.true.keys()
        return self._tally.score() if self.source and (true & classes if self._given is None else true) else None
