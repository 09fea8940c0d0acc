"""Makes the small runs and the sweep that are kept for each release, and notes how that release goes on with them."""

import hashlib
import itertools
import json
import math
import random
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from milepost import api
from milepost.api.training import run_request
from milepost.model.network.transformer import Transformer

from .quick import in_one_process
from .runs import write_jsonl

# A run stores its paths and its holder, so these name no real machine.
PLACE, HOST = Path("/tmp/milepost-fixtures"), "example-host"

WORDS = {
    "roads": "the a road mile stone post bridge hill runs climbs passes ends long old north past",
    "seas": "the a ship tide wave harbour sail wind turns rises breaks waits cold grey under by",
    "farms": "the a field barn wheat plough seed rain grows falls ripens rests dry green in after",
}
CPU = {"device": "cpu", "precision": "fp32"}
SMALL = {
    "tokenizer": "bytes",
    "model": {"layers": 1, "hidden": 8, "heads": 2, "kv_heads": 1, "ffn": 8, "tie_embeddings": True},
    "evaluate": {"tokens": 128},
    "hardware": CPU,
}


def texts(topic, count, seed=0):
    chance, words = random.Random(f"{topic} {seed}"), WORDS[topic].split()
    return [" ".join(chance.choices(words, k=chance.randint(8, 24))).capitalize() + "." for _ in range(count)]


def write_config(folder, settings):
    (config := folder / "config.yaml").write_text(json.dumps({"run": "run"} | settings, indent=2) + "\n")
    return config


def write_chats(path, count):
    chats = [
        {"messages": [{"role": "user", "content": question[:24]}, {"role": "assistant", "content": answer}]}
        for question, answer in zip(texts("farms", count), texts("farms", count, seed=1), strict=True)
    ]
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def defaults(folder):
    """Only the network's size and the hardware are given, besides what every config needs."""
    write_jsonl(folder / "roads.jsonl", texts("roads", 300))
    settings = {"data": {"train": "roads.jsonl"}, "model": {"layers": 1, "hidden": 8}, "train": {"epochs": 6}}
    api.train(write_config(folder, settings | {"hardware": CPU}), stop_after_steps=30)


def mixture(folder):
    """Weighted text and chat. The average has begun, and the longest rows are still ahead."""
    write_jsonl(folder / "roads.jsonl", texts("roads", 20))
    (folder / "seas.txt").write_text("\n===\n".join(texts("seas", 12)))
    write_chats(folder / "chats.jsonl", 12)
    sources = [
        {"path": "roads.jsonl", "weight": 3},
        {"path": "seas.txt", "separator": "===", "weight": 1},
        {"path": "chats.jsonl", "weight": 2},
    ]
    train = {
        "steps": 36,
        "seq_len": 16,
        "batch_tokens": 128,
        "seq_len_schedule": [{"seq_len": 32, "after_steps": 6}, {"seq_len": 64, "after_steps": 22}],
        "schedule": {"name": "cosine", "warmup_steps": 4, "min_lr_ratio": 0.1},
        "ffn_dropout": [0.0, 0.3],
        "average": {"every_steps": 3, "last_ratio": 0.75},
    }
    data = {"train": sources, "validation": 0.1, "packing": "stream"}
    settings = SMALL | {"seed": 5, "data": data, "train": train, "chunk": {"steps": 8}}
    api.train(write_config(folder, settings), stop_after_steps=16)


def amended(folder):
    """Counted in tokens, and changed many times. No step has been trained since the last amendment."""
    for topic in WORDS:
        write_jsonl(folder / f"{topic}.jsonl", texts(topic, 16))
    write_jsonl(folder / "held-out.jsonl", texts("roads", 3, seed=1))
    data = {"train": [{"path": "roads.jsonl", "weight": 2}], "validation": 0.1}
    train = {"tokens": 5000, "seq_len": 16, "batch_tokens": 64, "schedule": {"warmup_steps": 3, "decay_ratio": 0.8}}
    settings = SMALL | {"data": data, "train": train, "keep": {"last": 2}}

    def go_on(steps):
        api.train(write_config(folder, settings), stop_after_steps=steps, amend=True)

    go_on(4)
    settings["seed"] = 1
    go_on(3)
    data["validation"] = "held-out.jsonl"
    go_on(3)
    train["batch_tokens"] = 96
    go_on(3)
    go_on(2)
    api.rollback(f"{folder}/run@13", skip_batches=2)
    go_on(2)
    data["train"].append({"path": "seas.jsonl", "weight": 1})
    go_on(3)
    data["train"].append({"path": "farms.jsonl", "weight": 1})
    train["batch_tokens"] = 160
    api.prepare(write_config(folder, settings), amend=True)


