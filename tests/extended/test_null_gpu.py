"""The real commands on a simulated GPU. CUDA_PYTHON names a Python with Milepost and a CUDA 13 build of torch."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from milepost import api
from milepost.core.config.loading import merge, nest
from milepost.core.records import FAST_PATHS
from support import null_gpu
from support.null_gpu import H100, RTX_4090, T4
from support.processes import Command, wait_until
from support.runs import DOCUMENTS, FAST, write_jsonl

PYTHON = os.environ.get("CUDA_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="CUDA_PYTHON does not name a Python with a CUDA build of torch")

GB = 10**9
ADAMW = {"train.optimizer.name": "adamw"}
AVERAGE = {"train.average": {"every_steps": 1, "last_ratio": 1}}
COMPILED = {"hardware.compile": True}
TOO_LARGE = [("large", T4, 1), ("xl", T4, 1), ("xl", T4, 2), ("xl", RTX_4090, 1)]
TWO_BLOCKS = {"model.layers": 2, "train.batch_tokens": 16_384}

# A block, the last norm and the loss have a graph each, and Muon has two.
GRAPHS = 5


class Trained(NamedTuple):
    log: str
    lines: list[collections.Counter]

    @property
    def steps(self):
        return [line for line in self.lines if line["kind"] == "StepRow"]

    @property
    def step(self):
        """This step has neither the start of a chunk nor its end."""
        return self.steps[2]

    def reply(self, kind):
        return next(line for line in self.lines if line["kind"] == kind)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return null_gpu.build(PYTHON, tmp_path_factory.mktemp("null-gpu"))


class Simulation:
    def __init__(self, folder, environment):
        self.folder, self.config, self._environment = folder, folder / "config.json", environment
        self._observed = folder / "observed.jsonl"
        np.random.default_rng(0).integers(32_768, size=4 << 20).astype("<u2").tofile(folder / "ids.bin")

    def start(self, name, size, card, ranks, settings, *options, taken_mib=0):
        base = {
            "run": "run",
            "data": {"train": {"path": "ids.bin", "dtype": "uint16"}},
            "model": {"size": size, "vocab_size": 32_768},
            "train": {"steps": 1000},
            "hardware": {"compile": False},
        }
        self.config.write_text(json.dumps(settings := merge(base, nest(settings or {}))))
        self._observed.write_text("")
        environment = self._environment | null_gpu.machine(card, ranks, taken_mib)
        environment["NULL_GPU_LOG"] = str(self._observed)
        environment["NULL_GPU_COUNT_OPERATIONS"] = "1" * (name == "train" and not settings["hardware"]["compile"])
        arguments = [PYTHON, "-P", "-m", "milepost.cli.main", name, self.config, *options]
        return Command(arguments, self.folder / name, environment)

    def plan(self, size, card, ranks=1, settings=None, **options):
        return self.start("plan", size, card, ranks, settings, "--json", **options).result()

    def train(self, size, card, ranks=1, settings=None, steps=3, commit=False):
        """Without `commit`, it is killed once the steps are seen, which spares writing gigabytes of zeros."""
        options = ["--stop-after-steps", steps] * commit
        command = self.start("train", size, card, ranks, {"chunk.retries": 0} | (settings or {}), *options)

        def so_far():
            lines = self._observed.read_text().split("\n")[:-1]
            return Trained(command.log, [collections.Counter(json.loads(line)) for line in lines])

        try:
            wait_until(lambda: command.process.poll() is not None or (len(so_far().steps) >= steps and not commit), 900)
        finally:
            command.kill()
        assert len(so_far().steps) >= steps, command.log
        assert command.process.returncode == 0 or not commit, command.log
        return so_far()


@pytest.fixture
def gpu(libraries, prefect, tmp_path):
    return Simulation(tmp_path, libraries)


def show(text):
    print(f"\nSimulated: {text}")


@pytest.mark.parametrize(
    ("size", "card", "ranks", "settings"),
    [
        *(
            (size, card, ranks, {})
            for size in ("small", "base", "large", "xl")
            for card, ranks in ((T4, 1), (T4, 2), (RTX_4090, 1), (RTX_4090, 8), (H100, 1), (H100, 8))
            if (size, card, ranks) not in TOO_LARGE
        ),
        ("xl", T4, 8, {}),
        ("base", RTX_4090, 1, {"data.isolate_documents": True}),
        ("large", RTX_4090, 1, ADAMW),
        ("base", T4, 1, COMPILED),
        ("large", RTX_4090, 1, COMPILED),
        ("xl", RTX_4090, 8, COMPILED),
        ("micro", H100, 1, COMPILED),
        ("small", H100, 1, COMPILED),
        ("small", H100, 8, COMPILED),
        ("large", H100, 1, COMPILED),
        ("large", H100, 2, COMPILED),
        ("base", T4, 1, FAST),
        ("base", RTX_4090, 1, FAST | {"data.isolate_documents": True}),
        ("base", T4, 1, FAST | COMPILED),
        ("small", H100, 1, FAST | COMPILED),
        ("small", H100, 1, {"model.short_conv": True} | COMPILED),
        ("xl", RTX_4090, 8, FAST | COMPILED),
    ],
    ids=lambda value: getattr(value, "name", None) or ",".join(value) if isinstance(value, dict | tuple) else None,
)
def test_the_estimate_is_near_the_peak_and_the_first_choice_fits(gpu, size, card, ranks, settings):
    plan = (result := gpu.plan(size, card, ranks, settings)).json
    machine, peak = plan["machine"], plan["peak_memory_bytes"]
    choice = {key: machine[key] for key in ("parallel", "micro_batch_rows", "activation_checkpointing")}
    ratio = plan["estimated_memory_bytes"] / peak
    show(f"{size} on {ranks} x {card.name} {settings}: {choice}, {peak / GB:.1f} GB, estimate {ratio:.2f} of that")
    assert 0.95 <= ratio <= 1.25
    assert "out of memory" not in result.err


def test_base_takes_four_rows_at_once_on_a_t4(gpu):
    trained = gpu.train("base", T4, settings={"train.batch_tokens": 32_768})
    assert trained.step["_scaled_dot_product_efficient_attention"] <= 24 * 32 / 4
    assert "in fp16" in trained.log


@pytest.mark.parametrize(
    ("size", "card", "ranks", "settings"),
    [("large", RTX_4090, 1, ADAMW), ("large", RTX_4090, 1, AVERAGE), ("large", T4, 2, {}), ("xl", RTX_4090, 8, {})],
    ids=["large with AdamW", "large with an average", "large on 2 T4s", "xl on 8 x 24 GB"],
)
def test_it_fits_with_a_gigabyte_to_spare(gpu, size, card, ranks, settings):
    step = gpu.train(size, card, ranks, settings | {"train.batch_tokens": 32_768 * ranks}).step
    spare = (card.mib << 20) - step["reserved"]
    show(f"{size} on {ranks} x {card.name} {settings}: {step['peak'] / GB:.1f} GB, {spare / GB:.1f} GB never reserved")
    assert spare >= GB


@pytest.mark.parametrize(("size", "card", "most"), [("large", RTX_4090, 15), ("xl", H100, 25)], ids=["large", "xl"])
def test_eight_ranks_gather_little_in_a_step(gpu, size, card, most):
    step = gpu.train(size, card, 8).step
    gathered, reduced = step["bytes gathered"] / GB, step["bytes reduced"] / GB
    show(f"{size} on 8 x {card.name}: {gathered:.1f} GB gathered and {reduced:.1f} GB reduced in a step")
    assert 0 < gathered <= gathered + reduced <= most


def test_ddp_keeps_no_second_copy_of_the_gradients(gpu):
    settings = {"hardware.parallel": "ddp", "hardware.micro_batch_rows": 1, "train.seq_len": 256}
    one, several = (
        gpu.train("large", H100, 2, settings | {"train.batch_tokens": 512 * micro_batches}).step["peak"]
        for micro_batches in (1, 3)
    )
    # With one row of 256 tokens, this leaves 2 GB for the activations, the loss and Muon's work.
    weights_gradients_state_and_casts = (4 + 4 + 2.3 + 2) * 1.27 * GB
    show(f"large on 2 x H100 peaks at {one / GB:.1f} GB, and at {several / GB:.1f} GB when it accumulates")
    assert max(one, several) < weights_gradients_state_and_casts + 2 * GB


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_rank_of_eight_does_an_eighth_of_muon(gpu, parallel):
    settings = {"train.batch_tokens": 8192, "hardware.parallel": parallel}
    alone, of_eight = (gpu.train("base", H100, ranks, settings).step["batched operations"] for ranks in (1, 8))
    show(f"under {parallel}, the first of 8 ranks does {of_eight / alone:.3f} of Muon's arithmetic")
    assert of_eight / alone == pytest.approx(1 / 8, rel=0.2)


@pytest.mark.parametrize(
    ("card", "ranks", "parallel", "kernel"),
    [(T4, 1, "auto", "efficient"), (RTX_4090, 2, "ddp", "flash"), (H100, 8, "fsdp", "flash")],
    ids=["T4", "2 x 24 GB", "8 x H100"],
)
def test_the_host_runs_a_step_ahead_and_never_drains_the_device(gpu, card, ranks, parallel, kernel):
    settings = {"train.batch_tokens": 16_384, "hardware.parallel": parallel, "train.spike_sigmas": 6}
    before, step = gpu.train("small", card, ranks, settings, steps=14).steps[12:14]  # DDP times its first ten steps.
    launches = step["launches so far"] - before["launches so far"]
    show(f"{launches} launches a step, and at least {step['least queued at a wait']} queued whenever the host waits")
    assert (step["drains"], step["pageable uploads"]) == (0, 0)
    assert launches / 2 < step["least queued at a wait"] < 2 * launches
    assert [name for name in step if "scaled_dot" in name] == [f"_scaled_dot_product_{kernel}_attention"]


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "with activation checkpointing"])
def test_a_block_the_loss_and_the_update_are_compiled_once(gpu, checkpointing):
    settings = TWO_BLOCKS | COMPILED | {"hardware.activation_checkpointing": checkpointing}
    steps = gpu.train("small", H100, 2, settings, steps=4).steps[:4]
    assert [step["graphs so far"] for step in steps] == [GRAPHS] * 4
    assert steps[2]["drains"] == 0


@pytest.mark.parametrize(("parallel", "isolated"), [("ddp", False), ("fsdp", True)])
def test_the_fast_recipe_is_compiled_once_and_never_drains_the_device(gpu, parallel, isolated):
    settings = TWO_BLOCKS | COMPILED | FAST | {"hardware.parallel": parallel, "data.isolate_documents": isolated}
    steps = gpu.train("small", H100, 2, settings, steps=4).steps[:4]
    graphs = GRAPHS + 1 if parallel == "fsdp" else GRAPHS  # FSDP's rehearsal first tests the compiler.
    assert [step["graphs so far"] for step in steps] == [graphs] * 4
    assert (steps[2]["drains"], steps[2]["pageable uploads"]) == (0, 0)


def test_a_resume_under_ddp_compiles_the_graphs_of_a_fresh_start(gpu):
    settings = TWO_BLOCKS | COMPILED | {"data.validation": 0}
    fresh, resumed = (gpu.train("base", H100, 2, settings, commit=True).step for _ in range(2))
    assert fresh["graphs so far"] == resumed["graphs so far"] == GRAPHS


@pytest.mark.parametrize(
    ("kernel", "backward"), [("varlen", "_varlen_attn_backward"), ("flex", "flex_attention_backward")]
)
def test_isolated_documents_need_no_dense_mask(gpu, kernel, backward):
    cache = gpu.folder / "compiled"
    settings = TWO_BLOCKS | COMPILED | {"train.seq_len": 8192, "data.isolate_documents": True}
    settings["hardware.attention"] = kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
        steps = gpu.train("small", H100, 1, settings, steps=4).steps
    code = "".join(path.read_text() for path in cache.rglob("*.py"))
    assert (backward in code, "_scaled_dot_product" in code) == (True, False)
    assert (steps[3]["graphs so far"], steps[3]["drains"]) == (steps[0]["graphs so far"], 0)


@pytest.mark.parametrize(("size", "card", "ranks"), [("base", T4, 1), ("large", RTX_4090, 8)], ids=["alone", "8 ranks"])
def test_a_card_that_is_partly_taken_gets_the_next_cheapest_plan(gpu, size, card, ranks):
    result = gpu.plan(size, card, ranks, taken_mib=card.mib - 7000)
    assert "Trying with micro-batches of" in result.err
    assert result.json["machine"]["activation_checkpointing"]
    assert result.json["peak_memory_bytes"] < 7000 << 20


@pytest.mark.parametrize(("size", "card", "ranks"), TOO_LARGE, ids=lambda value: getattr(value, "name", None))
def test_where_nothing_fits_plan_says_what_would(gpu, size, card, ranks):
    result = gpu.plan(size, card, ranks)
    show(result.err)
    assert result.code == 3
    assert "of these cards; or cards of" in result.err


def test_a_resume_keeps_its_choices_and_its_peak_and_sampling_gathers_once(gpu):
    write_jsonl(gpu.folder / "text.jsonl", DOCUMENTS * 8)
    settings = TWO_BLOCKS | {"data.train": "text.jsonl", "tokenizer": "bytes", "data.validation": 0.05}
    settings |= {"hardware.parallel": "fsdp", "hardware.deterministic": True}
    settings |= {"evaluate": {"prompts": "a", "sample_tokens": 40, "tokens": 1024}}
    fresh = gpu.train("small", RTX_4090, 8, settings, commit=True)
    machine = api.status(gpu.config).machine
    resumed = gpu.train("small", RTX_4090, 8, settings, commit=True)
    assert api.status(gpu.config).machine == machine
    assert resumed.step["peak"] <= 1.001 * fresh.step["peak"]  # The allocator rounds a block up to one that it has.
    assert fresh.reply("Loaded")["deterministic groups"] == 1
    parameters = 2 * 32_768 * 768 + 2 * 6_300_000
    assert 0 < fresh.reply("Evaluation")["bytes gathered"] <= 2 * 4 * parameters  # Once to score, and once to sample.


@pytest.mark.parametrize(
    ("arguments", "measure", "most"),
    [
        (["small"], "bytes_moved", 170 * GB),
        (["small", "--fast"], "bytes_moved", 240 * GB),
        (["large"], "bytes_moved", 3800 * GB),
        (["micro"], "launches", 99),
    ],
    ids=["small", "small with the fast recipe", "large", "micro"],
)
def test_a_step_is_within_its_target(arguments, measure, most):
    script = Path(__file__).parents[2] / "benchmarks/gpu_traffic.py"
    counts = json.loads(subprocess.check_output([sys.executable, script, *arguments, "--json"]))
    show(f"{' '.join(arguments)}: {counts[measure]:,} {measure}")
    assert 0 < counts[measure] <= most
    # Attention's scores are counted in full in the model's FLOPs, and Muon's products are not counted there.
    assert counts["product_flops"] + counts["attention_flops"] == pytest.approx(counts["model_flops"], rel=0.1)


def test_a_small_model_is_replayed_from_graphs_and_never_drains_the_device(gpu):
    before, step = gpu.train("micro", H100, settings=COMPILED, steps=6).steps[4:6]
    assert step["launches so far"] - before["launches so far"] < 100
    assert (step["drains"], step["pageable uploads"]) == (0, 0)


@pytest.mark.parametrize(
    ("size", "ranks", "settings"),
    [("micro", 1, COMPILED), ("small", 2, TWO_BLOCKS | {"hardware.parallel": "fsdp"})],
    ids=["from graphs", "sharded"],
)
def test_measuring_the_layers_drains_nothing_compiles_nothing_and_raises_no_peak(gpu, size, ranks, settings):
    trained = gpu.train(size, H100, ranks, settings | {"log.layers_every_steps": 6}, steps=9)
    before, *around = trained.steps[3:9]  # A step is reported once the next is queued.
    launches = around[-1]["launches so far"] - before["launches so far"]
    show(f"{launches} launches in five steps, and a peak of {around[-1]['peak']:,} after {before['peak']:,} bytes")
    assert "measuring failed" not in trained.log
    assert [(step["drains"], step["pageable uploads"]) for step in around] == [(0, 0)] * 5
    assert around[-1]["graphs so far"] == before["graphs so far"]
    assert around[-1]["peak"] <= 1.001 * before["peak"]


def test_where_recording_a_graph_fails_the_run_goes_on_without(gpu, monkeypatch):
    monkeypatch.setenv("NULL_GPU_NO_GRAPHS", "1")
    trained = gpu.train("micro", H100, settings=COMPILED | {"data.validation": 0}, commit=True)
    assert "Starting again from step 0 without the fast path `cuda_graphs`" in trained.log
    assert api.status(gpu.config).machine.failed_paths == ("cuda_graphs",)


def test_joined_blocks_share_one_graph_under_ddp(gpu):
    settings = COMPILED | FAST | {"model.layers": 6, "train.batch_tokens": 16_384, "hardware.fast_paths": FAST_PATHS}
    trained = gpu.train("small", H100, 2, settings | {"hardware.parallel": "ddp"}, steps=4)
    assert "joined_blocks" in trained.log
    assert [step["graphs so far"] for step in trained.steps[:4]] == [GRAPHS] * 4
