"""`diagnose` on real runs with planted faults. Each remedy that it prints is run."""

import base64
import json
import math
import random
import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from milepost import api
from milepost.model.network.transformer import Transformer
from support.planted import HEALTHY, PROSE, RISING, write_planted
from support.poison import poisoned
from support.runs import DOCUMENTS, checkpoint_file, files_of, flip_a_byte, refused, rows_of, write_config, write_jsonl
from support.stages import write_stages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

ADAMW = {"train.optimizer": {"name": "adamw", "lr": 1e-2}, "model.layers": 1}


def junk(count, length=31):
    chance = random.Random(1)
    return ["".join(chr(chance.randrange(0x21, 0x7F)) for _ in range(length)) for _ in range(count)]


def suggestion(found, kind):
    [one] = [each for each in found.suggestions if each.kind == kind]
    return one


def follow(cli, commands):
    assert commands
    for command in commands:
        result = cli(*shlex.split(command)[1:])
        assert result.code == 0, result.err


def test_a_stretch_of_junk_is_named_by_its_records_and_skipped(cli, tmp_path):
    settings = {"train.steps": 90, "chunk.steps": 20, "keep.last": 9, "train.on_divergence": "stop"}
    api.train(config := write_planted(tmp_path, range(66, 76), settings), stop_after_steps=75)
    run = tmp_path / "run"
    worst = api.diagnose(run).worst[0]
    assert (worst.first_step, worst.last_step) == (66, 75)

    before = files_of(run)
    found = api.diagnose(config, 66, top=8)
    assert files_of(run) == before
    assert (found.cause.kind, found.scorer.step, found.scorer.trained_on_batch) == ("data", 60, False)
    lines = (tmp_path / "corpus/all.jsonl").read_text().splitlines()
    assert [json.loads(lines[row.documents[0].line - 1])["kind"] for row in found.rows] == ["junk"] * 8
    assert suggestion(found, "where").settings["data.train"][0]["where"] == {"kind": "prose"}

    planned = rows_of(run, 1, 90)
    follow(cli, suggestion(found, "skip").commands)
    assert rows_of(run, 1, 80) == planned[: 65 * 8] + planned[75 * 8 :]
    assert api.status(run).state == "complete"
    assert "abandoned by a rollback from step 75" in cli("diagnose", run).out
    assert api.diagnose(run, 66).history == 0
    assert api.diagnose(run, 66, history=1, top=8).rows[0].documents[0].text in {
        row.documents[0].text for row in found.rows
    }


def test_a_file_that_fills_a_stretch_of_steps_is_recovered_from_and_named(tmp_path):
    write_jsonl(tmp_path / "corpus" / "prose.jsonl", PROSE[:1200])
    write_jsonl(tmp_path / "corpus" / "crawl.jsonl", junk(900))
    config = write_config(tmp_path, HEALTHY | {"data": {"train": "corpus", "validation": 0}, "train.steps": 200})
    api.prepare(config)

    def unshuffled(direction):
        """Shuffling would spread the file over the whole run."""
        return patch("milepost.core.order.shuffle._permutation", lambda size, _: np.arange(size)[::direction])

    with unshuffled(1):
        prose_is_first = api.batch(config, 1).texts[0].startswith(PROSE[0])
    with unshuffled(1 if prose_is_first else -1):
        [recovery] = api.train(config).status.recoveries
        found = api.diagnose(config, recovery.onset_step + 1)
    assert found.cause.kind == "data"
    assert [(Path(file.file).name, file.stands_out) for file in found.files] == [("crawl.jsonl", True)]
    assert "crawl.jsonl" in suggestion(found, "leave out").text


def test_a_rate_that_rises_is_told_from_junk_and_lowered(cli, tmp_path):
    settings = RISING | {"train.steps": 200, "chunk.steps": 25, "train.on_divergence": "stop"}
    failure = cli("train", write_planted(tmp_path, overrides=settings))
    [command] = re.findall(r"milepost (diagnose .*)", failure.err)
    worst = api.diagnose(run := tmp_path / "run").worst[0]
    assert (worst.kind, worst.cause.kind) == ("divergence", "rate")

    shown = cli(*shlex.split(command)).out
    assert "Update / weights" in shown
    assert "its text is not hard" in " ".join(shown.split())
    assert "stands out" not in shown
    follow(cli, re.findall(r"(?m)^  (milepost .*)", shown))
    assert api.status(run).state == "complete"


