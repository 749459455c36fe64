"""What a user would do without us to get I(T;Y): fit a probe with scikit-learn, or run a KSG estimator."""

import warnings

import numpy as np
from scipy.special import digamma
from scipy.stats import entropy
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

_PENALTIES = np.logspace(-4, 2, 13)


def _gain(chances: np.ndarray, y: np.ndarray) -> float:
    """H(Y) less the least cross-entropy among rows of chances for the true label. Choosing on the very rows that are
    scored favours the peer."""
    return float(entropy(np.bincount(y), base=2) + np.log2(np.maximum(chances, 1e-12)).mean(1).max())


def logistic(t: np.ndarray, y: np.ndarray) -> float:
    """Logistic regression on standardised units over five folds, at the best of 13 values of C."""
    chances = np.empty((len(_PENALTIES), len(y)))
    for known, held in StratifiedKFold(5, shuffle=True, random_state=0).split(t, y):
        x = StandardScaler().fit(t[known]).transform(t)
        model, seen = LogisticRegression(warm_start=True, max_iter=300), x[known]
        for row, penalty in zip(chances, _PENALTIES, strict=True):
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.set_params(C=penalty).fit(seen, y[known])
            row[held] = model.predict_proba(x[held])[np.arange(len(held)), y[held]]
    return _gain(chances, y)


def neighbours(t: np.ndarray, y: np.ndarray) -> float:
    """A vote of each row's nearest other rows, at the best of six counts and five shares of the prior."""
    hits = y[NearestNeighbors(n_neighbors=80).fit(t).kneighbors(return_distance=False)] == y[:, None]
    prior = np.bincount(y)[y] / len(y)
    votes = [hits[:, :count].mean(1) for count in (3, 5, 10, 20, 40, 80)]
    return _gain(np.array([(1 - s) * vote + s * prior for vote in votes for s in (0.001, 0.01, 0.1, 0.3, 1)]), y)


def ksg(t: np.ndarray, y: np.ndarray, k: int = 3) -> float:
    """Ross's form of the Kraskov–Stögbauer–Grassberger estimator for a discrete label, on Euclidean distances.

    It is what scikit-learn's `mutual_info_classif` computes for one unit.
    """
    distances = pairwise_distances(t.astype(np.float64))
    np.fill_diagonal(distances, np.inf)
    radii = np.partition(np.where(y[:, None] == y, distances, np.inf), k - 1)[:, k - 1 : k]
    within = (distances < radii).sum(1) + 1
    nats = digamma(len(y)) + digamma(k) - digamma(np.bincount(y)[y]).mean() - digamma(within).mean()
    return float(nats / np.log(2))


PEERS = {"logistic regression": logistic, "nearest neighbours": neighbours, "KSG": ksg}
