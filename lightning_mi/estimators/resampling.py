"""Error bars by subsampling, and the baseline of shuffled labels."""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.special import stdtrit

from lightning_mi.estimators.layer import Layer
from lightning_mi.history import Value

Values = Mapping[tuple[str, str], Value]


def intervals(layer: Layer, values: Values, estimate: Callable[[Layer], Values], count: int) -> Values:
    """`{quantity}_low` and `{quantity}_high`: a 95% interval for another probe of the same size.

    Halves drawn without replacement vary about their mean as much as whole probes vary about theirs
    (1/m − 1/n = 1/n at m = n/2). Only that spread is used, since many quantities shift with n. A
    bootstrap would not do, because its duplicates read as clusters.
    """
    if len(layer) < 4:
        raise ValueError(f"Error bars need at least 4 samples, not {len(layer)}. StepEnded subsamples= out.")
    generator, order = np.random.default_rng(0), layer.canonical_order()
    halves = [estimate(layer.subset(generator.permutation(order)[: len(layer) // 2])) for _ in range(count)]
    bounds = {}
    for (name, quantity), (value, saturated) in values.items():
        seen = [half[name, quantity].value for half in halves if (name, quantity) in half]
        if len(seen) > 1:
            reach = float(stdtrit(len(seen) - 1, 0.975) * np.std(seen, ddof=1))
            bounds[name, f"{quantity}_low"] = Value(value - reach, saturated)
            bounds[name, f"{quantity}_high"] = Value(value + reach, saturated)
    return bounds


def shuffled_baselines(layer: Layer, values: Values, estimate: Callable[[Layer], Values], count: int) -> Values:
    """`i_ty_shuffled`: the mean `i_ty` over `count` shuffles of the labels, on the same geometry."""
    if layer.y is None:
        return {}
    generator = np.random.default_rng(0)
    shuffles = [estimate(layer.shuffled(generator)) for _ in range(count)]
    return {
        (key[0], "i_ty_shuffled"): Value(float(np.mean([s[key].value for s in shuffles])), value.saturated)
        for key, value in values.items()
        if key[1] == "i_ty" and all(key in shuffle for shuffle in shuffles)
    }
