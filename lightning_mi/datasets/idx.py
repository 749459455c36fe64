"""MNIST (LeCun, Cortes and Burges), from its four idx files."""

import gzip
import hashlib
import os
import zlib
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlretrieve

import numpy as np
import torch
from tqdm import tqdm

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"

# Sums of the unzipped files, because mirrors zip them differently.
_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
_MOST_BYTES = 48_000_000


def mnist(
    folder: str | os.PathLike[str] | None = None, train: bool = True, *, mirror: str = MIRROR
) -> tuple[torch.Tensor, torch.Tensor]:
    """MNIST's images as float32 (n, 28, 28), pixels / 255, and its int64 labels.

    Args:
        folder: Where the idx files are, zipped or not; missing ones are downloaded into it. None means
            `$MNIST_DIR`, or else `~/.cache/lightning_mi/mnist`.
        train: The 60,000 training images, or the 10,000 test images.
        mirror: The address under which the zipped files are served.

    Raises:
        ValueError: A file is cut off or is not MNIST's. A download that is so is not kept.
        OSError: A file is missing and cannot be downloaded.
    """
    root = Path(folder or os.environ.get("MNIST_DIR") or "~/.cache/lightning_mi/mnist").expanduser()
    part = "train" if train else "t10k"
    pixels = np.frombuffer(_content(root, f"{part}-images-idx3-ubyte", mirror), np.uint8, offset=16)
    labels = np.frombuffer(_content(root, f"{part}-labels-idx1-ubyte", mirror), np.uint8, offset=8)
    images = torch.from_numpy(pixels.astype(np.float32)).view(-1, 28, 28).div_(255)
    return images, torch.from_numpy(labels.astype(np.int64))


def _content(root: Path, name: str, mirror: str) -> bytes:
    zipped = root / f"{name}.gz"
    for path in (root / name, zipped):
        if path.is_file():
            return _verified(path, str(path), "Delete it, and it will be downloaded again.")
    url = f"{mirror.rstrip('/')}/{zipped.name}"
    fix = f"Try again, pass another mirror=, or put the file in {root}."
    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=root) as scratch:
        draft = Path(scratch, zipped.name)
        try:
            _download(url, draft)
        except (OSError, HTTPException) as error:
            raise OSError(f"Could not download {url}: {error}. {fix}") from error
        content = _verified(draft, url, fix)
        draft.replace(zipped)
    return content


def _download(url: str, path: Path) -> None:
    with tqdm(desc=path.name, unit="B", unit_scale=True) as bar:

        def advance(blocks: int, block_size: int, total: int) -> None:
            bar.total = max(total, 0)
            bar.update(min(blocks * block_size, bar.total or _MOST_BYTES) - bar.n)

        urlretrieve(url, path, advance)


def _verified(path: Path, source: str, fix: str) -> bytes:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(_MOST_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{source} is cut off or is not a gzip file ({error}). {fix}") from error
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != _MD5[path.stem]:
        raise ValueError(f"{source} has the wrong checksum: it is cut off or is not MNIST's file. {fix}")
    return content
