"""Shwartz-Ziv and Tishby's task: a rule on the twelve vertices of an icosahedron."""

import torch

_EDGES = (
    "1-0 2-1 3-0 3-1 3-2 4-1 4-2 5-0 6-4 6-5 7-5 7-6 8-2 8-3 8-7 9-2 9-4 9-6 9-7 9-8 "
    "10-0 10-3 10-5 10-7 10-8 11-0 11-1 11-4 11-5 11-6"
)
_OPPOSITES = "0-9 1-7 2-5 3-6 4-10 8-11"


def szt() -> tuple[torch.Tensor, torch.Tensor]:
    """All 4,096 twelve-bit patterns in counting order as float32 (4096, 12), and their int64 labels.

    The label depends on how many vertices are on, and on how many edges and opposite pairs have both
    ends on. It equals the authors' file.

    >>> inputs, labels = szt()
    >>> tuple(inputs.shape), int(labels.sum())
    ((4096, 12), 2118)
    """
    bits = (torch.arange(4096)[:, None] >> torch.arange(11, -1, -1)) & 1
    on, edges, opposites = bits.sum(1), _both_on(bits, _EDGES), _both_on(bits, _OPPOSITES)
    labels = (
        (on >= 8)
        | ((on == 7) & ~((edges == 8) & (opposites == 2)))
        | ((on == 6) & ((edges >= 7) | ((edges == 6) & (opposites == 0))))
        | ((on == 5) & (edges == 7) & (opposites == 0))
    )
    return bits.float(), labels.long()


def _both_on(bits: torch.Tensor, pairs: str) -> torch.Tensor:
    ends = torch.tensor([[int(vertex) for vertex in pair.split("-")] for pair in pairs.split()])
    return bits[:, ends].prod(2).sum(1)
