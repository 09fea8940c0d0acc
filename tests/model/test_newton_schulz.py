import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from milepost.model.training.muon import orthogonalise

SPECTRA = {
    "flat": lambda rank: rank**0,
    "steep": lambda rank: rank**-2,
    "rank one": lambda rank: 1.0 * (rank == 1),
    "one spike": lambda rank: torch.where(rank == 1, 1, 1e-3),
    "zero": lambda rank: 0 * rank,
}


def after_five_rounds(values):
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalising_keeps_directions_and_levels_singular_values(shape, dtype):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ orthogonalise(matrices.to(dtype)).float() @ right.mT
    torch.testing.assert_close(in_their_basis, torch.eye(16).expand(3, -1, -1), atol=0.35, rtol=0)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(24, 24), (24, 64), (257, 257), (700, 386)])
def test_fp32_gives_the_quintic_of_each_singular_value(shape, spectrum):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, *shape, dtype=torch.float64), full_matrices=False)
    values = SPECTRA[spectrum](torch.arange(1, min(shape) + 1, dtype=torch.float64))
    error = orthogonalise((left * values @ right).float()) - left * after_five_rounds(values) @ right
    assert torch.linalg.matrix_norm(error, 2).max() < 2e-4


@pytest.mark.parametrize(("shape", "most"), [((512, 512), 0.75), ((128, 384), 0.75), ((1536, 512), 0.55)])
def test_fp32_takes_less_arithmetic_than_five_plain_rounds(shape, most):
    short, long = sorted(shape)
    with FlopCounterMode(display=False) as counter:
        orthogonalise(torch.ones(1, *shape))
    assert 0 < counter.get_total_flops() <= most * 5 * (4 * long + 2 * short) * short**2
