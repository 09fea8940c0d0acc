"""The layers' statistics are stored in a chunk's metrics file, beside its columns."""

import json
import math

import pytest

from milepost import api
from milepost.core.records import LayerStats, StepRow
from milepost.storage.run import history
from milepost.storage.store import open_store
from support.runs import layers_of, result_of, write_config

STATS = LayerStats(
    step=2,
    names=("embedding", "block 0", "head"),
    weight_norm=(4.0, 8.0, 0.0),
    grad_norm=(1.5e-07, math.inf, math.nan),
    update_norm=(1.0, None, 0.0),
    activation_rms=(0.02, 3e12, None),
    max_attention_logit=(None, None, None),
    max_output_logit=math.inf,
)


def row_of(step, layers=None):
    empty = dict.fromkeys(("words", "auxiliary_loss", "skipped", "mfu"))
    ones = dict.fromkeys(StepRow.model_fields, 1)
    return StepRow.model_validate(ones | empty | {"step": step, "layers": layers})


def test_rows_come_back_with_their_layers_even_where_those_are_not_finite(tmp_path):
    store = open_store(str(tmp_path))
    file = history.save_rows(store, "a", [row_of(1), row_of(2, STATS), row_of(3)])
    first, second, third = history.rows_with_layers(store, [file])
    assert (first, second.replace(layers=None), third) == (row_of(1), row_of(2), row_of(3))
    assert repr(second.layers) == repr(STATS)  # NaN equals nothing.
    assert second.layers.update_ratio == (0.25, None, None)
    json.loads(store.fetch(file), parse_constant=pytest.fail)


def test_layers_are_no_column(tmp_path):
    store = open_store(str(tmp_path))
    plain, measured = (
        history.save_rows(store, name, [row_of(2, stats)]) for name, stats in (("a", None), ("b", STATS))
    )
    assert list(history.chunk_cells(store, [measured])) == list(history.chunk_cells(store, [plain]))
    assert list(history.chunk_columns(store, [measured])) == list(history.chunk_columns(store, [plain]))
    assert row_of(2, STATS).model_dump_json() == row_of(2).model_dump_json()


def test_a_file_of_an_earlier_release_has_no_layers():
    assert history.layers_in(b'{"format_version":1,"columns":{"step":[1]},"content_sha256":"0"}') == []


@pytest.mark.slow
def test_a_run_stores_the_same_layers_in_any_chunks_and_has_the_same_bits_without(quick, tmp_path):
    settings = {"train.steps": 21, "train.ffn_dropout": 0.1}
    cut = write_config(tmp_path / "cut", settings | {"chunk.steps": 10})
    api.train(cut, stop_after_steps=9)
    api.train(cut)
    api.train(write_config(tmp_path / "whole", settings))
    api.train(off := write_config(tmp_path / "off", settings), {"log.layers_every_steps": "off"})
    assert [stats.step for stats in layers_of(tmp_path / "cut/run")] == [10, 20]
    assert layers_of(tmp_path / "cut/run") == layers_of(tmp_path / "whole/run")
    assert layers_of(tmp_path / "off/run") == []
    assert result_of(cut) == result_of(off)