def extended(folder):
    """Counted in epochs, finished, extended, and rolled back past some batches. No step has been trained since."""
    write_jsonl(folder / "roads.jsonl", texts("roads", 20))
    train = {"epochs": 1, "seq_len": 16, "batch_tokens": 112, "schedule": {"warmup_steps": 3}, "ffn_dropout": [0, 0.3]}
    settings = SMALL | {"data": {"train": "roads.jsonl", "validation": 0.1}, "train": train}
    finished = api.train(write_config(folder, settings)).status.step
    train["epochs"] = 3
    api.train(config := write_config(folder, settings), stop_after_steps=1, amend=True)
    api.train(config, stop_after_steps=3)
    api.rollback(f"{config}@{finished + 1}", skip_batches=2)


def branched(folder):
    """An annealing branch on other text, whose parent is gone."""
    write_jsonl(folder / "roads.jsonl", texts("roads", 20))
    write_jsonl(folder / "seas.jsonl", texts("seas", 20))
    train = {"steps": 30, "seq_len": 16, "batch_tokens": 64}
    settings = SMALL | {"data": {"train": "roads.jsonl", "validation": 0.1}, "train": train, "chunk": {"steps": 4}}
    api.train(write_config(folder, settings | {"run": "parent"}), stop_after_steps=8)
    api.branch(folder / "parent", folder / "run", {"data.train": str(folder / "seas.jsonl")}, anneal=10)
    api.train(folder / "run", stop_after_steps=3)
    shutil.rmtree(folder / "parent")
    write_config(folder, settings | {"data": {"train": "seas.jsonl"}, "train": {"steps": 18}})


def conversations(folder):
    """Rows hold whole conversations, and some are too long for one. The rows get longer later."""
    write_chats(folder / "chats.jsonl", 60)
    longer = [{"seq_len": 256, "after_steps": 10}]
    train = {"steps": 16, "seq_len": 128, "batch_tokens": 512, "seq_len_schedule": longer}
    settings = SMALL | {"data": {"train": "chats.jsonl", "validation": 0.2}, "train": train}
    api.train(write_config(folder, settings), stop_after_steps=4)


def selected(folder):
    """A sampled source and a filtered one, cleaned of near copies and overlaps. The mixture has yet to shift."""
    write_jsonl(folder / "roads.jsonl", texts("roads", 200))
    seas = texts("seas", 24)
    records = [{"text": text, "score": number % 3} for number, text in enumerate([*seas, *map(str.upper, seas[:6])])]
    (folder / "seas.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = {
        "train": [
            {"name": "roads", "path": "roads.jsonl", "weight": 3, "max_tokens": 6000},
            {"name": "seas", "path": "seas.jsonl", "weight": 1, "where": {"score": {"min": 1}}},
        ],
        "weight_schedule": [{"after_ratio": 0.5, "weights": {"roads": 1, "seas": 2}}],
        "validation": 0.1,
        "deduplicate": "near",
        "decontaminate": True,
    }
    tokenizer = {"name": "bytes", "special_tokens": ["<tool>"], "chat_template": "chatml"}
    train = {"steps": 20, "seq_len": 16, "batch_tokens": 64}
    settings = SMALL | {"data": data, "tokenizer": tokenizer, "train": train}
    api.train(write_config(folder, settings), stop_after_steps=6)


def recovered(folder):
    """Counted in epochs. It has gone back twice, and so has skips that it makes up, and a lower rate."""
    write_jsonl(folder / "roads.jsonl", texts("roads", 60))
    train = {"epochs": 1, "seq_len": 16, "batch_tokens": 96, "schedule": {"warmup_steps": 3, "decay_ratio": 0.3}}
    train |= {"on_divergence": "recover", "max_skipped_steps": 3}
    config = write_config(folder, SMALL | {"data": {"train": "roads.jsonl", "validation": 0.1}, "train": train})
    forward = Transformer.forward
    for finite_steps in (24, 16):
        # The loss is NaN for three steps, which is a divergence.
        factors = itertools.chain([1] * finite_steps, [math.nan] * 3, itertools.repeat(1))

        def failing(network, *inputs, factors=factors, **options):
            return forward(network, *inputs, **options) * (next(factors) if network.training else 1)

        with patch.object(Transformer, "forward", failing):
            status = api.train(config, stop_after_chunks=1).status
    assert status.recoveries[1].peak_lr


