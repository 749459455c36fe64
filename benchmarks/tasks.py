"""Layers whose information is known: mixtures of Gaussians, and views of them that leave it unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy

_TIGHT = 1e-3
_OUTLIER_SHARE = 0.01


@dataclass
class Task:
    """Round Gaussian components, each belonging to one class.

    Attributes:
        family: Its row on the scoreboard.
        centres: (components, d).
        deviations: Each component's, or one for all.
        masses: Each component's share; equal if None.
        classes: Each component's class; its own if None.
        shuffled: Whether the labels are drawn apart from the points.
    """

    family: str
    centres: np.ndarray
    deviations: np.ndarray | float = 1.0
    masses: np.ndarray | None = None
    classes: np.ndarray | None = None
    shuffled: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        count = len(self.centres)
        self._masses = np.full(count, 1 / count) if self.masses is None else self.masses / self.masses.sum()
        self._classes = np.arange(count) if self.classes is None else self.classes
        self._deviations = np.broadcast_to(self.deviations, count)

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points and labels."""
        chosen = rng.choice(len(self.centres), count, p=self._masses)
        noise = rng.normal(size=(count, self.centres.shape[1])) * self._deviations[chosen, None]
        labels = self._classes[chosen]
        return self.centres[chosen] + noise, rng.permutation(labels) if self.shuffled else labels

    @cached_property
    def i_ty(self) -> float:
        """I(T;Y) in bits, from the exact posterior on 200,000 points: right to about 0.003."""
        if self.shuffled:
            return 0.0
        t, y = self.sample(200_000, np.random.default_rng(0))
        logs = np.log(self._masses) - t.shape[1] * np.log(self._deviations)
        posterior = softmax(logs - cdist(t, self.centres, "sqeuclidean") / 2 / self._deviations**2, axis=1)
        own = (posterior * (self._classes == y[:, None])).sum(1)
        return float(entropy(np.bincount(self._classes, self._masses), base=2) + np.log2(own).mean())

    @property
    def i_xt(self) -> float | None:
        """For tight clusters, the entropy of the cluster. For anything else there is no finite answer."""
        return float(entropy(self._masses, base=2)) if self._deviations.max() <= _TIGHT else None


def _ring(count: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(count) / count
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


TASKS = {
    "10 equal clusters": Task("equal clusters", np.eye(10), _TIGHT),
    "4 equal clusters on a ring": Task("equal clusters", _ring(4), _TIGHT),
    "6 halving clusters": Task("unequal clusters", np.eye(6), _TIGHT, 0.5 ** np.arange(6)),
    "clusters of 99% and 1%": Task("99% and 1%", np.eye(2), _TIGHT, np.array([99.0, 1])),
    "2 Gaussians": Task("Gaussians", _ring(2)),
    "10 Gaussians, close": Task("Gaussians", 1.5 * np.eye(10)),
    "10 Gaussians": Task("Gaussians", 2.5 * np.eye(10)),
    "10 Gaussians, apart": Task("Gaussians", 4 * np.eye(10)),
    "XOR of 4 Gaussians": Task("not linear", 2.5 * _ring(4), classes=np.arange(4) % 2),
    "5 classes of 2 opposite Gaussians": Task(
        "not linear", 2.5 * np.concatenate([np.eye(5, 10), -np.eye(5, 10)]), classes=np.arange(10) % 5
    ),
    "4 Gaussians of unequal width": Task("not linear", 2 * np.eye(4, 10), np.array([0.6, 1, 1.5, 2.2])),
    "noise": Task("no information", np.zeros((10, 10)), shuffled=True),
    "shuffled labels": Task("no information", 4 * np.eye(10), shuffled=True),
}

View = Callable[[np.ndarray, Task, np.random.Generator], np.ndarray]


def _rotated(width: int) -> View:
    return lambda t, task, rng: t @ np.linalg.qr(rng.normal(size=(width, t.shape[1])))[0].T


def _padded(t: np.ndarray, task: Task, rng: np.random.Generator) -> np.ndarray:
    return np.hstack([t, np.min(task.deviations) * rng.normal(size=(len(t), 50))])


def _with_outliers(t: np.ndarray, task: Task, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random((len(t), 1)) < _OUTLIER_SHARE, 1000 * rng.normal(size=t.shape), t)


VIEWS: dict[str, View] = {
    "as drawn": lambda t, task, rng: t,
    "rotated into 64": _rotated(64),
    "rotated into 1,024": _rotated(1024),
    "× 0.01": lambda t, task, rng: t / 100,
    "× 100": lambda t, task, rng: t * 100,
    "1% outliers": _with_outliers,
    "50 noise units more": _padded,
}


def truths(task: Task, view: str) -> dict[str, float | None]:
    """The true `i_xt` and `i_ty`. Outliers say nothing of their labels, and should not move `i_xt`."""
    if view == "1% outliers":
        return {"i_xt": task.i_xt, "i_ty": (1 - _OUTLIER_SHARE) * task.i_ty}
    return {"i_xt": task.i_xt, "i_ty": task.i_ty}
