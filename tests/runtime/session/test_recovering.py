"""A run with `train.on_divergence: recover` goes back by itself, to a step that follows from its losses alone."""

import itertools
import math
import random
import re
import shutil
from unittest.mock import patch

import pytest
import torch

from milepost import api
from milepost.model.training.trainer import Trainer
from milepost.runtime.setup.target import open_target
from milepost.runtime.trainer.worker import Worker
from milepost.storage.run import history
from milepost.storage.run.ledger import Writer
from milepost.storage.store import open_store
from support.crashes import Killed, after_a_kill, killed_at
from support.oversight import Webhook
from support.planted import HEALTHY, PROSE, RISING, SEQ_LEN, write_planted
from support.poison import poisoned
from support.quick import in_one_process
from support.runs import checkpoint_file, entries_of, flip_a_byte, result_of, write_config, write_jsonl
from support.stages import write_chats, write_stages
from support.texts import HAN, made_up

pytestmark = pytest.mark.slow

JUNK_STEPS = range(101, 221)
TROUBLES = {"none": ((), {}), "junk": (JUNK_STEPS, {}), "rising rate": ((), RISING)}
# Evaluating each of many short chunks would take most of the time.
SHORT_CHUNKS = {"chunk.steps": 23, "evaluate.every_steps": 300}


def planted(folder, trouble, overrides=None):
    junk_steps, settings = TROUBLES[trouble]
    return write_planted(folder, junk_steps, settings | (overrides or {}))


@pytest.fixture(scope="module")
def in_one_chunk(tmp_path_factory):
    """Gives the finished run with that trouble. Tests must not change it."""
    runs = {}

    def run_with(trouble):
        if trouble not in runs:
            with in_one_process():
                runs[trouble] = api.train(planted(tmp_path_factory.mktemp("whole"), trouble)).status.run
        return runs[trouble]

    return run_with


def abandoned(run, recovery):
    return list(history.rows_in(history.chunk_columns(open_store(str(run)), [recovery.metrics])))


def remedies(run):
    return [(each.step, each.onset_step, each.skipped_batches, each.peak_lr) for each in api.status(run).recoveries]


def rates(run):
    return [row.lr for row in api.metrics(run)]


def test_a_stretch_of_junk_is_skipped_and_the_run_ends_as_a_healthy_one(in_one_chunk):
    run, healthy = in_one_chunk("junk"), in_one_chunk("none")
    status = api.status(run)
    [recovery] = status.recoveries
    assert (status.state, status.step, status.health) == ("complete", 300, ())
    assert (recovery.onset_step, recovery.step, recovery.peak_lr) == (JUNK_STEPS[0], 89, None)
    assert recovery.step + recovery.skipped_batches >= JUNK_STEPS[-1]
    assert status.validation_loss < api.status(healthy).validation_loss + 0.05
    assert rates(run) == rates(healthy)
    assert max(row.loss for row in list(api.metrics(run))[89:]) < 3.2


def test_a_stretch_of_one_repeated_line_is_outlived_without_a_recovery(quick, tmp_path, in_one_chunk):
    status = api.train(write_planted(tmp_path, range(101, 161), junk="click_here_to_subscribe_now!!!_")).status
    assert min(row.loss for row in api.metrics(status.run)) < 0.3
    assert (status.state, status.recoveries, status.health) == ("complete", (), ())
    assert status.validation_loss < api.status(in_one_chunk("none")).validation_loss + 0.3
    worst = api.diagnose(status.run).worst[0]
    assert (worst.first_step, worst.healed) == (161, True)


def test_the_abandoned_steps_and_their_time_are_kept(in_one_chunk):
    status = api.status(run := in_one_chunk("junk"))
    [recovery] = status.recoveries
    rows = abandoned(run, recovery)
    assert [row.step for row in rows] == list(range(90, recovery.last_step + 1))
    assert min(row.loss for row in rows if row.step in JUNK_STEPS) > 4
    assert sum(row.seconds for row in rows) < recovery.seconds == pytest.approx(status.seconds.redone)
    assert not api.verify(run).damaged


