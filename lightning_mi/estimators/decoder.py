"""A lower bound on I(T;Y) from decoders that are scored on rows they have not seen."""

from dataclasses import dataclass

import numpy as np

from lightning_mi.estimators.arguments import freeze
from lightning_mi.estimators.discriminant import QUADRATIC_DIRECTIONS, Linear, Quadratic
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.mixture import Classifier, Mixture
from lightning_mi.estimators.protocol import Estimator
from lightning_mi.estimators.prototypes import FOLDS, Prototypes
from lightning_mi.estimators.vote import Vote
from lightning_mi.geometry import Geometry

# Rows for each class.
_TOO_FEW = 5
_FEW = 20
_LEAST_WITH_CLASSMATES = 500
_MOST_LINEAR_CLASSES = 128
# A mixture is chosen, and then applied, on at most this many rows at a time, and this many rows times classes.
_MOST_ROWS = 4096
_MOST_CELLS = 1 << 19


@dataclass(frozen=True, init=False)
class DecoderEstimator(Estimator):
    """`i_ty` = H(Y) minus the held-out cross-entropy of a decoder, in bits, and that decoder's `accuracy`, from 0 to 1.

    The decoder mixes a vote of nearest neighbours, a linear discriminant on the whole width of the layer, quadratic
    ones on a few directions, and the class prior. For classes of few rows it adds the angle to each class's mean.
    Each row is left out of its own prediction. The mixture is chosen on one half of the rows and scored on the
    other, and then the halves swap. Noise therefore reads about 0, and by chance a little below.

    A row that is alone in its class cannot be predicted. It adds no information and counts as an error. With under
    five rows a class, the values are marked as saturated unless at least 500 rows, and half of all, have a classmate.
    Without labels there is no value.

    Args:
        name: "decoder" if None.

    >>> from lightning_mi import measure
    >>> labels = np.arange(400) % 4
    >>> values = measure(10.0 * labels, labels, DecoderEstimator())["decoder"]
    >>> round(values["i_ty"], 2), values["accuracy"]
    (2.0, 1.0)
    """

    name: str
    handles_noise = True
    version = 2

    def __init__(self, *, name: str | None = None):
        freeze(self, name=name or "decoder")

    def estimate(self, layer: Layer) -> dict[str, float]:
        """Time is O(n²d) for the neighbours and O(nd · (min(n, d) + classes)) for the rest."""
        if layer.y is None:
            return {}
        labels, geometry = layer.y, layer.geometry
        sizes = np.bincount(labels)
        if len(sizes) == 1 or len(geometry.points) == 1:
            return {"i_ty": 0.0, "accuracy": sizes.max() / len(labels)}
        if sizes.max() == 1:
            return {"i_ty": 0.0, "accuracy": 0.0, "saturated": 1.0}
        # Scoring a set S of classes bounds P(S) · I(T;Y | S), which by the chain rule is at most I(T;Y).
        prior = np.where(sizes > 1, sizes, 0) / sizes[sizes > 1].sum()
        coordinates = layer.shared("coordinates", geometry.principal_coordinates)[geometry.inverse]
        ranks, first, second = _deal(coordinates, labels, geometry.inverse)
        vote, classifiers = Vote(geometry, labels), _classifiers(geometry, coordinates, labels, ranks)
        height, bits, right = min(_MOST_ROWS, max(_MOST_CELLS // len(sizes), 256)), 0.0, 0.0
        for known, held in (first, second), (second, first):
            known = known[:: -(-len(known) // height)]
            mixture = Mixture(vote, classifiers, prior, known, labels[known])
            for rows in np.array_split(held, -(-len(held) // height)):
                chances = mixture.chances(rows)
                own = labels[rows], np.arange(len(rows))
                bits += np.log2(chances[own] / prior.astype(np.float32)[own[0]]).sum()
                tied = chances >= chances.max(0) * (1 - 1e-5)
                right += (tied[own] / tied.sum(0)).sum()
        return {"i_ty": bits / len(labels), "accuracy": right / len(labels), "saturated": float(_too_few(sizes))}

    def remark(self, labels: np.ndarray) -> str | None:
        """What a reader must know about the values for these classes, if they have few rows each.

        >>> print(DecoderEstimator().remark(np.arange(2048) % 10))
        None
        """
        sizes = np.bincount(labels)
        if len(sizes) <= _FEW or len(labels) >= _FEW * len(sizes) or sizes.max() == 1:
            return None
        learnt = sizes[sizes > 1]
        ceiling = -(learnt * np.log2(learnt / learnt.sum())).sum() / len(labels)
        return (
            f"The probe has {len(sizes):,} classes in {len(labels):,} rows, so {self.name} learns each class from a "
            f"few examples, and scores only the {len(learnt):,} classes that have two rows or more. Its I(T;Y) is a "
            f"loose lower bound that cannot pass {ceiling:.1f} bits, and its accuracy cannot pass "
            f"{learnt.sum() / len(labels):.0%}. Compare them between layers and moments. For tight values, give about "
            f"{_FEW} rows a class: raise num_samples=, or pass data= with fewer classes."
        )


def _too_few(sizes: np.ndarray) -> bool:
    with_classmates = sizes[sizes > 1].sum()
    return sizes.sum() < _TOO_FEW * len(sizes) and with_classmates < max(_LEAST_WITH_CLASSMATES, sizes.sum() / 2)


def _deal(coordinates: np.ndarray, labels: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's place in its class, and two halves that take turns among the rows of each class.

    Places are a fixed shuffle of the rows' order by distance from the centre. So row order and class names play no
    part, and a place says nothing about where its row lies. The halves stand in the order of the folds, and leave
    out rows that are alone in their class.
    """
    radii = np.square(coordinates - coordinates.mean(0)).sum(1).astype(np.float32)
    lots = np.empty(len(labels), np.int64)
    lots[np.lexsort([labels, points, radii])] = np.random.default_rng(0).permutation(len(labels))
    order, sizes = np.lexsort([lots, labels]), np.bincount(labels)
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    order = np.lexsort([lots, ranks % FOLDS])
    order = order[sizes[labels[order]] > 1]
    return ranks, order[ranks[order] % 2 == 0], order[ranks[order] % 2 == 1]


def _classifiers(
    geometry: Geometry, coordinates: np.ndarray, labels: np.ndarray, ranks: np.ndarray
) -> list[Classifier]:
    """Those that the number of classes, and of rows in each, can support."""
    classes = labels.max() + 1
    found: list[Classifier] = []
    # A covariance for each class needs rows to estimate it from.
    plenty = len(labels) > 2 * QUADRATIC_DIRECTIONS * classes
    if plenty:
        found.append(Quadratic(coordinates, labels))
    if classes <= _MOST_LINEAR_CLASSES:
        found.append(linear := Linear(geometry, labels))
        if plenty and (grades := linear.grades()).size:
            found.append(Quadratic(grades, labels))
    if classes > _MOST_LINEAR_CLASSES or np.median(np.bincount(labels)) < 2 * _FEW:
        found.append(Prototypes(geometry, labels, ranks))
    return found
