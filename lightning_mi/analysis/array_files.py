"""Reading .npy, .npz and .safetensors files, without ever unpickling."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from lightning_mi.history.locating import natural_order

SUFFIXES = (".npy", ".npz", ".safetensors")
_UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


@dataclass(frozen=True)
class StoredArray:
    """An array known from its header. `key` is None in a .npy file."""

    path: Path
    key: str | None
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"{self.key!r} in {self.path}"

    def load(self, row: int | None = None) -> Any:
        """All of it or one row: a NumPy array, or a tensor from safetensors, whose bfloat16 NumPy lacks."""
        with _reading(self.path):
            if self.key is None:
                array = np.lib.format.open_memmap(self.path, "r")
                return array if row is None else array[row]
            if self.path.suffix.lower() == ".npz":
                return self._unzip() if row is None else self._unzipped[row]
            with safetensors.safe_open(self.path, "pt") as tensors:
                return tensors.get_tensor(self.key) if row is None else tensors.get_slice(self.key)[row]

    def _unzip(self) -> np.ndarray:
        with np.load(self.path, allow_pickle=False) as archive:
            return archive[self.key]

    @cached_property
    def _unzipped(self) -> np.ndarray:
        # An archive gives an array only whole, so it is kept for the rows to come.
        return self._unzip()


def list_arrays(path: Path) -> list[StoredArray]:
    """A file's arrays: as they were saved, or by name in safetensors, which keeps no order."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not a .npy, .npz or .safetensors file. Save the arrays with numpy.savez.")
    with _reading(path):
        if suffix == ".npy":
            return [StoredArray(path, None, np.lib.format.open_memmap(path, "r").shape)]
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return [StoredArray(path, n.removesuffix(".npy"), _shape(archive, n)) for n in archive.namelist()]
        with safetensors.safe_open(path, "pt") as tensors:
            keys = sorted(tensors.keys(), key=natural_order)
            return [StoredArray(path, key, tuple(tensors.get_slice(key).get_shape())) for key in keys]


def _shape(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    with archive.open(name) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)[0]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_UNREADABLE, safetensors.SafetensorError) as error:
        if "object" in str(error).lower():
            raise ValueError(
                f"{path} holds pickled Python objects, which are never loaded. Save plain arrays, with "
                "numpy.savez(file, layer=array, labels=np.asarray(labels, str))."
            ) from None
        raise ValueError(f"{path} is cut off or is not a {path.suffix} file ({error}). Save it again.") from None
