"""A lower bound on I(T;Y) from decoders that are scored on rows they have not seen."""

from dataclasses import dataclass

import numpy as np

from lightning_mi.estimators.arguments import freeze
from lightning_mi.estimators.discriminant import QUADRATIC_DIRECTIONS, linear_chances, quadratic_chances
from lightning_mi.estimators.layer import Layer
from lightning_mi.estimators.protocol import Estimator
from lightning_mi.estimators.vote import vote_shares

_PRIOR_SHARES = np.array([1, 0.9, 0.7, 0.5, 0.3, 0.1, 0.03, 0.01, 0.001])
_VOTE_SHARES = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1])
_LEAST_EVIDENCE = 3.0
_LEAST_PER_CLASS = 5


@dataclass(frozen=True, init=False)
class DecoderEstimator(Estimator):
    """`i_ty` = H(Y) minus the held-out cross-entropy of a decoder, in bits: how decodable the label is.

    The decoder mixes a nearest-neighbour vote, a linear or quadratic discriminant on the leading principal
    directions, and the class prior. Each row is left out of its own prediction. The mixture is chosen on
    one half of the rows and scored on the other, and then the halves swap. Noise therefore reads about 0,
    and by chance a little below. With under five rows a class there is too little to learn from, and the
    value is marked as saturated. Without labels there is no value.

    Args:
        name: "decoder" if None.

    >>> from lightning_mi import measure
    >>> labels = np.arange(400) % 4
    >>> round(measure(10.0 * labels, labels, DecoderEstimator())["decoder"]["i_ty"], 2)
    2.0
    """

    name: str
    handles_noise = True

    def __init__(self, *, name: str | None = None):
        freeze(self, name=name or "decoder")

    def estimate(self, layer: Layer) -> dict[str, float]:
        """Chances are divided by the prior's, so the mean of their logarithms is the bound."""
        if layer.y is None:
            return {}
        labels, geometry = layer.y, layer.geometry
        if not labels.any() or len(geometry.points) == 1:
            return {"i_ty": 0.0}
        prior = np.bincount(labels)[labels] / len(labels)
        coordinates = geometry.principal_coordinates()[geometry.inverse]
        votes = vote_shares(geometry, labels) / prior
        gaussians = linear_chances(coordinates, labels) / prior
        # A covariance for each class needs rows to estimate it from.
        if len(labels) > 2 * QUADRATIC_DIRECTIONS * (labels.max() + 1):
            gaussians = np.concatenate([gaussians, quadratic_chances(coordinates, labels) / prior])
        first = _first_half(coordinates, labels, geometry.inverse)
        total = sum(_held_out_gain(votes, gaussians, half) for half in (first, ~first))
        return {"i_ty": total / len(labels), "saturated": float(len(labels) < _LEAST_PER_CLASS * (labels.max() + 1))}


def _first_half(coordinates: np.ndarray, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Every other row of each class, going outwards, so that row order and class names play no part."""
    radii = np.square(coordinates - coordinates.mean(0)).sum(1).astype(np.float32)
    order, sizes = np.lexsort([points, radii, labels]), np.bincount(labels)
    first = np.empty(len(labels), bool)
    first[order] = (np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)) % 2 == 0
    return first


def _held_out_gain(votes: np.ndarray, gaussians: np.ndarray, chosen_on: np.ndarray) -> float:
    """The bits gained over the prior on the other rows, by the mixture that does best on `chosen_on`."""
    vote = votes[_best(votes[:, chosen_on])[0]]
    gaussian = gaussians[_best(gaussians[:, chosen_on])[0]]
    blends = _VOTE_SHARES[:, None] * vote + (1 - _VOTE_SHARES[:, None]) * gaussian
    blend, share = _best(blends[:, chosen_on])
    return float(np.log2((1 - share) * blends[blend, ~chosen_on] + share).sum())


def _best(ratios: np.ndarray) -> tuple[int, float]:
    """The best of some decoders and the prior's best share in it. The prior alone wins unless it is
    beaten by more than luck would give."""
    shares = _PRIOR_SHARES.astype(np.float32)[:, None, None]
    gains = np.log2((1 - shares) * ratios.astype(np.float32) + shares).sum(2, dtype=np.float64)
    share, decoder = np.unravel_index(gains.argmax(), gains.shape)
    return int(decoder), float(_PRIOR_SHARES[share]) if gains.max() > _LEAST_EVIDENCE else 1.0
