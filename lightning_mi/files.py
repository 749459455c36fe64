"""Writing into a run's folder, which may be local or any fsspec address, as Lightning's loggers allow."""

import os
import posixpath

import fsspec

Folder = str | os.PathLike[str]


def locate(folder: Folder, *names: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of `folder`, and the path of `names` inside it."""
    system, root = fsspec.core.url_to_fs(os.fspath(folder))
    return system, posixpath.join(root, *names)


def read(folder: Folder, name: str) -> bytes | None:
    """A file's content, or None if there is no such file."""
    system, path = locate(folder, name)
    return system.cat_file(path) if system.isfile(path) else None


def write(folder: Folder, name: str, content: bytes) -> None:
    """Replace a file in one step, so that a kill or a full disk leaves the old one or the new one."""
    system, path = locate(folder, name)
    system.makedirs(posixpath.dirname(path), exist_ok=True)
    draft = f"{path}.draft"
    try:
        system.pipe_file(draft, content)
        system.mv(draft, path)
    except OSError:
        if system.exists(draft):
            system.rm(draft)
        raise


def append(folder: Folder, name: str, content: bytes) -> None:
    """Add to a file's end in one write."""
    system, path = locate(folder, name)
    with system.open(path, "ab") as file:
        file.write(content)
