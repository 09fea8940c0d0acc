import csv
import io
import random
from unittest.mock import patch

import pytest

from milepost import api
from milepost.storage.run import history, ledger
from milepost.storage.run.ledger import Writer, entries, open_run
from milepost.storage.store import open_store
from support.poison import poisoned
from support.runs import write_config


def lengthen(store, choose):
    """Adds 150 entries, of the kinds that `choose` gives."""
    head, state = open_run(store)
    writer, template = Writer(store, head), state.latest
    for _ in range(150):
        state, kind = writer.state, choose(writer.state)
        due = [kept for kept in state.checkpoints if kept.awaits_evaluation]
        if kind == "evaluation" and due:
            scored = due[-1].replace(evaluation=template.evaluation.replace(loss=random.random()))
            kept = tuple(scored if each.id == scored.id else each for each in state.checkpoints)
            writer.append(kind, state.replace(checkpoints=kept), checkpoint=scored)
        elif kind in ("commit", "evaluation"):
            name, parent = writer.new_checkpoint_id(), state.latest
            rows = history.save_rows(store, name, [])
            writer.commit(
                template.replace(id=name, parent=parent.id, step=parent.step + 1, metrics=rows, evaluation=None), state
            )
        else:
            writer = Writer(store, open_run(store)[0]) if kind == "claim" else writer
            writer.append(
                kind,
                state.replace(checkpoints=state.checkpoints[: -1 if kind == "rollback" else None] or state.checkpoints),
            )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_skimming_misses_no_chunk_no_evaluation_and_no_other_entry(quick, tmp_path, seed):
    api.train(write_config(tmp_path, {"keep.last": 2 + seed % 3, "keep.best": seed % 2}), stop_after_steps=1)
    random.seed(seed)
    kinds = ["commit"] * 4 + ["evaluation"] * 20 + ["claim", "fault", "rollback"]
    lengthen(store := open_store(str(tmp_path / "run")), lambda _: random.choice(kinds))
    head = open_run(store)[0]
    skimmed, whole = list(ledger.notable_entries(store, head, range(head.next_slot))), list(entries(store, head))
    assert history.lineage(store, head, skimmed) == history.lineage(store, head, whole)
    assert {read.entry.kind for read in whole if read not in skimmed} == {"commit", "evaluation"}


def test_an_unbroken_run_is_read_from_a_sixth_of_its_entries(quick, tmp_path):
    api.train(write_config(tmp_path), stop_after_steps=1)
    lengthen(store := open_store(str(tmp_path / "run")), lambda _: "evaluation")
    with patch.object(ledger, "read_entry", side_effect=ledger.read_entry) as read:
        assert len(history.lineage(store, open_run(store)[0])) == 76
    assert read.call_count <= 150 / 6 + 10


def test_the_csv_is_what_the_csv_module_writes(cli, tmp_path):
    with poisoned(config := write_config(tmp_path, {"chunk.steps": 15, "keep.milestones": [0]}), [3]):
        api.train(config)
    dumped = [row.model_dump() for row in api.metrics(config)]
    rows = [dumped[0], *(row.values() for row in dumped)]
    csv.writer(expected := io.StringIO(), lineterminator="\n").writerows(rows)
    assert cli("metrics", config, "--csv").out == expected.getvalue()
    assert "non-finite loss" in expected.getvalue()
