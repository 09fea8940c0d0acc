import json
from pathlib import Path
from unittest.mock import patch

import pytest

from milepost import api
from milepost.runtime.drills import _compare, _train
from support.oversight import Webhook
from support.runs import files_of, write_config


def test_a_drill_kills_a_scratch_copy_and_finds_it_identical(prefect, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    with Webhook(monkeypatch) as webhook:
        found = api.drill(write_config(tmp_path, export="model"), kills=1, chunk_steps=4, seed=0, scratch=scratch)
    assert found.identical
    assert len(found.steps_lost) == 1
    assert found.steps_lost[0] <= 4
    assert list(scratch.iterdir()) == []
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "model").exists()
    assert webhook.messages == []


def test_a_drill_never_marks_the_tokens_of_a_prepared_run_as_shared(prefect, tmp_path):
    api.prepare(config := write_config(tmp_path))
    before, left_by_a_kill = files_of(tmp_path / "run"), []

    def train_once_then_die(*arguments, **options):
        _train(*arguments, **options)
        left_by_a_kill.append(files_of(tmp_path / "run"))
        raise InterruptedError

    with patch("milepost.runtime.drills._train", train_once_then_die), pytest.raises(InterruptedError):
        api.drill(config, kills=1, chunk_steps=1, scratch=tmp_path / "scratch")
    assert left_by_a_kill == [before]
    api.delete(config, yes=True)
    assert not (tmp_path / "run").exists()


def test_on_a_gpu_a_drill_compiles_and_uses_deterministic_kernels(prefect, tmp_path):
    def read_and_stop(config, *_, **__):
        raise InterruptedError(json.loads(Path(config).read_text())["hardware"])

    stand_ins = {"gpu_count": lambda _: 1, "_train": read_and_stop}
    with patch.multiple("milepost.runtime.drills", **stand_ins), pytest.raises(InterruptedError) as stopped:
        api.drill(write_config(tmp_path, {"hardware.compile": "auto"}))
    assert stopped.value.args[0].items() >= {"compile": True, "deterministic": True}.items()


@pytest.mark.slow
def test_a_drill_names_the_first_step_that_differs(quick, tmp_path):
    api.train(one := write_config(tmp_path / "one"))
    api.train(other := write_config(tmp_path / "other"), stop_after_steps=9)
    api.rollback(other, skip_batches=1)
    api.train(other)
    found = _compare(str(one), str(other), 40, 5, [])
    assert (found.identical, found.first_difference) == (False, 10)