def test_a_rate_that_rises_until_it_diverges_is_lowered_at_the_second_try(in_one_chunk):
    status = api.status(run := in_one_chunk("rising rate"))
    first, second = status.recoveries
    assert (status.state, first.peak_lr, second.attempt) == ("complete", None, 2)
    onset_rate = next(row.lr for row in abandoned(run, second) if row.step == second.onset_step)
    assert max(rates(run)[second.step :]) == pytest.approx(second.peak_lr)
    assert second.peak_lr <= onset_rate / 2
    assert rates(run)[-1] < second.peak_lr / 50
    # Going back only to the rise, and not to where the loss stopped falling, would end 0.57 above the healthy run.
    assert second.step < first.step
    assert status.validation_loss < api.status(in_one_chunk("none")).validation_loss + 0.3


@pytest.mark.parametrize("trouble", ["junk", "rising rate"])
def test_short_overlapped_chunks_give_the_same_bits(quick, tmp_path, in_one_chunk, trouble):
    api.train(config := planted(tmp_path, trouble, SHORT_CHUNKS | {"chunk.overlap": True, "keep.last": 2}))
    assert remedies(config) == remedies(in_one_chunk(trouble))
    assert result_of(config) == result_of(in_one_chunk(trouble))
    assert max(len(entry.state.checkpoints) for entry in entries_of(tmp_path / "run")) <= 6


@pytest.mark.parametrize("trouble", ["junk", "rising rate"])
def test_random_kills_give_the_same_bits(quick, tmp_path, in_one_chunk, trouble):
    api.prepare(config := planted(tmp_path, trouble, SHORT_CHUNKS))
    chance, kills = random.Random(0), 0
    while api.status(config).state != "complete":
        with after_a_kill(), killed_at(chance.randrange(8, 40)) as struck:
            api.train(config)
        kills += len(struck)
    assert kills >= 4
    assert result_of(config) == result_of(in_one_chunk(trouble))


def test_a_run_in_a_bucket_gives_the_same_bits_and_is_diagnosed_without_its_corpus(
    quick, tmp_path, bucket, in_one_chunk
):
    api.train(planted(tmp_path, "junk", SHORT_CHUNKS | {"run": bucket, "chunk.overlap": True}))
    shutil.rmtree(tmp_path / "corpus")
    assert result_of(bucket) == result_of(in_one_chunk("junk"))
    assert not api.verify(bucket).damaged
    assert api.diagnose(bucket).worst[0].first_step == JUNK_STEPS[0]


def test_a_kill_around_each_entry_of_a_recovery_to_step_0_changes_nothing(quick, tmp_path):
    settings = {"train.optimizer.lr": 3, "train.steps": 70, "train.schedule.warmup_steps": 0}
    api.train(whole := write_planted(tmp_path / "whole", (), settings))
    assert [each[0] for each in remedies(whole)][:2] == [0, 0]
    assert remedies(whole)[1][3] == 1.5

    config, append, seen = write_planted(tmp_path / "killed", (), settings), Writer.append, set()

    def dying(writer, kind, state, *rest, **options):
        for moment in ("before", "after"):
            point = (moment, kind, len(state.recoveries))
            if kind in ("rollback", "amend") and point not in seen:
                seen.add(point)
                writer._in_doubt = True  # It writes nothing more.
                raise Killed
            if moment == "before":
                append(writer, kind, state, *rest, **options)

    while not seen or api.status(config).state != "complete":
        with after_a_kill(), patch.object(Writer, "append", dying), killed_at(math.inf):
            api.train(config)
    assert len(seen) == 4 * len(remedies(whole))
    assert result_of(config) == result_of(whole)


def test_a_real_trainer_on_two_ranks_is_halted_and_goes_on(real_trainer, tmp_path):
    status = api.train(planted(tmp_path, "junk", {"hardware.processes": 2, "train.steps": 230})).status
    assert (status.state, [recovery.step for recovery in status.recoveries]) == ("complete", [89])
    assert status.validation_loss < 2.6


