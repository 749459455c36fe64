"""The original bottleneck (Tishby, Pereira and Bialek): a local minimum of I(X;T) − β·I(T;Y)."""

import numpy as np

from lightning_mi.discrete.bottleneck.joint import pool
from lightning_mi.discrete.counting import row_codes

# Stands for log 0 without making 0 · log 0 a NaN.
_TINY = 1e-300
_PATIENCE = 50


def soft_encoder(
    table: np.ndarray, clusters: np.ndarray, beta: float, tol: float, max_iter: int
) -> tuple[np.ndarray, int, bool]:
    """Iterate q(t|x) ∝ q(t) exp(−β·KL(p(y|x) ‖ q(y|t))) from the (K, |Y|) table `clusters` of q(t, y).

    Plain iteration crawls near a critical β, so every two steps are extrapolated (SQUAREM, by Varadhan
    and Roland), and the jump is kept only if it lowers the objective.

    Returns:
        The (m, K′) encoder, the number of rounds, and whether it settled to within `tol`.
    """
    mass = table.sum(axis=1)
    conditional = table / mass[:, None]

    def step(clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The next q(t, y), the encoder that gives it, and the objective in nats over β, up to a constant."""
        logs = np.log(np.maximum(clusters, _TINY))
        log_sizes = np.log(np.maximum(clusters, _TINY).sum(axis=1))
        encoder = conditional @ (logs - log_sizes[:, None]).T
        # Relative to each row's best cluster, so that no β can underflow a whole row.
        best = encoder.max(axis=1)
        encoder -= best[:, None]
        encoder *= beta
        encoder += log_sizes
        top = encoder.max(axis=1)
        encoder -= top[:, None]
        np.exp(encoder, out=encoder)
        sums = encoder.sum(axis=1)
        encoder /= sums[:, None]
        return encoder.T @ table, encoder, -float(mass @ (best + (top + np.log(sums)) / beta))

    longest, earlier = 4.0, np.inf
    for rounds in range(1, max_iter + 1):
        clusters = _merge_twins(clusters, beta)
        once, encoder, objective = step(clusters)
        settled = np.abs(once - clusters).sum() < tol
        # Two nearly equal clusters can trade weight for ever along a floor that is as good as flat.
        if rounds % _PATIENCE == 0:
            settled |= (earlier - objective) * beta / np.log(2) < tol
            earlier = objective
        if settled:
            return encoder[:, once.any(axis=1)], rounds, True
        twice, _, objective = step(once)
        jump, at_limit = _extrapolate(clusters, once, twice, longest)
        landed, _, jump_objective = step(jump)
        if jump_objective <= objective:
            clusters, longest = landed, longest * (2 if at_limit else 1)
        else:
            clusters, longest = twice, max(longest / 4, 2)
    return encoder[:, once.any(axis=1)], max_iter, False


def _extrapolate(start: np.ndarray, once: np.ndarray, twice: np.ndarray, longest: float) -> tuple[np.ndarray, bool]:
    """In square roots, which keep every probability positive."""
    start, once, twice = np.sqrt(start), np.sqrt(once), np.sqrt(twice)
    speed, bend = once - start, twice - 2 * once + start
    length = np.clip(np.linalg.norm(speed) / (np.linalg.norm(bend) + _TINY), 1, longest)
    jump = (start + 2 * length * speed + length**2 * bend) ** 2
    return jump / jump.sum(), length == longest


def _merge_twins(clusters: np.ndarray, beta: float) -> np.ndarray:
    """Drop emptied clusters, and join those whose q(y|t) are too close for this β to tell apart."""
    clusters = clusters[clusters.sum(axis=1) > 1e-200]
    decoder = clusters / clusters.sum(axis=1, keepdims=True)
    twins = row_codes(np.round(np.sqrt(decoder) * min(300 * beta, 1e15)))
    return clusters if twins[-1] == len(twins) - 1 else pool(clusters, twins)
