"""Every estimator against known answers: `python -m benchmarks.scoreboard [--quick] [--csv FILE]`."""

import argparse
import itertools
from functools import partial

import numpy as np
import pandas as pd
from tqdm import tqdm

import lightning_mi as mi
from benchmarks.tasks import TASKS, VIEWS, truths
from benchmarks.timing import seconds, use_one_thread

ESTIMATORS = [
    *mi.default_estimators(),
    mi.DBSCANEstimator("percentile", name="dbscan percentile"),
    mi.DBSCANLocalEstimator(),
    mi.BinningEstimator(adaptive=True, name="binning adaptive"),
    mi.NoisyChannelEstimator(draws=2048),
    mi.MatrixEntropyEstimator(),
]


def score(sizes: list[int], seeds: int, views: list[str]) -> pd.DataFrame:
    """A row for each estimate that has a true value, with its error in bits."""
    rows = []
    for count, name, view, seed in tqdm(list(itertools.product(sizes, TASKS, views, range(seeds))), disable=None):
        task, rng = TASKS[name], np.random.default_rng([count, seed])
        t, y = task.sample(count, rng)
        t = VIEWS[view](t, task, rng).astype(np.float32)
        # The kernel has an I(T;Y) only at a given σ, so it is given the default one.
        bounds = mi.KernelEstimator(mi.Layer(t).geometry.scale / 4, name="kernel bounds")
        # Time that grows as n³ keeps the last two from the largest size.
        for estimator, values in mi.measure(
            t, y, [bounds, *(ESTIMATORS if count <= 2048 else ESTIMATORS[:-2])]
        ).items():
            for quantity, truth in truths(task, view).items():
                if truth is not None and quantity in values and (estimator, quantity) != (bounds.name, "i_xt"):
                    error, marked = values[quantity] - truth, values["saturated"]
                    rows.append((count, task.family, name, view, seed, estimator, quantity, error, marked))
    return pd.DataFrame(
        rows, columns=["n", "family", "task", "view", "seed", "estimator", "quantity", "error", "marked"]
    )


def times(count: int) -> pd.DataFrame:
    """Milliseconds for each estimator alone, geometry included."""
    task, rng, table = TASKS["10 Gaussians"], np.random.default_rng(0), {}
    t, y = task.sample(count, rng)
    for view in "as drawn", "rotated into 1,024":
        layer = VIEWS[view](t, task, rng).astype(np.float32)
        table[view] = {one.name: 1000 * seconds(partial(mi.measure, layer, y, one), 0.1) for one in ESTIMATORS}
    return pd.DataFrame(table)


def tables(scores: pd.DataFrame, count: int) -> dict[str, pd.DataFrame]:
    """Mean errors at `count` samples by family and by view, and errors and spreads by n."""
    found = {}
    for quantity, rows in scores.groupby("quantity"):
        usual = rows[rows.n == count]
        for column in "family", "view":
            table = usual.pivot_table("error", "estimator", column, sort=False)
            found[f"{quantity}: mean error by {column}, n = {count:,}"] = table
        cases = rows.groupby(["estimator", "n", "task", "view"], sort=False).error.agg(["mean", "std"])
        by_size = cases.assign(size=cases["mean"].abs()).groupby(["estimator", "n"], sort=False)
        summary = by_size.agg(error=("size", "mean"), worst=("size", "max"), spread=("std", "mean"))
        summary["marked"] = rows.groupby(["estimator", "n"]).marked.mean()
        found[f"{quantity}: absolute error, spread over seeds, and share marked as saturated"] = summary.unstack()
    decoder = scores.query("estimator == 'decoder' and n == @count")
    found[f"decoder: mean error by task, n = {count:,}"] = decoder.pivot_table("error", "task", "view", sort=False)
    return found


def main(argv: list[str] | None = None) -> None:
    """Print the tables."""
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--quick", action="store_true", help="one small size, two seeds and two views")
    options.add_argument("--csv", help="also write every estimate's error to this file")
    arguments = options.parse_args(argv)
    use_one_thread()
    sizes, usual = ([128], 128) if arguments.quick else ([512, 2048, 4096], 2048)
    views = list(VIEWS)[: 2 if arguments.quick else None]
    scores = score(sizes, 2 if arguments.quick else 3, views)
    if arguments.csv:
        scores.to_csv(arguments.csv, index=False)
    for title, table in (tables(scores, usual) | {f"Milliseconds at n = {usual:,}": times(usual)}).items():
        print(f"\n{title}\n{table.round(3).to_string()}")


if __name__ == "__main__":
    main()