def test_an_abandoned_step_shows_the_batch_that_it_had_then(cli, tmp_path):
    config = write_config(tmp_path, ADAMW | {"train.steps": 60, "chunk.steps": 10, "train.on_divergence": "recover"})
    with poisoned(config, range(45, 58)):
        planned = api.batch(config, 46).texts
        [recovery] = api.train(config).status.recoveries
        shutil.move(tmp_path / "corpus.jsonl", tmp_path / "gone")
        worst = api.diagnose(run := tmp_path / "run").worst[0]
        found = api.diagnose(run, 46)
        kept = api.diagnose(run, 46, history=0)
    assert (worst.first_step, worst.last_step, worst.history, worst.non_finite) == (45, recovery.last_step, 1, 10)

    def shows(diagnosis, texts):
        return all(document.text in texts[row.number - 1] for row in diagnosis.rows for document in row.documents)

    assert (shows(found, planned), shows(kept, planned)) == (True, False)
    assert shows(kept, api.batch(run, 46).texts)
    assert (found.loss, found.cause.kind, found.scorer.trained_on_batch) == (None, "data", False)
    assert "The run has left that batch out since." in found.notes
    shown = cli("diagnose", run, 46).out
    assert "This is the step 46 that recovery 1 abandoned" in shown
    assert "add --history 0" in shown
    assert "Give --history 0 or 1" in refused(cli, tmp_path, "diagnose", run, 46, "--history", 2)


@pytest.mark.parametrize("first", [3, 25], ids=["before any checkpoint", "later"])
def test_steps_that_failed_the_run_before_their_commit_are_listed_and_skipped(cli, tmp_path, first):
    config = write_config(tmp_path, ADAMW | {"chunk.steps": 20})
    with poisoned(config, range(first, first + 10)):
        assert cli("train", config).code == 3
        worst = api.diagnose(config).worst[0]
        assert (worst.first_step, worst.last_step, worst.kind, worst.non_finite) == (first, first + 9, "divergence", 10)
        found = api.diagnose(config, first)
        assert (found.recorded, found.scorer.step) == (None, 20 if first > 20 else None)
        follow(cli, suggestion(found, "skip").commands)
    assert not any(row.skipped for row in api.metrics(config))
    assert api.status(config).state == "complete"


@pytest.fixture
def crawl(tmp_path):
    """One file in five is junk, and every step has some of it."""
    for number in range(4):
        write_jsonl(tmp_path / f"crawl/{number}.jsonl", PROSE[number:4000:4])
    write_jsonl(tmp_path / "crawl/scans.jsonl", junk(1000))
    return HEALTHY | {"data": {"train": "crawl"}, "train.steps": 62, "train.batch_tokens": 1024}


def test_one_junk_file_among_good_ones_is_named_and_left_out(cli, tmp_path, crawl):
    api.train(config := write_config(tmp_path, crawl), stop_after_steps=60)
    step = api.diagnose(config).worst[0].first_step
    found = api.diagnose(config, step)
    assert [Path(file.file).name for file in found.files if file.stands_out] == ["scans.jsonl"]
    assert found.scorer.trained_on_batch
    assert "had trained on this batch" in found.scorer.description

    advice = suggestion(found, "leave out")
    assert f"move {tmp_path}/crawl/scans.jsonl out" in advice.text
    (tmp_path / "crawl/scans.jsonl").unlink()
    follow(cli, advice.commands)
    assert not any(file.stands_out or "scans" in file.file for file in api.diagnose(config, 61).files)


def test_junk_that_a_tokenizer_cuts_into_easy_tokens_stands_out_by_its_loss_per_byte(tmp_path, crawl):
    chance = random.Random(0)
    write_jsonl(tmp_path / "crawl/scans.jsonl", [base64.b32encode(chance.randbytes(20)).decode() for _ in range(500)])
    api.train(config := write_config(tmp_path, crawl, tokenizer={"vocab_size": 1024}), stop_after_steps=40)
    found = api.diagnose(config, 41)
    [scans] = [file for file in found.files if file.stands_out]
    assert Path(scans.file).name == "scans.jsonl"
    assert scans.loss < min(file.loss for file in found.files[1:]) + 0.5
    assert scans.file in [document.file for document in found.rows[0].documents]


