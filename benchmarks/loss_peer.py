"""The baseline of loss.py: transformers' Llama with AdamW and a cosine schedule. It prints its validation loss."""

import json
import sys
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from speed_peers import DEVICE, llama
from transformers import get_cosine_schedule_with_warmup


def rows_of(path: str, seq_len: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs and the targets of rows that score each token once."""
    ids = torch.from_numpy(np.load(path).astype(np.int64)).to(DEVICE)
    padding = (0, -(len(ids) - 1) % seq_len)
    return F.pad(ids[:-1], padding).view(-1, seq_len), F.pad(ids[1:], padding, value=-100).view(-1, seq_len)


def train(
    folder: str, model: dict[str, Any], seq_len: int, lr: float, batch_tokens: int, tokens: int, seed: int, threads: Any
) -> float:
    torch.set_num_threads(threads or torch.get_num_threads())
    torch.manual_seed(seed)
    network, steps, rows = llama(model, seq_len), -(-tokens // batch_tokens), batch_tokens // seq_len
    groups = [
        {"params": [weight for weight in network.parameters() if weight.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)

    def nats(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(network(input_ids=inputs).logits.flatten(0, 1), targets.flatten(), reduction="sum")

    inputs, targets = rows_of(f"{folder}/train.npy", seq_len)
    order = torch.cat([torch.randperm(len(inputs)) for _ in range(1 + steps * rows // len(inputs))])
    for chosen in order.split(rows)[:steps]:
        (nats(inputs[chosen], targets[chosen]) / batch_tokens).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    inputs, targets = rows_of(f"{folder}/validation.npy", seq_len)
    with torch.no_grad():
        return float(sum(map(nats, inputs.split(rows), targets.split(rows))) / (targets != -100).sum())


if __name__ == "__main__":
    print(train(**json.loads(sys.argv[1])))
