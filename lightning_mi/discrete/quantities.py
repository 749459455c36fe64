"""Entropy and information of discrete samples."""

from typing import Any

from lightning_mi.discrete.corrections import Alphabet, Correction, Method
from lightning_mi.discrete.symbols import to_codes


def entropy(
    x: Any,
    *,
    base: float = 2,
    correction: Correction | None = None,
    smoothing: float = 0.0,
    alphabet: Alphabet | None = None,
) -> float:
    """H(X) = −Σ p(x) log p(x), in bits by default.

    Args:
        x: n samples, as a list, string, array, Series, DataFrame or tensor. With shape (n,) each entry is
            a symbol; with (n, ...) each whole row is one. Fractional and missing values are refused.
        base: Of the logarithm: 2 for bits, `math.e` for nats.
        correction: None for plug-in frequencies. "miller_madow" adds (K − 1) / 2n nats for K symbols seen.
            "chao_shen" is −Σ q log q / (1 − (1 − q)ⁿ) with q = p · (1 − singletons / n). A quantity made
            of several entropies has each corrected, and so may fall below 0.
        smoothing: A pseudo-count added to every cell of the variables' joint table.
        alphabet: For `smoothing`, how many symbols are possible: one number, or one for each variable in
            the order of the arguments. None means those seen.

    >>> round(entropy([0, 0, 1, 1, 2]), 6)
    1.521928
    >>> entropy([["a", 1], ["a", 2], ["b", 1], ["b", 2]])
    2.0
    """
    method = Method(base, correction, smoothing, alphabet)
    return method.combine(to_codes(x=x), {(0,): 1})


def joint_entropy(
    x: Any,
    y: Any,
    *,
    base: float = 2,
    correction: Correction | None = None,
    smoothing: float = 0.0,
    alphabet: Alphabet | None = None,
) -> float:
    """H(X, Y) = −Σ p(x, y) log p(x, y), in bits by default. Inputs and options are as for `entropy`.

    >>> joint_entropy("aabb", [0, 1, 0, 1])
    2.0
    """
    method = Method(base, correction, smoothing, alphabet)
    return method.combine(to_codes(x=x, y=y), {(0, 1): 1})


def conditional_entropy(
    x: Any,
    given: Any,
    *,
    base: float = 2,
    correction: Correction | None = None,
    smoothing: float = 0.0,
    alphabet: Alphabet | None = None,
) -> float:
    """H(X | Z) = H(X, Z) − H(Z) for Z = `given`, in bits by default. Inputs and options are as for `entropy`.

    >>> conditional_entropy([0, 1, 2, 3], given="aabb")
    1.0
    """
    method = Method(base, correction, smoothing, alphabet)
    return method.combine(to_codes(x=x, given=given), {(0, 1): 1, (1,): -1})


def mutual_information(
    x: Any,
    y: Any,
    *,
    base: float = 2,
    correction: Correction | None = None,
    smoothing: float = 0.0,
    alphabet: Alphabet | None = None,
) -> float:
    """I(X; Y) = H(X) + H(Y) − H(X, Y), in bits by default. Inputs and options are as for `entropy`.

    >>> mutual_information([0, 0, 1, 1], ["cat", "cat", "dog", "dog"])
    1.0
    """
    method = Method(base, correction, smoothing, alphabet)
    return method.combine(to_codes(x=x, y=y), {(0,): 1, (1,): 1, (0, 1): -1})


def conditional_mutual_information(
    x: Any,
    y: Any,
    given: Any,
    *,
    base: float = 2,
    correction: Correction | None = None,
    smoothing: float = 0.0,
    alphabet: Alphabet | None = None,
) -> float:
    """I(X; Y | Z) = H(X, Z) + H(Y, Z) − H(X, Y, Z) − H(Z) for Z = `given`, in bits by default.

    Inputs and options are as for `entropy`.

    >>> conditional_mutual_information([0, 0, 1, 1], [0, 1, 0, 1], given=[0, 1, 1, 0])
    1.0
    """
    method = Method(base, correction, smoothing, alphabet)
    return method.combine(to_codes(x=x, y=y, given=given), {(0, 2): 1, (1, 2): 1, (0, 1, 2): -1, (2,): -1})
