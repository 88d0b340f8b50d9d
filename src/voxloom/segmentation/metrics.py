"""Compares predicted labels with true ones."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxloom.segmentation.labels import as_codes, count_codes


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
    tally = Tally()
    tally.add(predicted, as_codes("evaluate: the true labels", truth, len(predicted)))
    return tally.score()


class Tally:
    """Counts by class how often it is true, predicted, and both, over any number of chunks."""

    def __init__(self) -> None:
        self.true, self._chosen, self._right = (Counter[int]() for _ in range(3))

    def add(self, predicted: np.ndarray, truth: np.ndarray) -> None:
        predicted, truth = predicted[truth != 0], truth[truth != 0]
        self.true.update(count_codes(truth))
        self._chosen.update(count_codes(predicted))
        self._right.update(count_codes(truth[truth == predicted]))

    def score(self) -> Score:
        true, chosen, right = self.true, self._chosen, self._right
        counts = {code: true[code] for code in sorted({*true, *chosen} - {0})}
        iou = {code: right[code] / (count + chosen[code] - right[code]) for code, count in counts.items()}
        if not iou:
            return Score(math.nan, math.nan, {}, {})
        return Score(right.total() / true.total(), sum(iou.values()) / len(iou), iou, counts)
