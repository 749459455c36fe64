"""How a spawned process tells its parent's callback where the History is."""

import uuid

import torch

_BYTES = 4096


class SharedFolderName:
    """A line of text in shared memory. After `ddp_spawn` or a fork, Lightning tells callbacks nothing."""

    def __init__(self) -> None:
        self._shared = torch.zeros(_BYTES, dtype=torch.uint8, device="cpu").share_memory_()
        self._last = ""

    def post(self, folder: str) -> None:
        """Leave a folder's name for copies of this object in other processes."""
        self._last = f"{uuid.uuid4().hex}{folder}"
        self._shared.numpy()[:] = memoryview(self._last.encode().ljust(_BYTES, b"\0"))

    def collect(self) -> str | None:
        """The folder that another process has posted since the last call, if any."""
        text, last = self._shared.numpy().tobytes().rstrip(b"\0").decode(), self._last
        self._last = text
        return text[32:] if text != last else None
