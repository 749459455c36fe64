"""Images of digits: MNIST, or for a quick mode the 8×8 ones that scikit-learn ships."""

import torch
from sklearn.datasets import load_digits

from examples.szt import Rows
from lightning_mi.datasets import mnist


def digit_images(quick: bool) -> tuple[Rows, Rows]:
    """Training and test images (n, side, side) in [0, 1], with their labels."""
    if not quick:
        return Rows(*mnist()), Rows(*mnist(train=False))
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target)
    return Rows(images[:1400], labels[:1400]), Rows(images[1400:], labels[1400:])