def test_a_junk_source_is_dropped_from_a_mixture_and_its_schedule_without_the_corpus(cli, tmp_path, crawl):
    sources = [{"path": f"crawl/{name}.jsonl", "weight": 1} for name in ("0", "scans", "1")]
    schedule = [{"after_steps": 41, "weights": {"0.jsonl": 2, "scans.jsonl": 1, "1.jsonl": 1}}]
    settings = crawl | {"data": {"train": sources, "weight_schedule": schedule}, "train.steps": 42}
    api.train(write_config(tmp_path, settings), stop_after_steps=40)
    shutil.rmtree(tmp_path / "crawl")
    follow(cli, suggestion(api.diagnose(run := tmp_path / "run", 41), "leave out").commands)
    assert {file.source for file in api.diagnose(run, 42).files} == {"0.jsonl", "1.jsonl"}


def test_the_suggested_filter_takes_the_junk_out_of_the_run(cli, tmp_path):
    chance = random.Random(0)
    records = [{"text": text, "score": chance.uniform(2, 5)} for text in PROSE[:4000]]
    records += [{"text": text, "score": chance.uniform(0, 1)} for text in junk(600)]
    chance.shuffle(records)
    (tmp_path / "web.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = HEALTHY | {"data": {"train": "web.jsonl"}, "train.steps": 41, "train.batch_tokens": 2048}
    api.train(config := write_config(tmp_path, settings), stop_after_steps=40)
    follow(cli, suggestion(api.diagnose(config, 41), "where").commands)
    [funnel] = api.funnel(config)
    assert (funnel.filtered, funnel.kept) == (600, 4000)


def test_the_losses_of_rows_and_documents_are_those_of_transformers(tmp_path):
    unpadded = {"model.vocab_size": 257}  # An export leaves out the ids that pad the vocabulary.
    config = write_config(tmp_path, ADAMW | unpadded | {"train.seq_len": 256, "train.batch_tokens": 1024})
    api.train(config, stop_after_steps=5)
    api.export(config, tmp_path / "model", dtype="float32")
    ids = torch.tensor(api.batch(config, 6).rows)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(ids[:, :-1]).logits
    expected = F.cross_entropy(logits.transpose(1, 2), ids[:, 1:], reduction="none")

    found = api.diagnose(config, 6)
    assert [row.number - 1 for row in found.rows] == expected.mean(1).argsort(descending=True).tolist()
    assert max(len(row.documents) for row in found.rows) > 1
    for row in found.rows:
        by_document = expected[row.number - 1].split([document.targets for document in row.documents])
        assert [each.loss for each in row.documents] == pytest.approx(
            [float(each.mean()) for each in by_document], abs=0.02
        )
    api.train(config, stop_after_steps=1)
    assert found.loss == pytest.approx(list(api.metrics(config))[5].loss, rel=1e-5)


def test_text_and_names_cannot_drive_the_terminal_or_pass_for_a_command(cli, tmp_path):
    text = "\x1b]0;x\x07[bold]\n  milepost delete\r\u202e"
    write_jsonl(tmp_path / "odd/a\x1b[2J\n  milepost delete.jsonl", [f"{text}{number}" for number in range(100)])
    api.prepare(config := write_config(tmp_path, {"data.train": "odd", "train.seq_len": 64}))
    shown = cli("diagnose", config, 1).out
    assert "\\x1b]0;x\\x07[bold]" in shown
    assert not set(shown) & set("\x1b\x07\r\u202e")
    assert not re.search(r"(?m)^\s*milepost delete", shown)
    assert text in "".join(
        it["text"] for row in cli("diagnose", config, 1, "--json").json["rows"] for it in row["documents"]
    )


def test_a_stored_network_scores_only_when_trusted(cli, tmp_path):
    shutil.copy(Path(__file__).parents[3] / "examples/routed_ffn.py", tmp_path / "net.py")
    model = {"factory": "net.py:build", "options": {"width": 16, "layers": 1, "heads": 2, "experts": 2}}
    api.train(write_config(tmp_path, {"train.steps": 4}, model=model))
    assert cli("diagnose", run := tmp_path / "run").code == 0
    assert "--trust-code" in refused(cli, tmp_path, "diagnose", run, 2)
    assert cli("diagnose", run, 2, "--trust-code", "--json").json["scorer"]["step"] == 4


def test_weights_can_be_named_and_damaged_or_pruned_ones_are_explained(cli, tmp_path):
    api.train(write_config(tmp_path, {"train.steps": 6, "chunk.steps": 2}))
    run = tmp_path / "run"
    assert [api.diagnose(run, 5, checkpoint=step).scorer.step for step in (None, 6)] == [4, 6]
    assert "Choose one of the steps 2, 4, 6" in refused(cli, tmp_path, "diagnose", run, 5, "--checkpoint", 3)
    assert "Give a step from 1 to 6" in refused(cli, tmp_path, "diagnose", run, 7)
    assert "are for one step" in refused(cli, tmp_path, "diagnose", run, "--history", 0)
    flip_a_byte(run, checkpoint_file(run, 4, "weights-00000.safetensors"))
    assert api.diagnose(run, 5).scorer.step == 2

    api.branch(f"{run}@2", child := tmp_path / "child")
    assert f"were trained in {run}" in refused(cli, tmp_path, "diagnose", child, 2)
    assert api.diagnose(child, 3).rows == api.diagnose(run, 3).rows

    api.prune(run, for_export=True, yes=True)
    assert api.diagnose(run).steps == 6
    assert "pruned for export" in refused(cli, tmp_path, "diagnose", run, 5)


def test_a_run_with_stages_lists_each_and_takes_a_step_of_the_one_that_failed(cli, tmp_path):
    config = write_stages(tmp_path, longer={"train.steps": 14})
    api.train(config, stop_after_steps=8)
    with poisoned(tmp_path / "run/longer", range(3, 13)):
        assert cli("train", config).code == 3
        listed = api.diagnose(config)
        assert [(Path(stage.run).name, stage.steps) for stage in listed.runs] == [
            ("pretrain", 6),
            ("longer", 12),
            ("chat", 0),
        ]
        assert f"milepost diagnose {tmp_path}/run/longer 3\n" in cli("diagnose", config).out
        found = api.diagnose(config, 3)
        assert found.run == f"{tmp_path}/run/longer"
        follow(cli, suggestion(found, "skip").commands)
    assert api.status(tmp_path / "run/longer").state == "complete"


def test_a_sweep_lists_its_arms_and_an_arm_gets_no_command_that_would_change_it(cli, tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS)
    settings = {"train.steps": 30, "chunk.steps": 10, "model.layers": 1, "train.optimizer.name": "adamw"}
    api.sweep(write_config(tmp_path, settings), vary={"train.optimizer.lr": [0.01, 20]})
    sound, ruined = sorted(api.diagnose(tmp_path / "run").runs, key=lambda arm: arm.worst[0].kind == "divergence")
    assert (sound.worst[0].kind, ruined.worst[0].kind) == ("ordinary", "divergence")
    found = api.diagnose(ruined.run, ruined.worst[0].first_step)
    assert [(each.kind, each.commands) for each in found.suggestions] == [("rate", ())]
    assert "Name one of its arms" in refused(cli, tmp_path, "diagnose", tmp_path / "run", 3)


def test_a_run_that_has_used_up_its_recoveries_shows_the_batch_on_which_it_failed(cli, tmp_path):
    config = write_config(tmp_path, ADAMW | {"train.steps": 400, "train.on_divergence": "recover"})
    forward = Transformer.forward
    with patch.object(Transformer, "forward", lambda *given, **options: forward(*given, **options) * math.nan):
        [command] = re.findall(r"milepost (diagnose .*)", cli("train", config).err)
    found = cli(*shlex.split(command), "--json").json
    assert (found["history"], found["other_histories"]) == (0, [1, 2, 3, 4, 5])
