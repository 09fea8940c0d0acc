"""One peer's steps for speed.py. It prints the seconds of each, and needs no Milepost in its environment.

`tuned` is fused AdamW, and on a CPU the allocator settings that Milepost uses.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Trainable = tuple[nn.Module, Callable[[Tensor], Tensor]]
"""A network, and its loss on rows of ids."""


def keep_freed_memory() -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(-4, 0)  # M_MMAP_MAX
    mallopt(-1, -1)  # M_TRIM_THRESHOLD


def llama(model: dict[str, Any], seq_len: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=model["vocab_size"],
        hidden_size=model["hidden"],
        intermediate_size=model["ffn"],
        num_hidden_layers=model["layers"],
        num_attention_heads=model["heads"],
        num_key_value_heads=model["kv_heads"],
        tie_word_embeddings=model["tie_embeddings"],
        max_position_embeddings=seq_len,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(DEVICE).train()


def transformers(model: dict[str, Any], seq_len: int) -> Trainable:
    network = llama(model, seq_len)
    return network, lambda rows: network(input_ids=rows[:, :-1], labels=rows[:, :-1]).loss


def litgpt(model: dict[str, Any], seq_len: int) -> Trainable:
    """The network and loss of `litgpt pretrain`."""
    package, loss = import_module("litgpt"), import_module("litgpt.utils").chunked_cross_entropy
    config = package.Config(
        block_size=seq_len,
        vocab_size=model["vocab_size"],
        padded_vocab_size=model["vocab_size"],
        n_layer=model["layers"],
        n_head=model["heads"],
        n_query_groups=model["kv_heads"],
        n_embd=model["hidden"],
        intermediate_size=model["ffn"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    network = package.GPT(config).to(DEVICE)
    network.apply(network._init_weights)
    if model["tie_embeddings"]:
        network.transformer.wte.weight = network.lm_head.weight
    return network, lambda rows: loss(network(rows[:, :-1]), rows[:, 1:])


def timed(step: Callable[[], object], count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds


def products_alone(model: dict[str, Any], rows: int, seq_len: int, precision: str, steps: int) -> list[float]:
    """The time that a step's arithmetic would take at the rate of large matrix products. Masked attention is free."""
    hidden, kv_width = model["hidden"], model["hidden"] // model["heads"] * model["kv_heads"]
    block = hidden * (2 * hidden + 2 * kv_width + 3 * model["ffn"] + seq_len)
    operations = 6 * rows * seq_len * (model["layers"] * block + hidden * model["vocab_size"])
    size = 8192 if DEVICE == "cuda" else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    return [min(timed(lambda: matrix @ matrix, 3)) * operations / (2 * size**3) for _ in range(steps)]


def by_operator(step: Callable[[], object], count: int) -> dict[str, float]:
    """The seconds that each operator takes on the CPU in a step, without those that it calls."""
    timed(step, 2)
    with torch.profiler.profile() as profile:
        timed(step, count)
    return {each.key: each.self_cpu_time_total / 1e6 / count for each in profile.key_averages()}


def run(model: dict[str, Any], rows: int, seq_len: int, steps: int, precision: str, options: list[str]) -> Any:
    if "tuned" in options and DEVICE == "cpu":
        keep_freed_memory()
    if "products" in options:
        return products_alone(model, rows, seq_len, precision, steps)
    network, loss_of = (litgpt if "litgpt" in options else transformers)(model, seq_len)
    loss_of = torch.compile(loss_of) if "compiled" in options else loss_of
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-4, fused="tuned" in options or None)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
            loss = loss_of(torch.randint(model["vocab_size"], (rows, seq_len + 1), device=DEVICE))
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return (by_operator if "profiled" in options else timed)(step, steps)


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
