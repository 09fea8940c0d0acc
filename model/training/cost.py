"""Estimates of what our network costs, in memory and arithmetic."""

from ...core.config import Config, Model
from ...core.records import Machine

# Dense half-precision TFLOPS from the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "V100": 125, "Tesla T4": 65}


def _block_parameters(model: Model) -> int:
    attention = model.head_width * ((2 + model.attention_gate) * model.heads + 2 * model.kv_heads)
    return model.layers * model.hidden * (attention + 3 * model.ffn)


def state_bytes(model: Model) -> int:
    """Weights, gradients, two moments and a half-precision copy."""
    return 18 * (_block_parameters(model) + (2 - model.tie_embeddings) * model.hidden * (model.vocab_size or 0))


def activation_bytes_per_token(config: Config, machine: Machine) -> int:
    model, recomputes = config.model, machine.compile and machine.device == "cpu"
    values = 6 * model.hidden + 2 * model.ffn if recomputes else 18 * model.hidden + 5 * model.ffn
    block = values * (4 if machine.precision == "fp32" else 3)
    if model.attention_softcap:
        block += 12 * model.heads * machine.seq_len
    kept = 4 * model.hidden if config.hardware.activation_checkpointing else block
    logits = 12 * (model.vocab_size or 0) if model.factory else 0  # a user's network makes them all at once
    return block + (model.layers - 1) * kept + logits


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward. Attention counts in full, as is usual, though half of it is masked."""
    attention = 12 * model.layers * model.heads * model.head_width * seq_len
    return 6 * (_block_parameters(model) + model.hidden * (model.vocab_size or 0)) + attention


def utilisation(model: Model, machine: Machine, seq_len: int, tokens_per_second: float) -> float | None:
    peak = next((tflops for name, tflops in _PEAK_TFLOPS.items() if name in machine.device_name), None)
    if not peak or model.factory or machine.precision == "fp32":
        return None
    return round(tokens_per_second * flops_per_token(model, seq_len) / (peak * 1e12 * machine.processes), 4)
