"""Our estimators against what a user could pick instead: `python -m benchmarks.speed [PART…]`. Needs MNIST."""

import argparse
import importlib.util
from functools import partial

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.stats import entropy, gmean
from sklearn.cluster import DBSCAN

from benchmarks.networks import trained_layers, wide_layers
from benchmarks.timing import seconds, use_one_thread
from lightning_mi import BinningEstimator, DBSCANEstimator, Layer, measure


def peer_proxies(t: np.ndarray, radii: np.ndarray) -> list[tuple[float, float]]:
    """log K and the cluster entropy at each radius, by scikit-learn and SciPy."""
    found = []
    for radius in radii:
        labels = DBSCAN(radius, min_samples=1).fit_predict(t)
        clusters = np.split(t[np.argsort(labels)], np.cumsum(np.bincount(labels))[:-1])
        diameters = [pdist(points).max() or radius if len(points) > 1 else radius for points in clusters]
        found.append((np.log2(len(clusters)), entropy(diameters, base=2)))
    return found


def our_proxies(t: np.ndarray, radii: np.ndarray) -> list[tuple[float, float]]:
    """The same through `measure`."""
    values = measure(t, None, [DBSCANEstimator(radius, name=str(radius)) for radius in radii]).values()
    return [(found["log_clusters"], found["cluster_entropy"]) for found in values]


def peer_binning(t: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """I(X;T), I(T;Y) and its chance level, by `np.unique` over rows viewed as bytes."""
    bins = np.floor(t / np.float64(0.07)).astype(np.int32)
    rows = bins.view(np.dtype((np.void, bins.itemsize * bins.shape[1]))).ravel()

    def code_entropy(some: np.ndarray) -> float:
        shares = np.unique(some, return_counts=True)[1] / len(some)
        return -(shares * np.log2(shares)).sum()

    def within(labels: np.ndarray) -> float:
        return sum(np.mean(labels == label) * code_entropy(rows[labels == label]) for label in np.unique(labels))

    whole = code_entropy(rows)
    return whole, whole - within(y), whole - within(np.random.default_rng(0).permutation(y))


def compare(t: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """The peer's time over ours, after checking that both give the same values."""
    # Between two distances, since the peer's own rounding decides a distance that equals its radius.
    radius = float(np.median(np.sqrt(Layer(t).geometry.nearest_squares(1)))) * 1.0001
    radii, binning = radius * np.geomspace(0.5, 2, 5), partial(measure, t, y, BinningEstimator())
    np.testing.assert_allclose(our_proxies(t, radii), peer_proxies(t, radii), atol=2e-3)
    np.testing.assert_allclose([binning()["binning"][q] for q in ("i_xt", "i_ty")], peer_binning(t, y)[:2])
    races = {
        "five radii": (partial(peer_proxies, t, radii), partial(our_proxies, t, radii)),
        "one radius": (partial(peer_proxies, t, radii[2:3]), partial(our_proxies, t, radii[2:3])),
        "binning": (partial(peer_binning, t, y), binning),
    }
    if importlib.util.find_spec("quitefastmst") and t.shape[1] < 100:
        import quitefastmst

        quitefastmst.omp_set_num_threads(1)
        races["tree alone"] = partial(quitefastmst.mst_euclid, t), lambda: Layer(t).geometry.tree
    found = {}
    for name, (peer, ours) in races.items():
        theirs, own = seconds(peer), seconds(ours)
        found |= {f"{name}, ms": 1000 * own, f"{name}, ×": theirs / own}
    return found


def peers() -> None:
    """Our times and how many times faster they are. `quitefastmst` joins in if it is installed."""
    table = pd.DataFrame({name: compare(*layer) for name, layer in trained_layers().items()}).T
    table.loc["geometric mean"] = table.filter(like="×").apply(gmean, nan_policy="omit")
    print(table.round(2).to_string())


def many_points() -> None:
    """One radius on normal points in three units, against scikit-learn's clustering alone."""
    table = {}
    for count in 12_500, 25_000, 50_000, 100_000, 200_000:
        t = np.random.default_rng(0).standard_normal((count, 3), np.float32)
        radius = float(np.median(KDTree(t).query(t, 2)[0][:, 1])) * 1.0001
        peer, ours = partial(DBSCAN(radius, min_samples=1).fit_predict, t), partial(our_proxies, t, np.array([radius]))
        np.testing.assert_allclose(ours()[0][0], np.log2(peer().max() + 1))
        theirs, own = seconds(peer), seconds(ours)
        table[f"{count:,} × 3"] = {
            "ms": 1e3 * own,
            "ns / (n log₂ n)": 1e9 * own / count / np.log2(count),
            "×": theirs / own,
        }
    print(pd.DataFrame(table).T.round(2).to_string())


def wide() -> None:
    """All the defaults against one float32 X·Xᵀ in NumPy, which computes only half of it."""
    table = {}
    for name, (t, y) in wide_layers(2048).items():
        ours, product = seconds(partial(measure, t, y)), seconds(partial(np.matmul, t, t.T))
        table[name] = {"all the defaults, s": ours, "X·Xᵀ, s": product, "times as long": ours / product}
    print(pd.DataFrame(table).T.round(2).to_string())


def main() -> None:
    """Print a table for each part."""
    parts = {"peers": peers, "many-points": many_points, "wide": wide}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    use_one_thread()
    for name in options.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
