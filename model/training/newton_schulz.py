"""The Newton-Schulz iteration, with which Muon orthogonalises its updates.

It keeps a matrix's singular vectors and brings its singular values close to 1, using only matrix products. In bf16 it
runs in its usual form. In fp32 a wide matrix takes less arithmetic if several rounds are done on its small Gram matrix
alone, at the price of rounding errors that grow with each such round.
"""

import math

import torch
from torch import Tensor

# Keller Jordan's quintic. A round takes X to (A + B G + C G²) X, where G is the Gram matrix X Xᵀ.
_A = 3.4445
_B = -4.7750
_C = 2.0315
_ROUNDS = 5
# Keeps a matrix of zeros from being divided by zero.
_SMALLEST_NORM = 1e-7

# The rounds that are done on each G. Its rounding errors grow, so it is computed afresh from X after the second round.
_ROUNDS_PER_GRAM = (2, 3)
# Working on G alone takes less arithmetic only if the columns outnumber the rows by more than this factor.
_WIDE_RATIO = 1.5

# More bands skip more of a symmetric product's lower half, but each is a smaller and less efficient product.
_FEWEST_BAND_ROWS = 128
_MOST_BANDS = 4


def orthogonalise(matrices: Tensor) -> Tensor:
    """Takes and returns a tensor of shape [count, rows, columns]."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # G is then the smaller of the two Gram matrices.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM)
    # bf16 has too few digits to carry G from one round to the next, and a TPU multiplies in nothing finer.
    if x.dtype == torch.bfloat16 or x.is_xla:
        for _ in range(_ROUNDS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    else:
        is_wide = x.shape[2] > _WIDE_RATIO * x.shape[1]
        rounds_per_gram = _ROUNDS_PER_GRAM if is_wide else (1,) * _ROUNDS
        for rounds in rounds_per_gram:
            x = _factor_of(rounds, _symmetric_product(x, x.mT)) @ x
    return x.mT if is_tall else x


def _factor_of(rounds: int, gram: Tensor) -> Tensor:
    """Returns the square matrix F for which F X is the result of `rounds` rounds. It needs only X's Gram matrix."""
    factor = _symmetric_product(gram, gram).mul_(_C).add_(gram, alpha=_B)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    if rounds == 1:
        return factor
    next_gram = _symmetric_product(factor, _symmetric_product(gram, factor))  # The Gram matrix of F X is F G F.
    return _symmetric_product(_factor_of(rounds - 1, next_gram), factor)


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, which must be symmetric.

    A CPU computes bands of rows from the diagonal rightwards, and mirrors them into the lower half.
    """
    size = left.shape[1]
    bands = min(size // _FEWEST_BAND_ROWS, _MOST_BANDS)
    if not left.is_cpu or bands < 2:
        return left @ right
    product = left.new_empty(len(left), size, size)
    height = math.ceil(size / bands)
    for first in range(0, size, height):
        stop = first + height
        band = left[:, first:stop] @ right[:, :, first:]
        product[:, first:stop, first:] = band
        product[:, stop:, first:stop] = band[:, :, height:].mT
    return product