def test_five_tries_without_lasting_progress_end_in_exit_code_3(cli, tmp_path):
    config = write_planted(tmp_path, range(41, 1200), {"train.steps": 200})
    failure = cli("train", config)
    status = api.status(config)
    assert (failure.code, status.state) == (3, "failed")
    assert "gone back 5 times in a row" in failure.err
    # Healthy weights did badly on the first batch of each try, so the rate was not to blame.
    assert [(each.attempt, each.peak_lr) for each in status.recoveries] == [(number, None) for number in range(1, 6)]
    assert (cli("train", config).code, api.status(config).recoveries) == (3, status.recoveries)

    rollback = f"milepost rollback {status.run}@{status.recoveries[-1].step} --skip-batches"
    assert rollback in failure.err
    assert cli(*rollback.split()[1:], 300).code == 0
    assert api.train(config).status.state == "complete"
    assert api.status(config).recoveries[5].attempt == 1


def test_after_lasting_progress_the_tries_are_counted_anew(quick, tmp_path):
    status = api.train(write_planted(tmp_path, [*range(41, 141), *range(401, 501)], {"train.steps": 360})).status
    assert [(each.attempt, each.peak_lr) for each in status.recoveries] == [(1, None), (1, None)]


def test_a_run_that_is_counted_in_epochs_keeps_its_length_and_its_schedule(quick, tmp_path):
    settings = {"train.steps": None, "train.epochs": 0.15}
    api.prepare(config := planted(tmp_path, "junk", settings))
    total_steps = api.status(config).total_steps
    status = api.train(config).status
    assert (len(status.recoveries), status.step) == (1, total_steps)
    assert [row.epochs for row in api.metrics(config)][-1] == pytest.approx(0.15, abs=0.001)
    api.train(shorter := planted(tmp_path / "chunks", "junk", settings | SHORT_CHUNKS))
    assert result_of(shorter) == result_of(config)


def test_junk_at_the_end_of_an_epoch_is_made_up_from_the_next(quick, tmp_path):
    with patch("support.planted.PROSE", PROSE[:1300]):
        config = write_planted(tmp_path, range(140, 151), {"train.steps": None, "train.epochs": 1})
    status = api.train(config).status
    assert (status.state, status.step, len(status.recoveries)) == ("complete", 155, 1)


def test_batches_that_give_no_finite_loss_are_skipped(quick, tmp_path):
    results = []
    for steps in (9, 1000):
        config = write_planted(tmp_path / str(steps), (), {"train.steps": 70, "chunk.steps": steps})
        with poisoned(config, range(41, 56)):
            [recovery] = api.train(config).status.recoveries
        assert (recovery.onset_step, recovery.diverged_loss) == (41, None)
        assert not any(row.skipped for row in api.metrics(config))
        results.append(result_of(config))
    assert results[0] == results[1]


@pytest.mark.parametrize("value", [math.nan, 3e38], ids=["found by the save", "found by the evaluation"])
def test_ruined_weights_lead_to_the_same_bits_whether_or_not_a_chunk_ends_there(quick, tmp_path, value):
    real_step = Trainer.step

    def result(name, settings):
        api.prepare(config := write_planted(tmp_path / name, (), {"train.steps": 70} | settings))
        ruinous = api.batch(config, 40).rows[0]

        def step(trainer, number, total, rows, *rest):
            read = real_step(trainer, number, total, rows, *rest)
            if rows[0].tolist() == ruinous:
                with torch.no_grad():
                    for weight in trainer.model.weights.values():
                        weight.fill_(value)
            return read

        with patch.object(Trainer, "step", step):
            assert len(api.train(config).status.recoveries) == 1
        return result_of(config)

    whole = result("whole", {})
    assert result("ends there", {"chunk.steps": 20}) == whole
    assert result("overlaps", {"chunk.steps": 20, "chunk.overlap": True}) == whole


def test_a_run_that_has_stopped_for_a_divergence_recovers_once_it_is_told_to(cli, tmp_path):
    failure = cli("train", planted(tmp_path, "junk", SHORT_CHUNKS | {"train.on_divergence": "stop"}))
    assert failure.code == 3
    assert "train.on_divergence=recover" in failure.err
    run = tmp_path / "run"
    assert cli("train", run, "--set", "train.on_divergence=recover").code == 0
    [recovery] = api.status(run).recoveries
    assert recovery.step == recovery.checkpoint_step == 92  # The only healthy checkpoint that was kept.


