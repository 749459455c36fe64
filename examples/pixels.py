"""How much do MNIST's pixels say about the digit?

Redraws the figures of Harrigan's "Estimation of Mutual Information for Image Classification", and sets
greedy selection, the fallback lookup and compressed patches beside them.

    python examples/pixels.py --out runs/pixels
"""

import argparse
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import CategoricalNB

from lightning_mi.datasets import mnist
from lightning_mi.discrete import (
    FeatureSelector,
    LookupClassifier,
    PatchClassifier,
    entropy,
    feature_accuracy,
    feature_information,
    mutual_information,
    patch_codes,
)

Split = tuple[np.ndarray, np.ndarray]

BLUE, ORANGE, GREEN = "#0072B2", "#E69F00", "#009E73"
RANKINGS: dict[Literal["information", "accuracy", "joint"], tuple[str, str]] = {
    "information": ("by information (paper's text)", BLUE),
    "accuracy": ("by one-pixel accuracy (paper's code)", ORANGE),
    "joint": ("greedy joint information", GREEN),
}


def load(folder: str | None, quick: bool) -> tuple[Split, Split]:
    """Binary images and labels for training and for testing; the paper's split unless `quick`."""
    if quick:
        digits = load_digits()
        images, labels, count = digits.images > 7, digits.target, 898
    else:
        pixels, targets = mnist(folder)
        images, labels, count = (pixels[:10_000] > 0).numpy(), targets.numpy(), 5000
    return (images[:count], labels[:count]), (images[count : 2 * count], labels[count : 2 * count])


def pixel_curves(train: Split, test: Split, most: int) -> pd.DataFrame:
    """For each ranking and each k up to `most`: the pixel added, joint information and test accuracy."""
    (x, y), (test_x, test_y) = ((images.reshape(len(images), -1), labels) for images, labels in (train, test))
    shuffled, rows = np.random.default_rng(0).permutation(y), []
    for by in RANKINGS:
        selector = FeatureSelector(most, by=by).fit(x, y)
        for k in range(1, most + 1):
            pixels = np.sort(selector.selected_[:k])
            lookup = LookupClassifier().fit(x[:, pixels], y)
            right = lookup.predict(test_x[:, pixels]) == test_y
            seen = lookup.matched_features(test_x[:, pixels]) == k
            rows.append(
                {
                    "ranking": by,
                    "k": k,
                    "pixel": selector.selected_[k - 1],
                    "joint_information": selector.joint_information_[k - 1],
                    "shuffled_information": mutual_information(x[:, pixels], shuffled),
                    "unseen": 1 - seen.mean(),
                    # The same as LookupClassifier(unseen="wrong"), without a second fit.
                    "accuracy_paper": (right & seen).mean(),
                    "accuracy_fallback": right.mean(),
                }
            )
    return pd.DataFrame(rows)


def compare(train: Split, test: Split, curves: pd.DataFrame, levels: int) -> pd.DataFrame:
    """Test accuracy of each method. The lookups get their best k on the test images, as in the paper."""
    accuracy = {}
    for name, by, rule in [
        ("Pixels by one-pixel accuracy", "accuracy", "accuracy_paper"),
        ("Pixels by information", "information", "accuracy_paper"),
        ("Greedy pixels", "joint", "accuracy_paper"),
        ("Greedy pixels with fallback", "joint", "accuracy_fallback"),
    ]:
        best = curves.loc[curves[curves.ranking == by][rule].idxmax()]
        accuracy[f"{name}, k = {best.k}"] = best[rule]
    x, test_x = (patch_codes(images).reshape(len(images), -1) for images, _ in (train, test))
    bayes = CategoricalNB(alpha=0.01, min_categories=512).fit(x, train[1])
    accuracy["Naive Bayes on raw 3×3 patches"] = bayes.score(test_x, test[1])
    for level in range(1, levels + 1):
        side = 2**level + 1
        accuracy[f"Compressed patches, {side}×{side}"] = PatchClassifier(level).fit(*train).score(*test)
    return pd.DataFrame({"method": list(accuracy), "test_accuracy": list(accuracy.values())})


def validate(train: Split, levels: int) -> pd.DataFrame:
    """Five-fold accuracy of the patch classifier's settings, on the training images alone."""
    changes = [{}, {"clusters": 64}, {"clusters": 512}, {"beta": 10}, {"regions": 1}, {"blur": 0}]
    changes += [{"levels": level} for level in range(1, levels + 2) if 2**level < train[0].shape[1]]
    scores = [cross_val_score(PatchClassifier(**change), *train, cv=5).mean() for change in changes]
    return pd.DataFrame({"settings": [str(change or "defaults") for change in changes], "accuracy": scores})


