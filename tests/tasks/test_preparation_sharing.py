"""Preparation does nothing twice: across restarts, added files, runs that share a store, and workers."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect_dask import DaskTaskRunner

from milepost import api
from milepost.core.errors import BadInputError, DamagedError
from milepost.data.corpus import ranges
from milepost.data.dataset import leases, pieces, tokenizing
from milepost.flows import prepare as prepare_flow
from milepost.monitoring.events import Advanced
from milepost.storage.store import open_store
from milepost.tasks import tokenize
from support.datasets import opened, prepare
from support.formats import COMPRESSORS, jsonl, records_of, write
from support.processes import wait_until
from support.quick import in_one_process
from support.runs import DOCUMENTS, files_of, flip_a_byte, write_config, write_jsonl

CHARACTERS = sum(map(len, DOCUMENTS))
LINES = jsonl(records_of(DOCUMENTS))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "SPAN_CHARACTERS", 2000)
    monkeypatch.setattr(ranges, "RANGE_BYTES", 10_000)
    monkeypatch.setattr(tokenize, "_POLL_SECONDS", 0.02)


@pytest.fixture
def encoded(quick, small_pieces, monkeypatch):
    """Every text that is tokenized for the store."""
    texts, encode = [], tokenizing.encode_groups

    def noted(groups, tokenizer):
        texts.extend(item.text for items, _ in groups for item in items)
        return encode(groups, tokenizer)

    monkeypatch.setattr(tokenizing, "encode_groups", noted)
    return texts


def stop_at(share):
    def subscriber(event):
        if isinstance(event, Advanced) and event.stage == "tokenize" and event.done >= share * event.total:
            signal.raise_signal(signal.SIGTERM)

    return subscriber


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", LINES), ("a.jsonl.gz", COMPRESSORS[".gz"](LINES)), ("a.txt", "\n%%\n".join(DOCUMENTS))],
    ids=["lines", "archive", "text"],
)
@pytest.mark.slow
def test_a_restart_inside_one_file_tokenizes_only_the_rest(encoded, tmp_path, name, content):
    source = {"path": str(write(tmp_path, {name: content})), "separator": "%%"}
    config = write_config(tmp_path, {"data.train": source})
    assert api.prepare(config, subscribers=[stop_at(0.5)]).reason == "signal"
    assert 0 < len("".join(encoded)) < 0.8 * CHARACTERS
    api.prepare(config)
    assert len("".join(encoded)) == CHARACTERS
    assert opened(config).dataset == prepare(tmp_path, source, run="unbroken").dataset
    assert sorted(opened(config).texts()) == sorted(DOCUMENTS)


def test_a_restart_does_not_read_finished_portions(encoded, tmp_path, monkeypatch):
    api.prepare(config := write_config(tmp_path), subscribers=[stop_at(0.6)])
    starts, read = [], tokenizing.read_file
    monkeypatch.setattr(tokenizing, "read_file", lambda *given: starts.append(given[2].start) or read(*given))
    api.prepare(config)
    assert min(starts) > 0.4 * (tmp_path / "corpus.jsonl").stat().st_size


def test_progress_runs_to_the_end_of_each_stage(encoded, tmp_path):
    api.prepare(write_config(tmp_path), subscribers=[(events := []).append])
    for stage in ("read", "tokenize", "pack"):
        shares = [event.done / event.total for event in events if isinstance(event, Advanced) and event.stage == stage]
        assert shares == sorted(shares)
        assert shares[-1] == 1


def test_adding_a_file_tokenizes_only_that_file(encoded, tmp_path):
    write(tmp_path / "corpus", {f"{number}.txt": text for number, text in enumerate(DOCUMENTS[:40])})
    prepare(tmp_path, "corpus")
    encoded.clear()
    write(tmp_path / "corpus", {"new.txt": "A new document."})
    prepared = prepare(tmp_path, "corpus")
    assert encoded == ["A new document."]
    assert prepared.dataset == prepare(tmp_path, "corpus", run="at-once").dataset


def test_the_pieces_before_a_bad_record_are_kept(encoded, tmp_path):
    write(tmp_path, {"a.jsonl": LINES + b"{broken\n"})
    with pytest.raises(BadInputError, match=f"a.jsonl, line {len(DOCUMENTS) + 1}: "):
        prepare(tmp_path, "a.jsonl")
    assert len("".join(encoded)) > 0.9 * CHARACTERS
    assert prepare(tmp_path, {"path": "a.jsonl", "bad_records": "skip"}).summary.skipped == 1
    assert sorted(encoded) == sorted(DOCUMENTS)


def test_a_damaged_piece_is_named_and_made_again_once_deleted(encoded, tmp_path):
    api.prepare(write_config(tmp_path), subscribers=[stop_at(1)])
    data = open_store(str(tmp_path / "run/data"))
    piece = next(path for path in files_of(data.url) if path.startswith("pieces") and path.endswith(".bin"))
    flip_a_byte(data.url, piece)
    with pytest.raises(DamagedError, match=piece):
        prepare(tmp_path)
    data.delete(piece)
    encoded.clear()
    assert sorted(prepare(tmp_path).texts()) == sorted(DOCUMENTS)
    assert 0 < len("".join(encoded)) < 0.2 * CHARACTERS


def test_a_file_that_changes_while_it_is_read_is_refused(encoded, tmp_path):
    def append(event):
        if isinstance(event, Advanced) and event.stage == "tokenize":
            write_jsonl(tmp_path / "corpus.jsonl", [*DOCUMENTS, "More."])

    with pytest.raises(BadInputError, match="changed while it was being read"):
        api.prepare(write_config(tmp_path), subscribers=[append])


def test_a_later_run_finds_the_work_in_a_shared_store(encoded, tmp_path, place):
    first = prepare(tmp_path, overrides={"data.store": place})
    second = prepare(tmp_path, overrides={"data.store": place, "data.validation": 0.2}, run="second")
    assert sorted(encoded) == sorted(DOCUMENTS)
    assert second.summary.validation_tokens > first.summary.validation_tokens


def test_runs_that_prepare_at_the_same_time_divide_the_work(encoded, tmp_path, place):
    both_at_work = threading.Barrier(2, timeout=120)

    def run(config):
        met = []

        def meet(event):
            if isinstance(event, Advanced) and event.stage == "tokenize" and not met:
                met.append(both_at_work.wait())

        return api.prepare(config, subscribers=[meet]).status.dataset

    configs = [write_config(tmp_path, {"data.store": place}, f"{name}.yaml", run=name) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, configs)
    assert first == second
    assert sorted(encoded) == sorted(DOCUMENTS)


def test_a_lease_passes_on_when_it_is_released_or_its_holder_falls_silent(tmp_path, monkeypatch):
    first, second, restarted = (leases.Leases(open_store(str(tmp_path)), run) for run in "aba")
    assert [first.take("x"), second.take("x"), restarted.take("x")] == [True, False, True]
    first.release("x")
    assert [second.take("x"), second.take("x")] == [False, True]  # first it must look for the result
    assert not first.take("x")
    monkeypatch.setattr(leases, "LEASE_SECONDS", -60)
    assert first.take("x")


def test_a_dask_cluster_gives_the_dataset_of_one_process(prefect, tmp_path, monkeypatch):
    monkeypatch.setattr("milepost.data.dataset.assignments._MOST_FILES", 10)
    write(tmp_path / "corpus", {f"{number}.txt": text for number, text in enumerate(DOCUMENTS[:40])})
    settings = {"data.train": "corpus", "tokenizer": {"vocab_size": 400}, "train.steps": 2}
    alone = write_config(tmp_path, settings, "alone.yaml", run="alone")
    with in_one_process():
        api.prepare(alone)

    monkeypatch.setattr(tokenizing, "tokenize", None)  # so that only another process can do it
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    on_dask = prepare_flow.with_options(task_runner=DaskTaskRunner(cluster_kwargs=cluster))
    state = on_dask(str(spread := write_config(tmp_path, settings)), return_state=True)
    assert state.is_completed()
    assert opened(spread).dataset == opened(alone).dataset

    def completed_pieces():
        this_run = FlowRunFilter(id={"any_": [state.state_details.flow_run_id]})
        with get_client(sync_client=True) as client:
            runs = client.read_task_runs(flow_run_filter=this_run)
        return sorted(run.name for run in runs if "piece" in run.name and run.state.is_completed())

    wait_until(lambda: completed_pieces() == [f"tokenize-piece {n}/4" for n in range(1, 5)], explain=completed_pieces)
