"""A causal, depthwise convolution over each position and the two before it. Allen-Zhu calls it a Canon layer.

It is written as a sum of shifted copies of the input, one for each tap of the kernel, so that a mask can keep a tap
from reading the document before. The weights start at zero, where the layer is the identity.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import KVCache

KERNEL = 3


def conv_mask(documents: Tensor) -> Tensor:
    """Says for each earlier tap, row and position whether the tap reads from that position's own document."""
    padded = F.pad(documents, (KERNEL - 1, 0))
    length = documents.shape[1]
    return torch.stack([padded[:, tap : tap + length] == documents for tap in range(KERNEL - 1)])[..., None]


class ShortConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # The taps lie end to end, oldest first. As one vector they go to AdamW, and FSDP shards them evenly.
        self.weight = nn.Parameter(torch.zeros(KERNEL * width))

    def forward(self, x: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        """Adds the convolution to `x`, which is [rows, positions, width]. Zeros come before the first position."""
        *earlier_taps, own_tap = self.weight.to(x.dtype).chunk(KERNEL)
        if cache is not None and self in cache.conv_inputs:
            padded = torch.cat([cache.conv_inputs[self], x], dim=1)
        else:
            padded = F.pad(x, (0, 0, KERNEL - 1, 0))
        if cache is not None:
            cache.conv_inputs[self] = padded[:, 1 - KERNEL :].clone()
        output = x * (1 + own_tap)
        for tap, weight in enumerate(earlier_taps):
            earlier = padded[:, tap : tap + x.shape[1]]
            if mask is not None:
                earlier = earlier * mask[tap]
            output = torch.addcmul(output, earlier, weight)
        return output
