"""Once they are packed, the store holds the tokens once, and can still pack them in any other way."""

import shutil
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core.errors import DamagedError
from milepost.data.dataset import pieces, shards, split, tokenizing
from milepost.storage.store import Store
from support.datasets import opened, prepare
from support.formats import write
from support.runs import DOCUMENTS, files_of, write_config, write_jsonl

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def small(monkeypatch):
    for module, name, value in [
        (pieces, "SPAN_CHARACTERS", 5000),
        (pieces, "_RUN_TOKENS", 2000),
        (shards, "BLOCK_TOKENS", 500),
        (shards, "SHARD_BLOCKS", 12),
        (split, "LONG_DOCUMENT", 2000),
    ]:
        monkeypatch.setattr(module, name, value)


def test_the_store_holds_the_tokens_once(tmp_path, place):
    write_jsonl(tmp_path / "corpus.jsonl", [f"{number} {text}" for number in range(40) for text in DOCUMENTS])
    summary = prepare(tmp_path, run=place).summary
    # A token takes two bytes, and two bits for its flags.
    once = 2.25 * (summary.train_tokens + summary.validation_tokens)
    assert once < sum(map(len, files_of(f"{place}/data").values())) < 1.03 * once


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.slow
def test_packing_is_undone_without_the_corpus(small, tmp_path, share):
    write_jsonl(tmp_path / "corpus/a.jsonl", DOCUMENTS + DOCUMENTS[:30])
    write(tmp_path / "corpus", {"book.txt": "\n".join(DOCUMENTS[:60]), "empty.txt": "", "one.txt": "1"})
    expected = prepare(tmp_path, "corpus", {"data.validation": share}, run="at-once").dataset
    prepare(tmp_path, "corpus", {"data.validation": 0.1, "data.deduplicate": True})
    shutil.rmtree(tmp_path / "corpus")
    assert not list(tmp_path.glob("run/data/pieces/*/*.*"))
    api.prepare(tmp_path / "run", {"data.validation": share, "data.deduplicate": False})
    assert opened(tmp_path / "run").dataset == expected


def test_a_deleted_shard_costs_only_its_own_text(small, tmp_path, place):
    prepared = prepare(tmp_path, run=place)
    before = files_of(f"{place}/data")
    prepared.data.delete(prepared.dataset.shards[1].path)
    with patch.object(tokenizing, "encode_groups", wraps=tokenizing.encode_groups) as encode:
        api.prepare(place)
    again = [item.text for call in encode.call_args_list for items, _ in call.args[0] for item in items]
    assert 0 < len(again) < len(DOCUMENTS) / 2
    assert files_of(f"{place}/data") == before


def test_a_deleted_shard_is_named_where_the_corpus_is_gone(tmp_path):
    prepared = prepare(tmp_path)
    prepared.data.delete(shard := prepared.dataset.shards[0].path)
    (tmp_path / "corpus.jsonl").unlink()
    with pytest.raises(DamagedError, match=f"{shard} is missing, and cannot be made again"):
        api.prepare(tmp_path / "run")


@pytest.mark.slow
def test_a_run_reads_on_when_another_packs_and_deletes_the_pieces(small, tmp_path):
    shared, packed = {"data.store": "shared"}, []

    def overtake(event):
        if isinstance(event, api.Advanced) and event.stage == "pack" and not packed:
            packed.append(prepare(tmp_path, overrides=shared | {"data.validation": 0.2}, run="other"))

    api.prepare(config := write_config(tmp_path, shared, "slow.yaml"), subscribers=[overtake])
    assert packed
    assert opened(config).dataset == prepare(tmp_path, run="alone").dataset


class Killed(BaseException):
    pass


@pytest.mark.parametrize("deduplicate", [False, True])
@pytest.mark.slow
def test_a_kill_at_any_write_or_deletion_changes_nothing(tmp_path, monkeypatch, deduplicate):
    monkeypatch.setattr(pieces, "SPAN_CHARACTERS", 40_000)
    write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS + DOCUMENTS[:9])
    settings = {"data.deduplicate": deduplicate}
    expected, count = prepare(tmp_path, overrides=settings, run="unbroken"), 0

    def failing(method):
        def call(store, *arguments):
            nonlocal left
            if store.url.endswith("/data") and (left := left - 1) < 0:
                raise Killed
            return method(store, *arguments)

        return call

    while True:
        left, count = count, count + 1
        config = write_config(tmp_path, settings, run=f"run-{count}")
        try:
            with patch.multiple(Store, **{it: failing(getattr(Store, it)) for it in ("write", "create", "delete")}):
                api.prepare(config)
            break
        except Killed:
            api.prepare(config)
        assert (opened(config).summary, opened(config).dataset) == (expected.summary, expected.dataset)
        assert not list(tmp_path.glob(f"run-{count}/data/pieces/*/*.bin"))
    assert count > 10
