import gc
import weakref
from unittest.mock import patch

import pytest
import torch

from milepost import api
from milepost.core.records import FAST_PATHS
from milepost.model.network import accumulation, loss
from milepost.model.training import hardware
from milepost.model.training.trainer import Trainer
from milepost.runtime.trainer.faults import trainer_error
from milepost.runtime.trainer.worker import Worker
from support.networks import without_a_compiler
from support.runs import FAST, layers_of, result_of, unbroken, write_config


@pytest.fixture
def graphs(quick):
    """Lists the graphs that Dynamo hands to a back end, which leaves them as they are."""
    found, compile = [], torch.compile

    def keep(graph, _):
        found.append(graph)
        return graph

    torch.compiler.reset()
    with (
        patch("torch.compile", lambda function, **options: compile(function, backend=keep, **options)),
        patch.object(loss, "_compiled_cross_entropy", return_value=loss._cross_entropy),
        patch.object(hardware, "_can_compile", return_value=True),
    ):
        yield found
    torch.compiler.reset()


@pytest.mark.parametrize("recipe", [{}, FAST | {"data.isolate_documents": True}], ids=["stock", "fast"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_one_graph_serves_every_block(graphs, tmp_path, checkpointing, recipe):
    settings = {"hardware.compile": True, "hardware.activation_checkpointing": checkpointing, "train.steps": 3}
    api.train(write_config(tmp_path, settings | recipe | {"log.layers_every_steps": 2}))
    assert len(graphs) == 1
    assert layers_of(tmp_path / "run")[0].max_attention_logit[1] > 0


@pytest.mark.slow
def test_every_length_of_a_long_schedule_is_compiled(graphs, tmp_path):
    lengths = [
        {"seq_len": seq_len, "after_steps": step} for step, seq_len in enumerate([3, 4, 5, 6, 8, 10, 12, 15, 20], 1)
    ]
    train = {"steps": 10, "seq_len": 2, "batch_tokens": 120, "seq_len_schedule": lengths}
    api.train(write_config(tmp_path, {"hardware.compile": True, "train": train}))
    assert len(graphs) == 10


@pytest.fixture
def without_headers(tmp_path, monkeypatch):
    """The compiler is there, and fails as it does where Python's headers are not installed."""
    (compiler := tmp_path / "c++").write_text(
        '#!/bin/sh\ncase "$*" in *-o*) echo "fatal error: Python.h: No such file or directory"; exit 1;; esac\n'
        'exec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))


def test_under_auto_a_failed_compile_is_named_and_the_run_goes_on(real_trainer, without_headers, tmp_path, caplog):
    long = {"train.steps": 10**9, "train.schedule.name": "constant"}
    config = write_config(tmp_path, long | {"hardware.compile": "auto", "chunk.retries": 0})
    assert not api.train(config, stop_after_steps=5).status.machine.compile
    assert "Python.h: No such file or directory. Starting again from step 0 uncompiled" in caplog.text
    assert result_of(config) == unbroken(long | {"train.steps": 5})
    with pytest.raises(api.MilepostError, match="python3-dev"):
        api.train(config, {"hardware.compile": True}, stop_after_steps=1)


@pytest.mark.slow
def test_with_fast_paths_a_resume_is_bitwise_at_any_chunk_size(quick, tmp_path):
    hardware = {"compile": True, "precision": "bf16", "micro_batch_rows": 2, "fast_paths": FAST_PATHS}
    config = write_config(tmp_path, FAST | {"hardware": hardware, "train.steps": 9})
    with without_a_compiler():
        api.train(config, {"run": str(tmp_path / "unbroken")})
        api.train(config, {"chunk.steps": 2}, stop_after_steps=5)
        machine = api.train(config, {"chunk.steps": 3}).status.machine
    assert set(machine.fast_paths) == set(FAST_PATHS) - {"cuda_graphs"}
    assert result_of(config) == result_of(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_fast_path_that_fails_is_named_and_the_run_goes_on_without_it(quick, tmp_path, caplog):
    config = write_config(tmp_path, {"hardware.fast_paths": ["fused_accumulation"], "chunk.retries": 0})
    handle = Worker.handle

    def handle_as_the_process_does(worker, command):
        try:
            return handle(worker, command)
        except RuntimeError as error:
            raise trainer_error(error) from None

    with (
        patch.object(accumulation, "add_product", side_effect=RuntimeError("not supported")),
        patch.object(Worker, "handle", handle_as_the_process_does),
    ):
        api.train(config, stop_after_steps=5)
    assert "not supported. Starting again from step 0 without the fast path `fused_accumulation`" in caplog.text
    assert api.train(config).status.machine.failed_paths == ("fused_accumulation",)
    assert result_of(config) == unbroken()


@pytest.mark.slow
def test_steps_run_without_automatic_collections_and_their_cycles_are_still_freed(quick, tmp_path):
    step, cycles, seen = Trainer.step, [], []

    def leaving_a_cycle(*arguments):
        seen.append((gc.isenabled(), any(cycle() is not None for cycle in cycles)))
        garbage = torch.nn.Module()
        garbage.itself = [garbage]
        cycles.append(weakref.ref(garbage))
        del garbage
        return step(*arguments)

    with patch.object(Trainer, "step", leaving_a_cycle):
        api.train(write_config(tmp_path, {"train.steps": 3}))
    assert seen == [(False, False)] * 3
    assert gc.isenabled()