def test_a_recovery_keeps_an_amendment_and_cuts_a_rate_that_it_raised_to_a_tenth(quick, tmp_path):
    api.train(write_planted(tmp_path, (), {"train.steps": 200}), stop_after_steps=50)
    status = api.train(run := tmp_path / "run", {"train.optimizer.lr": 3}, amend=True).status
    assert {recovery.step for recovery in status.recoveries} == {50}
    assert status.recoveries[1].peak_lr == pytest.approx(0.3)
    assert entries_of(run)[-1].state.config.train.optimizer.lr == 3


def test_an_amendment_that_came_after_the_rise_began_is_not_undone(quick, tmp_path):
    api.train(planted(tmp_path, "junk", SHORT_CHUNKS), stop_after_steps=115)
    status = api.train(run := tmp_path / "run", {"train.optimizer.weight_decay": 0.3}, amend=True).status
    assert (status.state, status.recoveries[0].step) == ("complete", 89)
    assert entries_of(run)[-1].state.config.train.optimizer.weight_decay == 0.3


def test_the_lower_rate_holds_until_a_person_names_another(quick, tmp_path, in_one_chunk):
    parent = in_one_chunk("rising rate")
    peak_lr = api.status(parent).recoveries[-1].peak_lr
    api.branch(parent, run := tmp_path / "longer", {"train.steps": 600})
    api.train(run, stop_after_steps=5)
    api.train(run, {"train.clip_norm": 2}, amend=True, stop_after_steps=160)
    assert peak_lr / 3 < max(rates(run)) <= peak_lr
    api.train(run, {"train.optimizer.lr": 0.02}, amend=True, stop_after_steps=1)
    assert rates(run)[-1] == pytest.approx(0.02 * (600 - 465) / (600 - 240))


def test_the_lower_rate_outlasts_a_damaged_checkpoint_and_a_rollback(cli, tmp_path, in_one_chunk):
    whole = in_one_chunk("rising rate")
    lowered = api.status(whole).recoveries[-1]
    config, run = planted(tmp_path, "rising rate", SHORT_CHUNKS | {"keep.last": 9}), tmp_path / "run"
    api.prepare(config)
    while len((status := api.status(run)).recoveries) < 2 or status.step <= lowered.step:
        api.train(config, stop_after_chunks=1)
    assert status.checkpoints[-2] == lowered.step  # That checkpoint was saved before the remedy.
    flip_a_byte(run, checkpoint_file(run, status.step, "weights-00000.safetensors"))
    api.train(config, stop_after_chunks=1)
    assert rates(run) == rates(whole)[: status.step]

    told = " ".join(cli("rollback", f"{run}@{lowered.step}").err.split())
    assert f"The peak learning rate stays at {lowered.peak_lr:.3g}" in told
    api.train(config)
    assert result_of(run) == result_of(whole)


def test_the_best_checkpoint_of_the_abandoned_steps_is_set_aside(quick, tmp_path):
    status = api.train(planted(tmp_path, "junk", {"chunk.steps": 48})).status
    assert (status.recoveries[0].checkpoint_step, status.set_aside) == (48, (96,))
    assert api.rollback(f"{status.run}@96").step == 96
    assert api.rollback(status.run, undo=True).weights_sha256 == status.weights_sha256


def test_a_damaged_checkpoint_is_passed_over_on_the_way_back(quick, tmp_path, in_one_chunk):
    api.train(config := planted(tmp_path, "junk", {"chunk.steps": 40, "keep.last": 9}), stop_after_steps=120)
    flip_a_byte(run := tmp_path / "run", checkpoint_file(run, 80, "weights-00000.safetensors"))
    assert api.train(config).status.recoveries[0].checkpoint_step == 40
    assert result_of(run) == result_of(in_one_chunk("junk"))


def test_a_recovery_is_told_of_once_with_its_cost(cli, tmp_path, monkeypatch):
    config = planted(tmp_path, "junk", {"hardware.price_per_hour": 3600, "train.steps": 200})
    with Webhook(monkeypatch) as hook:
        trained = cli("train", config)
        assert cli("train", config).code == trained.code == 0
    [recovery] = api.status(config).recoveries
    assert recovery.cost == pytest.approx(recovery.seconds)
    assert hook.titles == ["run has diverged, and went back to step 89", "run is complete"]
    assert "after 1 recovery" in hook.messages[1]["message"]
    notes = [entry.note for entry in entries_of(tmp_path / "run") if entry.slot == recovery.slot]
    for text in (trained.out, cli("status", config).out, hook.messages[0]["message"], *notes):
        assert re.search(r"went back to step 89 and skipped \d+ batches. That cost \d+ steps", " ".join(text.split()))


