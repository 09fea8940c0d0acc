"""Watches a real trainer process on the null GPU. Python imports this at start-up when its folder is on PYTHONPATH.

With each step or reply that the trainer sends, a line goes to NULL_GPU_LOG with what happened since the last.
"""

import collections
import ctypes
import importlib
import json
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection


def fake_the_other_ranks(torch, seen):
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg

    init, new_group, ddp = dist.init_process_group, dist.new_group, torch.nn.parallel.DistributedDataParallel
    build_ddp = ddp.__init__

    def new_fake_group(backend, **options):
        seen["deterministic groups"] += torch.are_deterministic_algorithms_enabled()
        return new_group(backend="fake", **options)

    def all_reduced(_, bucket):
        """DDP wants a tensor back, and the fake group gives none."""
        seen["bytes reduced"] += bucket.buffer().nbytes
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def build_with_hook(self, *arguments, **options):
        build_ddp(self, *arguments, **options)
        self.register_comm_hook(None, all_reduced)

    dist.rendezvous = lambda *_, **__: iter([(dist.HashStore(),)])
    with suppress(ImportError):  # The check also runs on earlier releases.
        importlib.import_module("milepost.runtime.trainer.rendezvous").agree_on_a_name = lambda *_: "alone"
    dist.init_process_group = lambda _, **options: init("fake", **options | {"store": dist.HashStore()})
    dist.new_group, ddp.__init__ = new_fake_group, build_with_hook


def count_operations(torch, seen):
    """A dispatch mode sees every operation, and keeps torch from compiling. So it is for eager runs alone."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if any(kind.__name__ == "DTensor" for kind in types):
                return NotImplemented  # It comes back as operations on plain tensors.
            result, name = operation(*args, **kwargs or {}), operation.overloadpacket.__name__
            if "scaled_dot_product" in name and "backward" not in name:
                seen[name] += 1
            elif name in ("bmm", "baddbmm") and result.is_cuda:
                seen["batched operations"] += 2 * result.numel() * args[-1].shape[1]
            elif "c10d" in operation.namespace and "wait" not in name and "wrap" not in name:
                on_gpu = [it.nbytes for it in tree_leaves((args, result)) if torch.is_tensor(it) and it.is_cuda]
                seen["bytes reduced" if "reduce" in name else "bytes gathered"] += max(on_gpu, default=0)
            return result

    Counting().__enter__()


def observe():
    import torch

    seen, send, library = collections.Counter(), Connection.send, ctypes.CDLL(None)
    if int(os.environ["WORLD_SIZE"]) > 1:
        fake_the_other_ranks(torch, seen)
    if os.environ.get("NULL_GPU_COUNT_OPERATIONS"):
        count_operations(torch, seen)
    # No value reaches the device, and drawing billions of them would take most of the time.
    from milepost.model.network.transformer import Transformer

    Transformer.initial_value = lambda _, name, shape, seed: torch.empty(shape)

    def take(name, then=0):
        counter = ctypes.c_long.in_dll(library, f"null_{name}")
        value, counter.value = counter.value, counter.value if then is None else then
        return value

    def observed_send(connection, message):
        if (kind := type(message).__name__) in ("StepRow", "Reply") and torch.cuda.is_initialized():
            dynamo = sys.modules.get("torch._dynamo.utils")
            line = {
                "kind": kind if kind == "StepRow" else type(message.value).__name__,
                "peak": torch.cuda.max_memory_allocated(),
                "reserved": torch.cuda.max_memory_reserved(),
                "allocated": torch.cuda.memory_allocated(),
                "launches so far": take("launches", None),
                "graphs so far": dynamo.counters["stats"]["unique_graphs"] if dynamo else 0,
                "drains": take("drains"),
                "pageable uploads": take("pageable_uploads"),
                "least queued at a wait": take("least_queued_at_wait", sys.maxsize),
            }
            with open(os.environ["NULL_GPU_LOG"], "a") as log:
                print(json.dumps(line | seen), file=log)
            seen.clear()
        send(connection, message)

    Connection.send = observed_send


if "milepost.runtime.trainer.process" in sys.orig_argv:
    observe()
