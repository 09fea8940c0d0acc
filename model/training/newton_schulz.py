"""The Newton-Schulz iteration, which keeps a matrix's singular vectors and brings its singular values close to 1."""

import torch
from torch import Tensor

# Keller Jordan's quintic. A round takes X to (A + B G + C G²) X, where G is the Gram matrix X Xᵀ.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
# Rounding errors in G grow with each round, so it is made afresh from X after the second.
_STRETCHES = (2, 3)
_LEAST_BAND_ROWS, _MOST_BANDS = 128, 4


def orthogonalise(matrices: Tensor) -> Tensor:
    """Takes and returns [count, rows, columns]. It works on the smaller side."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    # bf16 has too few digits to carry G from one round to the next, and a TPU multiplies in nothing finer.
    if x.dtype == torch.bfloat16 or x.is_xla:
        for _ in range(_ROUNDS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    else:
        # Carrying G takes less arithmetic only for a matrix that is more than half as wide again as it is high.
        for rounds in _STRETCHES if x.shape[2] > 1.5 * x.shape[1] else (1,) * _ROUNDS:
            x = _factor_of(rounds, _symmetric_product(x, x.mT)) @ x
    return x.mT if tall else x


def _factor_of(rounds: int, gram: Tensor) -> Tensor:
    """Returns the square matrix that does the work of several rounds. It is found from G alone, which is small."""
    factor = _symmetric_product(gram, gram).mul_(_C).add_(gram, alpha=_B)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    if rounds == 1:
        return factor
    next_gram = _symmetric_product(factor, _symmetric_product(gram, factor))
    return _symmetric_product(_factor_of(rounds - 1, next_gram), factor)


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, which must be symmetric. A CPU works out bands of the upper half, and mirrors them."""
    size = left.shape[1]
    if not left.is_cpu or (bands := min(size // _LEAST_BAND_ROWS, _MOST_BANDS)) < 2:
        return left @ right
    product, height = left.new_empty(len(left), size, size), -(-size // bands)
    for first in range(0, size, height):
        stop = first + height
        product[:, first:stop, first:] = band = left[:, first:stop] @ right[:, :, first:]
        product[:, stop:, first:stop] = band[:, :, height:].mT
    return product