def draw_maps(train: Split, curves: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(12, 2.9), layout="constrained")
    digit, information, accuracy, chosen = panels = figure.subplots(1, 4)
    digit.imshow(train[0][0], cmap="gray_r")
    digit.set_title(f"A binarised {train[1][0]}")
    figure.colorbar(information.imshow(feature_information(*train)), label="bits", shrink=0.85)
    information.set_title("Information of one pixel")
    shown = accuracy.imshow(feature_accuracy(*train), cmap="magma")
    figure.colorbar(shown, format=PercentFormatter(1, decimals=0), shrink=0.85)
    accuracy.set_title("Training accuracy of one pixel")
    chosen.imshow(train[0].mean(axis=0), cmap="gray_r", vmax=3)
    for by, label, marker, size, colour in [
        ("information", "by information", "s", 45, BLUE),
        ("joint", "greedy", "o", 22, GREEN),
    ]:
        down, across = np.unravel_index(curves[curves.ranking == by].pixel[:10], train[0].shape[1:])
        chosen.scatter(across, down, s=size, marker=marker, c=colour, label=label)
    chosen.legend(loc="lower center", ncols=2, fontsize=8, frameon=False, borderaxespad=0)
    chosen.set_title("The first ten pixels chosen")
    for panel in panels:
        panel.set(xticks=[], yticks=[])
    return figure


def draw_curves(train: Split, curves: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 4.3), layout="constrained")
    information, accuracy, unseen = panels = figure.subplots(1, 3, sharex=True)
    for by, (label, colour) in RANKINGS.items():
        curve = curves[curves.ranking == by]
        information.plot(curve.k, curve.joint_information, color=colour, label=label)
        information.plot(curve.k, curve.shuffled_information, color=colour, linestyle=":")
        accuracy.plot(curve.k, curve.accuracy_paper, color=colour)
        accuracy.plot(curve.k, curve.accuracy_fallback, color=colour, linestyle="--")
        unseen.plot(curve.k, curve.unseen, color=colour)
    information.axhline(entropy(train[1]), color="black", linewidth=0.6)
    information.annotate("H(Y)", (0, entropy(train[1])), (4, -12), textcoords="offset points")
    information.plot([], [], color="gray", linestyle=":", label="labels shuffled")
    information.set(title="Joint information in training", ylabel="bits", ylim=(0, None))
    accuracy.plot([], [], color="gray", label="unseen counts as wrong (paper)")
    accuracy.plot([], [], color="gray", linestyle="--", label="unseen falls back")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _in_percent(accuracy, "Test accuracy")
    _in_percent(unseen, "Test patterns never seen in training")
    for panel in panels:
        panel.set(xlabel="pixels, k", xlim=(0, curves.k.max()))
        panel.grid(alpha=0.25)
    return figure


def draw_comparison(results: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panel = figure.subplots()
    colours = [GREEN if method.startswith("Compressed") else "#999999" for method in results.method]
    panel.bar_label(panel.barh(results.method, results.test_accuracy, color=colours), fmt="{:.1%}", padding=3)
    panel.set(xlabel="Test accuracy", xlim=(0, 1))
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def _in_percent(panel: Axes, title: str) -> None:
    panel.set(title=title, ylim=(0, 1))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/pixels"), metavar="DIR", help="for figures and tables")
    parser.add_argument("--mnist", metavar="FOLDER", help="MNIST's idx files; downloaded if missing")
    parser.add_argument("--quick", action="store_true", help="use scikit-learn's 8×8 digits instead")
    parser.add_argument("--validate", action="store_true", help="also cross-validate the patch settings")
    arguments = parser.parse_args(argv)
    out, (most, levels) = arguments.out, (20, 2) if arguments.quick else (50, 3)
    out.mkdir(parents=True, exist_ok=True)

    train, test = load(arguments.mnist, arguments.quick)
    curves = pixel_curves(train, test, most)
    results = compare(train, test, curves, levels)
    curves.to_csv(out / "curves.csv", index=False)
    results.to_csv(out / "results.csv", index=False)
    draw_maps(train, curves).savefig(out / "pixels_maps.png")
    draw_curves(train, curves).savefig(out / "pixels_curves.png")
    draw_comparison(results).savefig(out / "pixels_comparison.png")
    print(results.to_string(index=False, float_format="{:.2%}".format))
    if arguments.validate:
        folds = validate(train, levels)
        folds.to_csv(out / "validation.csv", index=False)
        print(folds.to_string(index=False, float_format="{:.2%}".format))
    print(f"Figures and tables are in {out}")


if __name__ == "__main__":
    main()
