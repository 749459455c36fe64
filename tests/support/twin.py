"""The manual's formulas in NumPy and SciPy, with nothing of the package."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, single
from scipy.spatial.distance import pdist, squareform


class Twin:
    """An (n, d) layer without a small, far cluster, for which the scale has a further rule. Values are in bits."""

    def __init__(self, t):
        self.distances = pdist(t)
        self.tree = single(self.distances)
        cap = np.percentile(self.distances, 95) or np.inf
        self.scale = np.sqrt(np.mean(np.minimum(self.distances, cap) ** 2)) or 1.0

    def kernel_i_xt(self):
        kernel = squareform(np.exp(-(self.distances**2) / (2 * (self.scale / 4) ** 2)))
        return -np.log2((1 + kernel.sum(1)) / len(kernel)).mean()

    def sweep(self):
        """The mean of log K over the radii from 0 to the scale."""
        shares = np.diff(np.minimum(self.tree[:, 2] / self.scale, 1), prepend=0, append=1)
        return shares @ np.log2(np.arange(len(shares), 0, -1))

    def cluster_i_ty(self, count, labels):
        """What the `count` clusters of single linkage say about classes below n, or about the deciles of a number."""
        merges = len(self.tree) + 1 - count
        clusters = fcluster(self.tree, self.tree[merges - 1, 2] if merges else -1, "distance")
        classes = np.asarray(labels)
        if classes.dtype.kind == "f":
            classes = 10 * classes.argsort().argsort() // len(classes)
        return _entropy(clusters) + _entropy(classes) - _entropy(clusters * len(classes) + classes)


def _entropy(symbols):
    shares = np.unique(symbols, return_counts=True)[1] / len(symbols)
    return -shares @ np.log2(shares)
