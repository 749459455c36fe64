"""Mixing classifiers: how sharp each should be, and how much say it gets."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Protocol

import numpy as np

from lightning_mi.estimators.vote import NEIGHBOUR_COUNTS, Vote

# In bits over all the rows that a mixture is chosen on.
_LEAST_EVIDENCE = 4.0
_LEAST_WEIGHT = 0.01
_LEAST_PRIOR = 0.001
_ROUNDS = 40
# The sharpness is 2 to the power of half a step.
_STEPS = range(-20, 25)


class Classifier(Protocol):
    """Scores rows without using their own labels. Its variants differ in how much they are regularised."""

    variants: int

    def log_likelihoods(self, rows: np.ndarray, variants: Sequence[int]) -> Iterator[np.ndarray]:
        """(classes, len(rows)) for each of some variants."""


class Mixture:
    """The weighted mean of the votes, the classifiers and the prior that best predicts the labels of some rows.

    The prior stands alone unless it is beaten by more than luck would give.

    Args:
        vote: The neighbours' vote.
        classifiers: Each takes part with its best variant, at its best sharpness.
        prior: (classes,) their shares. A class with a share of 0 is never predicted.
        rows: The rows to choose on.
        labels: Their labels.
    """

    def __init__(
        self, vote: Vote, classifiers: Sequence[Classifier], prior: np.ndarray, rows: np.ndarray, labels: np.ndarray
    ) -> None:
        self._vote, self._prior = vote, prior.astype(np.float32)[:, None]
        own = labels, np.arange(len(rows))
        tuned = [self._tune(classifier, rows, own) for classifier in classifiers]
        self._classifiers = [(one, *setting) for one, (setting, _) in zip(classifiers, tuned, strict=True)]
        chances = [prior[labels], *(votes[own] for votes in self._votes(rows)), *(found for _, found in tuned)]
        self._weights = _weights(np.array(chances) / prior[labels])

    def chances(self, rows: np.ndarray) -> np.ndarray:
        """(classes, len(rows)): each class's chance."""
        of_prior, of_votes, of_others = np.split(self._weights, [1, 1 + len(NEIGHBOUR_COUNTS)])
        total = np.tile(of_prior * self._prior, len(rows))
        if of_votes.any():
            total += np.tensordot(of_votes.astype(np.float32), self._votes(rows), 1)
        for weight, (classifier, variant, sharpness) in zip(of_others, self._classifiers, strict=True):
            if weight:
                odds = self._odds(self._levelled(next(classifier.log_likelihoods(rows, [variant]))), sharpness)
                total += weight / odds.sum(0) * odds
        return total

    def _votes(self, rows: np.ndarray) -> np.ndarray:
        """Votes for classes that are never predicted go to the prior."""
        shares, lost = self._vote.shares(rows), self._prior[:, 0] == 0
        if lost.any():
            shares += shares[:, lost].sum(1, keepdims=True) * self._prior
            shares[:, lost] = 0
        return shares

    def _tune(
        self, classifier: Classifier, rows: np.ndarray, own: tuple[np.ndarray, np.ndarray]
    ) -> tuple[tuple[int, float], np.ndarray]:
        """The best variant and sharpness, and the chances that they give to the true labels."""
        step, tried, floor = 0, [], _LEAST_WEIGHT * self._prior[own[0], 0]
        for variant, logs in enumerate(classifier.log_likelihoods(rows, list(range(classifier.variants)))):

            @cache
            def trial(step: int, logs: np.ndarray = self._levelled(logs)) -> tuple[float, np.ndarray]:  # noqa: B008
                odds = self._odds(logs, 2 ** (step / 2))
                chances = odds[own] / odds.sum(0)
                return float(np.log2(chances + floor).mean(dtype=np.float64)), chances

            step = _climb(lambda step: trial(step)[0], step)
            tried.append((*trial(step), (variant, 2 ** (step / 2))))
        _, chances, setting = max(tried, key=lambda found: found[0])
        return setting, chances

    def _levelled(self, logs: np.ndarray) -> np.ndarray:
        top = logs.max(0, where=self._prior > 0, initial=-np.inf)
        return np.clip(logs - top, -1e30, 0).astype(np.float32)

    def _odds(self, logs: np.ndarray, sharpness: float) -> np.ndarray:
        # Terms below e⁻⁶⁰ count for nothing, and denormal ones are slow.
        odds = np.maximum(logs * np.float32(sharpness), np.float32(-60))
        return np.multiply(np.exp(odds, out=odds), self._prior, out=odds)


def _climb(gain: Callable[[int], float], step: int) -> int:
    """The nearest peak, in strides that shorten. A gain of under a ten-thousandth of a bit is not worth a stride."""
    for stride in 2, -2, 1, -1:
        while step + stride in _STEPS and gain(step + stride) > gain(step) + 1e-4:
            step += stride
    return step


def _weights(ratios: np.ndarray) -> np.ndarray:
    """Mixture weights by expectation–maximisation, from each part's chances over those of the first, the prior."""
    weights = np.full(len(ratios), 1 / len(ratios))
    for _ in range(_ROUNDS):
        # A power above 1 lengthens the stride.
        weights *= (ratios @ (1 / (weights @ ratios + _LEAST_PRIOR)) / ratios.shape[1]) ** 1.5
        weights /= weights.sum()
    weights[1:][weights[1:] < _LEAST_WEIGHT] = 0
    weights[0] = max(weights[0], _LEAST_PRIOR)
    weights /= weights.sum()
    return weights if np.log2(weights @ ratios).sum() > _LEAST_EVIDENCE else np.eye(len(ratios))[0]
