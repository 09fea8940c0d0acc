"""A large source gives only the parts that a run needs. The size from which a source counts as large is lowered."""

import functools
import gzip
import json
import logging
import random
import re
import shutil
import struct
from collections import Counter
from contextlib import ExitStack
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from milepost import api
from milepost.core.errors import BadInputError
from milepost.data.corpus import parts
from support.datasets import as_the_last_release, opened, prepare
from support.hub import NAME, Handler, entries, hub_serving
from support.loopback import http_server
from support.runs import rows_of, write_config, write_jsonl
from support.stages import write_stages

pytestmark = pytest.mark.usefixtures("quick")

LARGE = 400_000
TOPICS = 10
STEP_TOKENS = 2048
BASE = {"train.seq_len": 128, "train.batch_tokens": STEP_TOKENS, "train.steps": 20, "model.layers": 1}


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(parts, "WHOLE_BYTES", LARGE)
    monkeypatch.setattr(parts, "_PLACES", 32)
    monkeypatch.setattr(parts, "_SLICES", 8)


def documents(count=6000, mark="d"):
    """They are sorted by topic, and each starts with its number. No 20 letters in a row occur twice."""
    letters = np.random.default_rng(ord(mark)).integers(97, 123, (count, 80), np.uint8)
    return [f"{mark}{number:06} {row.tobytes().decode()}" for number, row in enumerate(letters)]


