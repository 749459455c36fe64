"""How much of a GPU's memory the geometry may take."""

import torch

from lightning_mi.geometry.distances import STRIP_CELLS


def has_room(device: torch.device, count: int, width: int) -> bool:
    """Whether two float64 copies of a layer and six strips fit in half of what training leaves free."""
    if device.type != "cuda":
        return True
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    needed = 8 * (2 * count * width + 6 * min(count * count, STRIP_CELLS))
    return 2 * needed <= torch.cuda.mem_get_info(device)[0] + idle