def test_the_trainer_is_built_again_only_to_go_back(quick, tmp_path):
    with patch.object(Worker, "_read", autospec=True, side_effect=Worker._read) as read:
        api.train(planted(tmp_path, "junk", {"train.steps": 200}))
    assert read.call_count == 2


def test_a_stage_recovers_and_the_next_starts_from_its_end(cli, tmp_path):
    ruinous = {"train.steps": 80, "train.optimizer": {"name": "adamw", "lr": 3}, "chunk.steps": 40}
    config = write_stages(tmp_path, shared={"train.on_divergence": "recover"}, longer=ruinous)
    result = cli("train", config)
    status = api.status(config)
    assert (result.code, status.state) == (0, "complete")
    assert [bool(stage.recoveries) for stage in status.stages] == [False, True, False]
    assert "longer: From step" in cli("status", config).out


def test_a_config_from_init_recovers_and_one_without_the_setting_stops(tmp_path):
    plain = write_config(tmp_path)
    first = api.init(tmp_path / "first.yaml", data=tmp_path / "corpus.jsonl")
    settings = [open_target(str(config), {}).config.train.on_divergence for config in (first, plain)]
    assert settings == ["recover", "stop"]


def test_an_arm_of_a_sweep_is_never_recovered(cli, tmp_path):
    config = write_planted(tmp_path, (), {"train.steps": 70})
    good, bad = api.sweep(config, vary={"train.optimizer.lr": [0.01, 5]}).arms
    assert (good.state, bad.state) == ("complete", "diverged")
    assert cli("train", bad.run, "--set", "train.on_divergence=recover").code == 3
    assert api.status(bad.run).recoveries == ()


SCHEDULES = [
    {"name": "wsd"},
    {"name": "cosine", "warmup_ratio": 0.5},
    {"name": "constant", "warmup_steps": 0},
    {"name": "linear", "warmup_steps": 10, "min_lr_ratio": 0.1},
]
RECIPES = [
    {"train.optimizer": {"name": "muon"}, "model.layers": 2},
    {"train.batch_tokens": SEQ_LEN, "model.hidden": 16},
    {"train.seq_len_schedule": [{"after_steps": 50, "seq_len": 8}], "train.ffn_dropout": 0.2},
    {
        "data.train": [{"name": "prose", "path": "corpus", "weight": 1}, {"name": "han", "path": "han", "weight": 0}],
        "data.weight_schedule": [{"after_steps": 45, "weights": {"prose": 1, "han": 4}}],
    },
    {"tokenizer": {"vocab_size": 1000}, "train.steps": None, "train.epochs": 0.15, "model.hidden": 64},
]


@pytest.mark.parametrize(("seed", "settings"), list(enumerate(itertools.product(SCHEDULES, RECIPES))))
def test_a_healthy_run_is_never_recovered_or_stopped(quick, tmp_path, seed, settings):
    schedule, recipe = settings
    write_jsonl(tmp_path / "han" / "all.jsonl", made_up(500, 30, HAN, ""))
    write_jsonl(tmp_path / "corpus" / "all.jsonl", PROSE)
    shared = HEALTHY | {"data": {"train": "corpus", "validation": 0}, "train.steps": 130, "seed": seed}
    status = api.train(write_config(tmp_path, shared | {"train.schedule": schedule} | recipe)).status
    assert (status.state, status.recoveries) == ("complete", ())
    assert status.step >= 80


def test_a_change_of_stage_to_harder_text_and_to_conversations_is_no_divergence(quick, tmp_path):
    shared = {"train.on_divergence": "recover", "chunk.steps": 1000}
    length = {"train.steps": 100}
    write_chats(tmp_path / "more-chats.jsonl", 2000)
    write_jsonl(tmp_path / "han.jsonl", made_up(500, 40, HAN, ""))
    stages = {"longer": length | {"data.train": "han.jsonl"}, "chat": length | {"data.train": "more-chats.jsonl"}}
    status = api.train(write_stages(tmp_path, shared=shared, pretrain=length, **stages)).status
    assert (status.state, status.step, status.recoveries) == ("complete", 300, ())