def sweep(folder):
    """A halving that is decided, and two arms that were added later: one is midway, and one has not begun.

    Release 0.2.0 starts the shorter arms from step 4 of the longest.
    """
    write_jsonl(folder / "roads.jsonl", texts("roads", 20))
    train = {"steps": 24, "seq_len": 16, "batch_tokens": 64, "schedule": {"warmup_steps": 3}}
    train["optimizer"] = {"name": "adamw"}
    settings = SMALL | {"run": "sweep", "data": {"train": "roads.jsonl", "validation": 0.1}, "train": train}
    config = write_config(folder, settings | {"keep": {"last": 2}})
    api.sweep(config, vary={"train.optimizer.lr": [0.03, 0.0001], "train.steps": [24, 12]}, halve_at=[8])

    def stop_after_the_halving(request, subscribers):
        if request.purpose == "prepare" or request.until_step:
            return run_request(request, subscribers)
        run_request(request.replace(stop_after_steps=2), subscribers)
        raise InterruptedError

    with patch("milepost.api.sweeps.run_request", stop_after_the_halving), suppress(InterruptedError):
        api.sweep(config, vary={"train.steps": [16]})


RUNS = {
    make.__name__: make
    for make in (defaults, mixture, amended, extended, branched, conversations, selected, recovered, sweep)
}


def batch_hash(run, step):
    batch = api.batch(run, step)
    return hashlib.sha256(json.dumps([batch.rows, batch.is_target]).encode()).hexdigest()[:16]


def record(name, target):
    """Writes the run `name` to `target`, with its config, its corpus and what is expected of it."""
    PLACE.mkdir()
    try:
        with (
            in_one_process(),
            patch("socket.gethostname", return_value=HOST),
            patch("milepost.storage.run.control._boot", return_value="example-boot"),
        ):
            (folder := PLACE / name).mkdir()
            RUNS[name](folder)
            stopped = shutil.copytree(folder, PLACE / "stopped")
            if name == "sweep":
                (stopped / "expected-arms.json").write_text(_finish_the_sweep(folder / "sweep"))
            else:
                (stopped / "expected.json").write_text(_continue_to_the_end(folder / "run"))
        shutil.copytree(stopped, target)
    finally:
        shutil.rmtree(PLACE)


def _continue_to_the_end(run):
    status = api.status(run)
    expected = status.model_dump(include={"state", "step", "total_steps", "tokens", "weights_sha256", "checkpoints"})
    expected["fingerprint"] = status.dataset.fingerprint
    expected["checkpoint_losses"] = [api.evaluate(f"{run}@{step}").loss for step in status.checkpoints]
    expected["validation_loss"] = api.train(run).status.validation_loss
    has_average = any(run.glob("checkpoints/*/average-*"))
    expected["average_loss"] = api.evaluate(f"{run}@average").loss if has_average else None
    columns = {"step", "loss", "lr", "dropout", "tokens", "seq_len", "targets"}
    steps = [row.model_dump(include=columns) | {"batch": batch_hash(run, row.step)} for row in api.metrics(run)]
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
    lines.append('"steps": [\n' + ",\n".join(map(json.dumps, steps)) + "\n]")
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _finish_the_sweep(url):
    """Describes each arm, best first."""
    stopped_at = {arm.name: arm.step for arm in api.sweep(url, train=False).arms}
    lines = []
    for arm in api.sweep(url).arms:
        expected = arm.model_dump(include={"name", "settings", "state", "step", "validation_loss"})
        expected["stopped_at"] = stopped_at[arm.name]
        expected["weights_sha256"] = api.status(arm.run).weights_sha256
        expected["losses"] = [row.loss for row in api.metrics(arm.run)]
        lines.append(json.dumps(expected))
    return "[\n" + ",\n".join(lines) + "\n]\n"
