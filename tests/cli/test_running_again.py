"""Each command that writes is killed at every change that it makes to the store, and is then run again."""

import itertools
import json
import shutil

import pytest
import torch

from milepost import api
from support.crashes import after_a_kill, killed_at
from support.quick import in_one_process
from support.runs import DOCUMENTS, entries_of, files_of, garbage_in, result_of, rows_of, write_config, write_jsonl

SETTINGS = {"train.steps": 8, "chunk.steps": 2, "model.layers": 1, "evaluate.tokens": 32, "keep.last": 4}
NETWORK = """
from torch.nn import Embedding, Linear, Sequential

def build(vocab_size):
    return Sequential(Embedding(vocab_size, 4), Linear(4, vocab_size))
"""

# `run` is at step 6 of 8, `done` is complete, `back` is rolled back, and `grid` is a sweep that is under way.
COMMANDS = {
    "init": "init new.yaml --data corpus.jsonl",
    "prepare": "prepare config.yaml --set run=new",
    "prepare an amendment": "prepare run --amend --set data.train=other.jsonl",
    "train": "train config.yaml --set run=new --set train.steps=4",
    "train an amendment": "train run --amend --set seed=1",
    "train from weights": "train config.yaml --set run=new --set train.steps=2 --set init_from=./done",
    "branch": "branch run@4 new --anneal 2",
    "branch to other data": "branch run new --set data.train=other.jsonl",
    "import": "import theirs.pt own.yaml",
    "rollback": "rollback run@2",
    "rollback to the start": "rollback run@0",
    "undo": "rollback back --undo",
    "pause": "pause run",
    "prune": "prune back --set keep.last=2 --yes",
    "prune for export": "prune done --for-export --yes",
    "delete": "delete back --yes",
    "sweep": "sweep config.yaml --set run=new --set train.steps=2 --vary seed=0,1 --halve-at 1",
    "pause a sweep": "pause grid",
    "prune a sweep": "prune grid --set keep.last=2 --yes",
    "delete a sweep": "delete grid --yes",
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Runs store their paths, so each try is made in `world`, from the copy beside it."""
    world = tmp_path_factory.mktemp("again") / "world"
    write_jsonl(world / "corpus.jsonl", DOCUMENTS[:40])
    write_jsonl(world / "other.jsonl", DOCUMENTS[40:80])
    config = write_config(world, SETTINGS)
    with in_one_process():
        api.train(config, stop_after_steps=6)
        api.train(shutil.copytree(world / "run", world / "done"))
        api.rollback(f"{shutil.copytree(world / 'done', world / 'back')}@6")
        api.sweep(config, {"run": str(world / "grid")}, vary={"seed": [0]})
        api.sweep(world / "grid", vary={"seed": [1]}, train=False)

    (world / "net.py").write_text(NETWORK)
    own = json.loads(config.read_text()) | {"run": "new", "model": {"factory": "net.py:build", "vocab_size": 260}}
    (world / "own.yaml").write_text(json.dumps(own))
    exec(NETWORK, namespace := {})
    optimizer = torch.optim.AdamW((network := namespace["build"](260)).parameters())
    network(torch.arange(9)).sum().backward()
    optimizer.step()
    torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": 5}, world / "theirs.pt")
    return world.rename(world.with_name("template"))


def outcome_in(world):
    """What each run holds and will train on next, and every file that belongs to no run."""
    runs = {}
    for status in api.list_runs(world):
        state = entries_of(status.run)[-1].state
        has_next_batch = status.total_steps and status.step < status.total_steps
        runs[status.run] = (
            status.model_dump(include={"state", "checkpoints", "set_aside", "validation_loss", "lineage", "error"}),
            (state.config, state.plan, state.reduced),
            result_of(status.run),
            has_next_batch and rows_of(status.run, status.step + 1, status.step + 1),
            [path for path in garbage_in(status.run) if not path.startswith("control/")],
            sorted(path.rpartition("/")[2] for path in files_of(status.run) if path.endswith(".safetensors")),
        )
    return runs, {path for path in files_of(world) if not f"{world}/{path}".startswith(tuple(f"{it}/" for it in runs))}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_command_that_is_killed_finishes_when_run_again_and_then_has_nothing_to_do(
    cli, template, monkeypatch, command
):
    world, arguments = template.with_name("world"), command.split()
    # Only the runs that it names are copied, since each is read again after every kill.
    named = {word.partition("@")[0].rpartition("/")[2] for word in arguments}

    def start_afresh():
        shutil.rmtree(world, ignore_errors=True)
        shutil.copytree(template, world, ignore=shutil.ignore_patterns(*{"run", "done", "back", "grid"} - named))
        monkeypatch.chdir(world)

    def succeed():
        result = cli(*arguments)
        assert result.code == 0, result.err

    start_afresh()
    before = outcome_in(world)
    succeed()
    unbroken = outcome_in(world)
    assert unbroken != before

    for number in itertools.count():
        start_afresh()
        with killed_at(number) as struck:
            succeed()
        with after_a_kill():
            succeed()
        assert outcome_in(world) == unbroken, f"after a kill at change {number}"
        files = files_of(world)
        succeed()
        assert files_of(world) == files, f"after a kill at change {number}"
        if not struck:
            break
    assert number > 0
