"""What a home-made script does to save and to resume, for chunking.py."""

import hashlib
import json
import os
import sys
import time
from typing import Any

import fsspec
import torch
from speed_peers import llama


def save(model: dict[str, Any], folder: str, url: str) -> None:
    network = llama(model, seq_len=16)
    optimizer = torch.optim.AdamW(network.parameters())
    network(input_ids=(ids := torch.ones(1, 16, dtype=torch.long)), labels=ids).loss.backward()
    optimizer.step()
    store, prefix = fsspec.core.url_to_fs(url)
    store.makedirs(prefix, exist_ok=True)

    started = time.perf_counter()
    torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict()}, path := f"{folder}/peer.pt")
    with open(path, "rb") as file:
        hashlib.file_digest(file, "sha256")
    store.put_file(path, f"{prefix}/peer.pt")
    if "://" not in url:  # a bucket has it on disk when it answers, and so does a folder of Milepost's
        os.fsync(os.open(f"{prefix}/peer.pt", os.O_RDONLY))
    print(time.perf_counter() - started)


def load(model: dict[str, Any], folder: str) -> None:
    network, state = llama(model, seq_len=256), torch.load(f"{folder}/peer.pt")
    network.load_state_dict(state["model"])
    torch.optim.AdamW(network.parameters()).load_state_dict(state["optimizer"])
    print("loaded", flush=True)


if __name__ == "__main__":
    {"save": save, "load": load}[sys.argv[1]](json.loads(sys.argv[2]), *sys.argv[3:])  # type: ignore[operator]
