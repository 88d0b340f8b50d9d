"""Compares predicted labels with true ones."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxloom.segmentation.labels import as_codes


@dataclass(frozen=True)
class Score:
    """How well labels agree, over the points whose true label is not 0. Without any, the shares are NaN.

    Attributes:
        accuracy: The share of those points that got their true label.
        mean_iou: The mean of `iou`.
        iou: Intersection over union, by class code, for each class that is true or predicted at one of them.
        counts: For the same classes, how many points truly have each.
    """

    accuracy: float
    mean_iou: float
    iou: dict[int, float]
    counts: dict[int, int]


def evaluate(predicted: Any, truth: Any) -> Score:
    """Score predicted class codes against true ones.

    Args:
        predicted: (N,) whole numbers. A 0 here is always wrong.
        truth: (N,) whole numbers. Points with a 0 here are left out.

    >>> from voxloom.segmentation import evaluate
    >>> score = evaluate([2, 2, 6, 6, 2], [2, 6, 6, 6, 0])
    >>> score.accuracy, score.iou[2]
    (0.75, 0.5)
    """
    predicted = as_codes("evaluate: the predicted labels", predicted)
    truth = as_codes("evaluate: the true labels", truth, len(predicted))
    predicted, truth = predicted[truth != 0], truth[truth != 0]
    true, chosen, right = _count(truth), _count(predicted), _count(truth[truth == predicted])
    counts = {code: true.get(code, 0) for code in sorted({*true, *chosen} - {0})}
    iou = {code: right.get(code, 0) / (n + chosen.get(code, 0) - right.get(code, 0)) for code, n in counts.items()}
    if not iou:
        return Score(math.nan, math.nan, {}, {})
    return Score(sum(right.values()) / len(truth), sum(iou.values()) / len(iou), iou, counts)


def _count(codes: np.ndarray) -> dict[int, int]:
    found, counts = np.unique(codes, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist()))