def in_shards(texts, count):
    return [texts[number * len(texts) // count : (number + 1) * len(texts) // count] for number in range(count)]


def write_shards(folder, texts, count=12):
    for number, shard in enumerate(in_shards(texts, count)):
        write_jsonl(folder / f"{number:03}.jsonl", shard)
    return folder.name


@pytest.fixture
def web(tmp_path):
    return write_shards(tmp_path / "web", documents())


def sample(folder, train, overrides=None, **top_level):
    return prepare(folder, train, BASE | (overrides or {}), **top_level)


def config_for(folder, train, overrides=None, **top_level):
    return write_config(folder, BASE | {"data.train": train} | (overrides or {}), **top_level)


def trained_on(prepared):
    return prepared.texts(prepared.dataset.train)


def held_out(prepared):
    return prepared.texts(prepared.dataset.validation)


def seen_by(run, first, last):
    """The numbers of the documents that start in those steps' rows."""
    rows = (bytes(min(token, 32) if token > 255 else token for token in row[:-1]) for row in rows_of(run, first, last))
    return [number for row in rows for number in re.findall(rb"[a-z]\d{6}", row)]


def as_parquet(folder, texts):
    for number, shard in enumerate(in_shards(texts, 3)):
        pyarrow.parquet.write_table(
            pyarrow.table({"text": shard}), folder / f"{number}.parquet", row_group_size=200, write_statistics=False
        )


def as_gzip(folder, texts):
    for number, shard in enumerate(in_shards(texts, 200)):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in shard)
        (folder / f"{number:03}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def as_arrays(folder, texts):
    for number, shard in enumerate(in_shards(texts, 100)):
        (folder / f"{number:03}.json").write_text(json.dumps([{"text": text} for text in shard]))


def as_archives(folder, texts):
    for number, shard in enumerate(in_shards(texts, 40)):
        write_shards(folder.parent / "loose", shard, 2)
        shutil.make_archive(str(folder / f"{number:03}"), "tar", folder.parent / "loose")


def as_text(folder, texts):
    (folder / "all.txt").write_text("\n<|endoftext|>\n".join(texts))


def as_megatron(folder, texts):
    lengths = np.array([len(text) + 1 for text in texts], "<i4")
    np.array([token for text in texts for token in (*text.encode(), 256)], "<u2").tofile(folder / "ids.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(texts), len(texts) + 1)
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    arrays = (lengths, offsets, np.arange(len(texts) + 1, dtype="<i8"))
    (folder / "ids.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


FORMATS = [write_shards, as_parquet, as_gzip, as_arrays, as_archives, as_text, as_megatron]


@pytest.mark.parametrize("count", [1, 2, 7, 100, 1000])
def test_the_order_has_every_number_once_and_starts_evenly_spread(count):
    order = list(parts.spread_order(count))
    assert sorted(order) == list(range(count))
    first = sorted(order[:16])
    assert max(np.diff([-1, *first, count])) <= count / 8 + 2


@pytest.mark.slow
@pytest.mark.parametrize("write", FORMATS)
def test_each_format_gives_enough_whole_documents_and_in_the_end_each_once(tmp_path, write):
    texts = documents(8000)
    (tmp_path / "web").mkdir()
    write(tmp_path / "web", texts)
    some = sample(tmp_path, "web")
    assert 20 * STEP_TOKENS < some.summary.train_tokens < 2 * 20 * STEP_TOKENS
    assert set(some.texts()) < set(texts)
    everything = sample(tmp_path, "web", {"train.steps": 1000, "data.validation": 0}, run="long")
    assert sorted(trained_on(everything)) == texts


def test_a_sorted_source_is_sampled_from_every_topic_alike(tmp_path, web):
    prepared = sample(tmp_path, web, {"train.steps": 40})
    topics = Counter(int(text[1:7]) * TOPICS // 6000 for text in prepared.texts())
    assert all(0.6 < topics[topic] * TOPICS / topics.total() < 1.4 for topic in range(TOPICS))
    (taken,) = prepared.summary.samples
    assert taken.total_bytes == sum(path.stat().st_size for path in (tmp_path / web).iterdir())
    assert taken.taken_bytes == prepared.summary.documents * len(json.dumps({"text": documents(1)[0]}) + "\n")
    assert 1.05 < prepared.summary.train_tokens / (40 * STEP_TOKENS) < 1.2


@pytest.mark.parametrize(
    "overrides", [{"train.steps": None, "train.epochs": 1}, {"data.train": {"path": "web", "max_tokens": "all"}}]
)
def test_a_run_in_epochs_and_all_take_the_whole_source(tmp_path, web, overrides):
    prepared = sample(tmp_path, web, overrides)
    assert sorted(prepared.texts()) == documents()
    assert not prepared.summary.samples


def test_a_small_source_is_what_it_is_with_all_even_beside_large_pictures(tmp_path):
    write_shards(tmp_path / "web", documents(3000))
    (tmp_path / "web/cover.png").write_bytes(bytes(LARGE))
    auto = sample(tmp_path, "web")
    whole = sample(tmp_path, {"path": "web", "max_tokens": "all"}, run="whole")
    assert (auto.summary, auto.dataset) == (whole.summary, whole.dataset)
    assert auto.summary.documents == 3000


@pytest.mark.slow
@pytest.mark.parametrize("how", ["earlier release", "epochs"])
def test_a_run_that_has_read_a_source_whole_goes_on_so(tmp_path, web, how):
    with ExitStack() as stack:
        length = {"train.steps": None, "train.epochs": 0.01}
        if how == "earlier release":
            stack.enter_context(as_the_last_release())
            length = {"train.steps": 3}
        api.train(config_for(tmp_path, web, length), stop_after_steps=1)
    before = opened(tmp_path / "run").dataset
    shutil.move(tmp_path / web, tmp_path / "moved")
    api.prepare(config_for(tmp_path, "moved"), amend=True)
    assert opened(tmp_path / "run").dataset == before


@pytest.mark.slow
def test_validation_and_a_trained_tokenizer_are_the_same_for_any_seed_and_length(tmp_path):
    texts = documents(300) * 10 + documents(3000, "e")
    random.Random(0).shuffle(texts)
    web = write_shards(tmp_path / "web", texts)
    short = sample(tmp_path, web, {"train.steps": 2}, tokenizer={"vocab_size": 300})
    long = sample(tmp_path, web, {"train.steps": 100}, tokenizer={"vocab_size": 300}, seed=5, run="long")
    assert long.plan.tokenizer_sha256 == short.plan.tokenizer_sha256
    assert long.plan.validation_text == short.plan.validation_text
    assert any(text.startswith("d") for text in held_out(long))  # These have copies in other parts.
    assert set(held_out(long)).isdisjoint(trained_on(long))
    assert Counter(trained_on(short)) < Counter(trained_on(long))


def test_copies_that_are_removed_do_not_count_towards_enough(tmp_path):
    texts = documents(1200) * 5
    random.Random(0).shuffle(texts)
    prepared = sample(tmp_path, write_shards(tmp_path / "web", texts), {"data.deduplicate": True, "train.steps": 35})
    assert len(set(trained_on(prepared))) * 89 == prepared.summary.train_tokens > 35 * STEP_TOKENS
    assert prepared.summary.samples[0].taken_bytes < 0.6 * prepared.summary.samples[0].total_bytes


@pytest.mark.slow
def test_what_a_filter_leaves_out_counts_neither_towards_enough_nor_towards_the_opening(tmp_path):
    records = [{"text": text, "score": number % 5} for number, text in enumerate(documents())]
    (tmp_path / "web.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    source = {"path": "web.jsonl", "where": {"score": 4}}
    prepared = sample(tmp_path, source)
    assert all(int(text[1:7]) % 5 == 4 for text in prepared.texts())
    assert 1 < prepared.summary.train_tokens / (20 * STEP_TOKENS) < 1.25
    filtered = sample(tmp_path, source, {"train.steps": 1}, run="filtered")
    plain = sample(tmp_path, "web.jsonl", {"train.steps": 1}, run="plain")
    assert filtered.summary.documents == pytest.approx(plain.summary.documents, rel=0.25)
    with pytest.raises(BadInputError, match="passes `where`") as refusal:
        sample(tmp_path, source | {"where": {"score": 7}}, run="none")
    assert "max_tokens: all" in refusal.value.remedy


@pytest.mark.parametrize("count", [1000, 6000], ids=["small", "large"])
def test_a_number_is_a_limit_whatever_the_size_and_the_length(tmp_path, count):
    source = {"path": write_shards(tmp_path / "web", documents(count)), "max_tokens": "30K"}
    prepared = sample(tmp_path, source, {"train.steps": None, "train.epochs": 2})
    assert 27_000 < 89 * prepared.summary.documents <= 30_000
    assert sample(tmp_path, source, run="steps").summary == prepared.summary


def test_validation_sources_take_no_limit(tmp_path, web):
    with pytest.raises(BadInputError, match="take no `max_tokens`"):
        sample(tmp_path, web, {"data.validation": {"path": "corpus.jsonl", "max_tokens": 100}})


def test_weighted_sources_give_by_their_weights_over_the_whole_schedule(tmp_path, web):
    code = write_shards(tmp_path / "code", documents(mark="c"))
    settings = {"train.steps": 60, "data.weight_schedule": [{"after_ratio": 0.5, "weights": {"web": 1, "code": 1}}]}
    prepared = sample(tmp_path, [{"path": web, "weight": 3}, {"path": code, "weight": 0}], settings)
    for stream, share in zip(prepared.dataset.train, (0.75, 0.25), strict=True):
        assert 1 < stream.tokens / (share * 60 * STEP_TOKENS) < 1.25


@pytest.mark.slow
def test_pooled_sources_give_by_their_sizes(tmp_path, web):
    write_shards(tmp_path / "code", documents(12_000, "c"))
    write_jsonl(tmp_path / "notes.jsonl", documents(3000, "n"))  # It is not large.
    prepared = sample(tmp_path, ["notes.jsonl", web, "code"], {"train.steps": 80})
    counts = Counter(text[0] for text in trained_on(prepared))
    assert [counts[mark] / counts.total() for mark in "ndc"] == pytest.approx([1 / 7, 2 / 7, 4 / 7], rel=0.1)
    assert 1 < prepared.summary.train_tokens / (80 * STEP_TOKENS) < 1.2
    assert [each.name for each in prepared.summary.samples] == ["notes.jsonl", "web", "code"]
    assert sample(tmp_path, ["notes.jsonl", web, "code"], {"train.steps": 80}).plan == prepared.plan


@pytest.mark.slow
@pytest.mark.parametrize("small", ["notes.jsonl", "notes.json", "filtered"])
def test_a_small_pooled_source_does_not_outweigh_a_sampled_one(tmp_path, small):
    write_shards(tmp_path / "web", documents(12_000))
    notes = documents(600, "n")
    write_jsonl(tmp_path / "notes.jsonl", notes)
    (tmp_path / "notes.json").write_text(json.dumps([{"text": text} for text in notes]))  # An array cannot be cut.
    if small == "filtered":  # A filter enlarges the opening.
        small = {"path": "notes.jsonl", "where": {"text": notes}}
    counts = Counter(text[0] for text in trained_on(sample(tmp_path, ["web", small])))
    # 600 of the 12,600 documents are 4.8%. The slack allows 6.2%, and the split a little more.
    assert 0.035 < counts["n"] / counts.total() < 0.066


@pytest.mark.slow
def test_plan_counts_the_parts_that_balance_a_pool(tmp_path):
    write_shards(tmp_path / "web", documents(12_000))
    (tmp_path / "notes.json").write_text(json.dumps([{"text": text} for text in documents(100, "n")]))
    estimate = api.plan(config := config_for(tmp_path, ["web", "notes.json"]), gpu="t4")
    api.prepare(config)
    (taken,) = api.status(config).dataset.samples
    assert estimate.samples[0].taken_bytes == pytest.approx(taken.taken_bytes, rel=0.05)
    assert 5 * 20 * STEP_TOKENS < taken.taken_bytes < taken.total_bytes / 2


def test_a_pooled_source_that_is_asked_for_whole_gives_all_and_moves_no_other(tmp_path, web):
    write_jsonl(tmp_path / "notes.jsonl", documents(100, "n"))
    prepared = sample(tmp_path, [web, {"path": "notes.jsonl", "max_tokens": "all"}])
    assert set(prepared.texts()) > set(documents(100, "n"))
    assert 1 < prepared.summary.train_tokens / (20 * STEP_TOKENS) < 1.2


def test_preparing_again_writes_nothing(tmp_path, web):
    (tmp_path / web / ".hidden").write_text("x")
    sample(tmp_path, web)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*.*")}
    sample(tmp_path, web)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*.*")} == written


@pytest.mark.slow
def test_a_source_is_known_by_its_parts_so_it_may_move_and_grow_but_not_be_divided_anew(tmp_path, web):
    api.train(config_for(tmp_path, web), stop_after_steps=1)
    run = tmp_path / "run"
    before = opened(run)
    shutil.copytree(tmp_path / web, tmp_path / "elsewhere")
    write_jsonl(tmp_path / "elsewhere/0000.jsonl", documents(500, "n"))
    api.train(config_for(tmp_path, "elsewhere"), stop_after_steps=1)
    assert opened(run).dataset == before.dataset

    api.prepare(config_for(tmp_path, "elsewhere", {"train.steps": 150}), amend=True)
    texts = opened(run).texts()
    assert len(set(texts)) == len(texts)
    assert set(before.texts()) < set(texts)
    assert any(text.startswith("n") for text in texts)

    text = trained_on(before)[0]
    for path in (tmp_path / "elsewhere").iterdir():
        if text in path.read_text():
            path.write_text(path.read_text().replace(text, text.upper()))
            edited = path.name
    with pytest.raises(BadInputError, match=f"{edited} changed"):
        api.train(config_for(tmp_path, "elsewhere", {"train.steps": 150}))
    with pytest.raises(BadInputError, match="differs from what"):
        api.train(config_for(tmp_path, write_shards(tmp_path / "anew", documents(), 5), {"train.steps": 150}))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["config", "run", "branch"])
def test_a_longer_run_takes_more_parts_and_repeats_nothing(tmp_path, web, how):
    api.train(config_for(tmp_path, web, {"train.steps": 10}), stop_after_steps=4)
    run = tmp_path / "run"
    before = opened(run)
    first_rows = rows_of(run, 1, 4)
    if how == "branch":
        api.branch(run, run := tmp_path / "branch", {"train.steps": 40})
    else:
        target = tmp_path / "config.yaml" if how == "config" else run
        with pytest.raises(BadInputError, match="More parts of web are taken"):
            api.prepare(target, {"train.steps": 40})
        api.prepare(target, {"train.steps": 40}, amend=True)
    assert rows_of(run, 1, 4) == first_rows
    assert max(Counter(seen_by(run, 1, 40)).values()) == 1
    assert opened(run).plan.validation_text == before.plan.validation_text
    api.train(config_for(tmp_path, web, {"train.steps": 40}, run=run.name), stop_after_steps=1)
    assert api.status(run).step == 5


@pytest.mark.slow
def test_a_higher_weight_takes_more_of_that_source_alone(tmp_path, web):
    code = write_shards(tmp_path / "code", documents(mark="c"))
    api.train(config_for(tmp_path, [{"path": web, "weight": 3}, {"path": code, "weight": 1}]), stop_after_steps=2)
    before = opened(tmp_path / "run")
    api.prepare(config_for(tmp_path, [{"path": web, "weight": 1}, {"path": code, "weight": 9}]), amend=True)
    assert opened(tmp_path / "run").dataset.train[0] == before.dataset.train[0]
    assert max(Counter(seen_by(tmp_path / "run", 1, 20)).values()) == 1


@pytest.mark.slow
def test_all_by_amendment_adds_the_rest_behind_what_is_taken(tmp_path, web):
    api.train(config_for(tmp_path, web), stop_after_steps=2)
    before = trained_on(opened(tmp_path / "run"))
    config = config_for(tmp_path, {"path": web, "max_tokens": "all"})
    with pytest.raises(BadInputError, match="max_tokens"):
        api.prepare(config)
    api.prepare(config, amend=True)
    after = opened(tmp_path / "run")
    assert trained_on(after)[: len(before)] == before
    assert after.summary.documents == 6000


@pytest.mark.slow
def test_an_extension_says_first_that_the_corpus_is_out_of_reach_and_can_be_made_good(tmp_path, web, caplog):
    api.train(config_for(tmp_path, web, {"train.steps": 10}), stop_after_steps=2)
    run = tmp_path / "run"
    shutil.move(tmp_path / web, tmp_path / "away")
    with pytest.raises(BadInputError, match=r"web is out of reach.* tokens will repeat"):
        api.prepare(run, {"train.steps": 40})
    with caplog.at_level(logging.WARNING):
        api.prepare(run, {"train.steps": 40}, amend=True)
    assert caplog.text.index("out of reach") < caplog.text.index("Amending")
    assert max(Counter(seen_by(run, 1, 40)).values()) > 1

    shutil.move(tmp_path / "away", tmp_path / web)
    stored = opened(run).dataset
    api.prepare(run)
    assert opened(run).dataset == stored
    api.prepare(run, amend=True)
    assert max(Counter(seen_by(run, 1, 40)).values()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("knows_the_run", [True, False])
def test_an_offset_leads_past_the_text_of_earlier_runs(tmp_path, web, knows_the_run):
    seen = Counter()
    validation = []
    for stage in range(3):
        settings = {"data.offset_tokens": stage * 12 * STEP_TOKENS, "train.steps": 12}
        if knows_the_run and stage:
            settings["init_from"] = f"{tmp_path}/stage{stage - 1}@1"
        api.train(config_for(tmp_path, web, settings, run=f"stage{stage}"), stop_after_steps=1)
        prepared = opened(tmp_path / f"stage{stage}")
        seen.update(seen_by(tmp_path / f"stage{stage}", 1, 12))
        validation.append(held_out(prepared))
        assert set(validation[0]).isdisjoint(trained_on(prepared))
        assert prepared.summary.train_tokens < 1.3 * 12 * STEP_TOKENS
    assert max(seen.values()) == 1
    assert validation[0] == validation[1] == validation[2] != []


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", ["auto", "all"])
def test_after_a_run_that_took_everything_an_offset_goes_on_in_its_rows(tmp_path, web, max_tokens):
    source = {"path": web, "max_tokens": max_tokens}
    api.train(config_for(tmp_path, source, {"train.steps": 240}), stop_after_steps=1)
    settings = {"data.offset_tokens": 30 * STEP_TOKENS, "init_from": f"{tmp_path}/run@1", "train.steps": 5}
    api.prepare(config_for(tmp_path, web, settings, run="later"))
    assert rows_of(tmp_path / "later", 1, 5) == rows_of(tmp_path / "run", 31, 35)


@pytest.mark.slow
def test_a_later_run_says_when_it_must_take_parts_of_the_earlier_one(tmp_path, web, caplog):
    api.train(config_for(tmp_path, web, {"train.steps": 190}), stop_after_steps=1)
    settings = {"data.offset_tokens": 190 * STEP_TOKENS, "init_from": f"{tmp_path}/run@1", "train.steps": 60}
    later = sample(tmp_path, web, settings, run="later")
    assert "some of their text repeats" in caplog.text
    assert later.summary.train_tokens > 60 * STEP_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize(("count", "least_new"), [(10, 10), (3000, 100)], ids=["whole", "sampled"])
def test_an_offset_passes_over_a_small_pooled_source_unless_it_is_new(tmp_path, web, count, least_new):
    write_jsonl(tmp_path / "old.jsonl", documents(count, "o"))
    api.train(config_for(tmp_path, [web, "old.jsonl"]), stop_after_steps=1)
    write_jsonl(tmp_path / "new.jsonl", documents(count, "n"))
    settings = {"data.offset_tokens": 20 * STEP_TOKENS, "init_from": f"{tmp_path}/run@1"}
    later = sample(tmp_path, [web, "old.jsonl", "new.jsonl"], settings, run="later")
    assert len(set(later.texts()) & set(documents(count, "n"))) >= least_new
    assert set(trained_on(later)).isdisjoint(opened(tmp_path / "run").texts())
    assert sample(tmp_path, [web, "old.jsonl", "new.jsonl"], settings, run="later").plan == later.plan


@pytest.mark.slow
def test_stages_on_one_corpus_share_no_text_even_after_the_first_is_extended(tmp_path, web):
    train = {"steps": 6, "seq_len": 128, "batch_tokens": STEP_TOKENS}
    stages = [{"name": name, "data": {"train": web}, "train": train} for name in "abc"]
    stages[1]["train"] = train | {"seq_len": 256}

    def assert_apart():
        runs = [opened(tmp_path / "run" / name) for name in "abc"]
        assert max(Counter(text for run in runs for text in trained_on(run)).values()) == 1
        assert held_out(runs[0]) == held_out(runs[1]) == held_out(runs[2])

    api.prepare(config := write_stages(tmp_path, stages))
    assert_apart()
    api.train(config, stop_after_steps=2)
    api.prepare(tmp_path / "run/a", {"train.steps": 20}, amend=True)
    api.prepare(tmp_path / "run")
    assert_apart()


@pytest.mark.slow
def test_plan_says_beforehand_what_prepare_then_takes(tmp_path, web, cli):
    config = config_for(tmp_path, web, {"train.steps": 60})
    estimate = api.plan(config)
    api.prepare(config)
    (taken,) = api.status(config).dataset.samples
    assert estimate.samples[0].taken_bytes == pytest.approx(taken.taken_bytes, rel=0.05)
    assert estimate.epochs == pytest.approx(1 / 1.1, rel=0.05)
    assert re.search(r"takes +\S+ kB of the 606 kB of web \(\S+%\), in \d+ parts", cli("status", config).out)


@pytest.mark.slow
def test_parts_that_are_not_taken_are_not_downloaded(tmp_path, monkeypatch):
    shard = write_jsonl(tmp_path / "shard.jsonl", documents(10_000)).read_bytes()
    files = {f"data/{number:03}.jsonl": shard for number in range(200)}
    sent = Counter()
    reply = Handler.reply

    def counted_reply(handler, content, *arguments):
        if isinstance(content, bytes):
            sent[handler.path] += len(content)
        reply(handler, content, *arguments)

    monkeypatch.setattr(Handler, "reply", counted_reply)
    listed = entries(files)
    monkeypatch.setattr("support.hub.entries", lambda _: listed)  # It would hash every file for each request.
    monkeypatch.setattr(parts, "WHOLE_BYTES", 20_000_000)
    with hub_serving(files) as endpoint:
        source = {"path": f"hf://datasets/{NAME}", "storage_options": {"endpoint": endpoint, "token": False}}
        (taken,) = sample(tmp_path, source).summary.samples
    assert len(sent) <= taken.parts + 1  # One more file shows how the source can be cut.
    assert max(sent.values()) < len(shard)
    assert sent.total() < 200 * len(shard) / 40


@pytest.mark.slow
def test_a_web_server_that_cannot_send_ranges_gives_whole_files(tmp_path):
    write_shards(tmp_path / "web", documents(), 30)
    with http_server(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        prepared = sample(tmp_path, f"http://127.0.0.1:{server.server_port}/web/*.jsonl")
    assert prepared.summary.documents == 200 * prepared.summary.samples[0].parts < 1000


@pytest.mark.slow
def test_the_arms_of_a_sweep_over_lengths_score_the_same_text(tmp_path, web):
    api.sweep(config_for(tmp_path, web), vary={"train.steps": [2, 12]})
    short, long = sorted(map(opened, (tmp_path / "run/arms").iterdir()), key=lambda arm: arm.summary.train_tokens)
    assert short.summary.train_tokens < long.summary.train_tokens
    assert held_out(short) == held_out(long) != []
