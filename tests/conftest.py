import os

import pytest
import torch
from sklearn.datasets import load_digits

# Test workers run side by side, and one thread keeps floating-point sums in one order.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def mnist_folder():
    folder = os.environ.get("MNIST_DIR")
    if not folder or not os.path.isdir(folder):
        pytest.skip("set MNIST_DIR to a folder with the MNIST files")
    return folder


@pytest.fixture(scope="session")
def digits():
    """scikit-learn's 1,797 digits: float32 (n, 64) in [0, 1], and int64 labels."""
    inputs, labels = load_digits(return_X_y=True)
    return torch.tensor(inputs / 16, dtype=torch.float32), torch.tensor(labels)
