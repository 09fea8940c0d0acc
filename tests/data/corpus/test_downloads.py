"""Data sets as people download them: splits, placeholders and the shapes of records."""

import json
import logging
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core.config import Data
from milepost.core.errors import BadInputError
from milepost.data.corpus.documents import Turn
from milepost.data.corpus.inventory import files_to_score, list_sources, survey
from milepost.data.corpus.reading import read_file, skip_counter_for
from milepost.data.corpus.rules import Rules
from support.datasets import read_source
from support.formats import jsonl, parquet, write
from support.runs import DOCUMENTS, result_of, write_config, write_jsonl

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: [en/a-*, en/b-*]}
  - {split: holdout, path: en/c-*}
- config_name: de
  data_dir: de
---
# A card
"""


def shards(folder, *names, **others):
    """Each file holds its own name as its text."""
    write(folder, {name: name if name.endswith(".txt") else jsonl([{"text": name}]) * 9 for name in names} | others)


def chosen(folder, **data):
    corpus = survey(list_sources(Data.model_validate(data)))
    sides = corpus.train, corpus.validation
    return [[file.blob.url.removeprefix(f"{folder}/") for part in side for file in part] for side in sides]


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl", "data/validation-0.jsonl"]),
        (["train/test.jsonl"], ["dev/0.jsonl"]),
        (["wiki.train.txt"], ["wiki.test.txt", "wiki.valid.txt"]),
        (["contest.jsonl", "latest.jsonl"], ["test.jsonl"]),
        (["extra.jsonl", "train_sft.jsonl"], ["test_sft.jsonl"]),
        (["test-0.jsonl", "test-1.jsonl"], []),
        (["a-novel.txt", "the-test.txt"], []),
        (["dev-tools/gdb.txt", "index.txt", "link-training.txt"], []),
        (["cooking.jsonl", "dog-training.jsonl", "penetration-testing.jsonl", "val-gardena.jsonl"], []),
        (["blogs/a.jsonl", "game-dev/a.jsonl", "test-cricket/a.jsonl"], []),
        (["c4-train.00000-of-01024.jsonl", "web-dev.jsonl"], ["c4-validation.00000-of-00008.jsonl"]),
        (["news.jsonl"], ["Test_part-01.jsonl", "val-00000-of-00001-2a1df75c6bce91ab.jsonl"]),
        (["train_data/0.jsonl"], ["test_data/0.jsonl"]),
        (["a/web-train.jsonl", "b/web-dev.jsonl"], []),
        (["about.txt", "train/0.txt", "train/1.txt"], ["test/0.txt"]),
        (["a.txt", "b.txt", "c.txt", "testing/a.txt", "training/a.txt"], []),
        (["news.train"], ["news.dev", "news.test"]),
    ],
    ids=str,
)
def test_only_the_training_split_is_trained_on(tmp_path, train, others):
    shards(tmp_path, *train, *others)
    assert chosen(tmp_path, train=str(tmp_path))[0] == train
    assert chosen(tmp_path, train={"path": str(tmp_path), "split": "all"})[0] == sorted(train + others)


def test_one_folder_gives_both_sides_and_a_split_can_be_chosen(tmp_path):
    shards(tmp_path, "train.jsonl", "dev.jsonl", "test.jsonl")
    assert chosen(tmp_path, train=str(tmp_path), validation=str(tmp_path)) == [["train.jsonl"], ["dev.jsonl"]]
    assert chosen(tmp_path, train={"path": f"{tmp_path}/*.jsonl", "split": "test"})[0] == ["test.jsonl"]
    assert [file.blob.url for file in files_to_score(list_sources(Data(train=str(tmp_path))))] == [
        f"{tmp_path}/dev.jsonl"
    ]
    assert read_source(tmp_path)[1] == {"files of the test split": 1, "files of the validation split": 1}
    with pytest.raises(BadInputError, match=r"no split 'holdout'\. It has: test, train, validation"):
        chosen(tmp_path, train={"path": str(tmp_path), "split": "holdout"})
    (tmp_path / "train.jsonl").unlink()
    with pytest.raises(BadInputError, match="no split for training"):
        chosen(tmp_path, train=str(tmp_path))


def test_a_split_that_is_asked_for_takes_no_file_that_only_mentions_it(tmp_path):
    shards(tmp_path, "dev.jsonl", "web-dev.jsonl", "news_holdout.jsonl", "news_test.jsonl")
    for split, name in [("dev", "dev"), ("valid", "dev"), ("holdout", "news_holdout"), ("test", "news_test")]:
        assert chosen(tmp_path, train={"path": str(tmp_path), "split": split})[0] == [f"{name}.jsonl"]


def test_a_file_that_validation_names_is_not_trained_on(tmp_path):
    shards(tmp_path, "a.txt", "b.txt")
    assert chosen(tmp_path, train=str(tmp_path), validation=f"{tmp_path}/b.txt") == [["a.txt"], ["b.txt"]]


def test_the_tests_of_a_repository_are_no_split(tmp_path):
    write(tmp_path, files := {"test/test_a.py": "a = 1", "train.py": "b = 2"})
    assert read_source(tmp_path) == (list(files.values()), {})


@pytest.mark.parametrize(
    ("split", "expected"),
    [("en/train", ["en/a-0.jsonl", "en/b-0.jsonl"]), ("en/holdout", ["en/c-0.jsonl"]), ("de/test", ["de/test.jsonl"])],
)
def test_a_card_says_which_files_a_split_has(tmp_path, split, expected):
    names = ["en/a-0.jsonl", "en/b-0.jsonl", "en/c-0.jsonl", "en/old.jsonl", "de/0.jsonl", "de/test.jsonl"]
    shards(tmp_path, *names, **{"README.md": CARD})
    assert chosen(tmp_path, train={"path": str(tmp_path), "split": split})[0] == expected
    with pytest.raises(BadInputError, match=r"several subsets\. It has: en, de"):
        chosen(tmp_path, train=str(tmp_path))
    write(tmp_path, {"README.md": CARD.replace("config_name: en\n", "config_name: en\n  default: true\n")})
    assert chosen(tmp_path, train=str(tmp_path))[0] == names[:2]


@pytest.mark.slow
def test_what_the_datasets_library_saves_is_read_once_and_without_its_test_split(tmp_path):
    import datasets

    parts = {"train": DOCUMENTS[:20], "test": DOCUMENTS[20:25]}
    both = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in parts.items()})
    both.save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: row | {"length": len(row["text"])})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert read_source(tmp_path)[0] == parts["train"]
    assert read_source(tmp_path, split="test")[0] == parts["test"]


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("b.txt", POINTER, "git lfs pull"),
        ("b.parquet", POINTER.replace("\n", "\r\n"), "git lfs pull"),
        ("b.txt", "/annex/objects/SHA256E-s5--abc.txt\n", "git annex get"),
        ("b.txt.dvc", "outs:\n- path: b.txt\n", "dvc pull"),
        (".b.txt.icloud", b"bplist00", "iCloud"),
        ("b.txt.crdownload", "Half a te", "download finish"),
    ],
)
def test_a_placeholder_is_refused(tmp_path, name, content, remedy):
    write(tmp_path, {"a.txt": "A whole text.", name: content})
    with pytest.raises(BadInputError, match=remedy) as caught:
        read_source(tmp_path)
    assert name in caught.value.cause


def test_a_broken_link_to_a_shard_is_refused_and_a_pointer_that_is_not_needed_is_not(tmp_path):
    shards(tmp_path, "train-0.jsonl", **{"test.jsonl": POINTER})
    assert read_source(tmp_path)[1] == {"files of the test split": 1}
    (tmp_path / "train-1.jsonl").symlink_to("../../blobs/abc")
    with pytest.raises(BadInputError, match=r"train-1\.jsonl only stands in"):
        read_source(tmp_path)


@pytest.mark.parametrize("scripts", [1, 20])
def test_json_lines_are_records_whatever_lies_beside_them(tmp_path, scripts):
    code = {f"{number}.sh": "wget a" for number in range(scripts)}
    write(tmp_path, code | {"book.txt": "Words. " * 99, "web.jsonl": jsonl([{"url": "u", "text": "A page."}])})
    assert read_source(tmp_path)[0][-1] == "A page."


def turns_in(path, **options):
    [file] = survey(list_sources(Data(train={"path": str(path), **options}))).files
    return [conversation.turns for conversation in read_file(file, skip_counter_for(file))]


ASKED, ANSWER = {"role": "user", "content": "Name a bird."}, {"role": "assistant", "content": "A wren."}
PAIR = [(Turn(**ASKED), Turn(**ANSWER))]


@pytest.mark.parametrize("form", [jsonl, parquet, json.dumps], ids=["jsonl", "parquet", "json"])
@pytest.mark.parametrize(
    "record",
    [{"prompt": [ASKED], "completion": [ANSWER]}, {"Prompt": "Name a bird.", "Response": "A wren.", "text": "Both."}],
    ids=["messages", "strings"],
)
def test_a_prompt_and_its_completion_are_a_conversation(tmp_path, form, record):
    path = write(tmp_path, {"pairs.json": form([{"id": "row-0"} | record])})
    assert turns_in(path) == PAIR


def test_pairs_in_csv_and_under_other_names(tmp_path):
    assert turns_in(write(tmp_path, {"a.csv": "Birds\n\nid;prompt;completion\n1;Name a bird.;A wren.\n"})) == PAIR
    assert turns_in(write(tmp_path, {"b.csv": "q,a\nName a bird.,A wren.\n"}), text_field="q+a") == PAIR


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"prompt": "Name a bird.", "chosen": [ASKED, ANSWER], "rejected": []}, "prompt+chosen"),
        ({"id": "row-0", "chosen": [ASKED, ANSWER], "rejected": []}, "chosen"),
        ({"prompt": "Name a bird.", "completion": "A wren.", "label": True}, "prompt+completion"),
    ],
)
def test_preference_data_is_refused_with_the_setting_that_uses_a_part(tmp_path, record, field):
    path = write(tmp_path, {"preferences.jsonl": jsonl([record])})
    with pytest.raises(BadInputError, match="another kind of training") as caught:
        turns_in(path)
    assert f"`text_field: {field}`" in caught.value.remedy
    assert turns_in(path, text_field=field) == PAIR


@pytest.mark.parametrize(("stray", "said"), [("test.jsonl", "would pass over test.jsonl"), ("b.txt", "stands in")])
def test_a_run_that_read_its_corpus_wrongly_says_so_and_goes_on(quick, tmp_path, caplog, stray, said):
    write_jsonl(tmp_path / "set/train.jsonl", DOCUMENTS)
    write(tmp_path / "set", {stray: POINTER if stray == "b.txt" else jsonl([{"text": "Held out."}])})
    config = write_config(tmp_path, {"data.train": "set", "train.steps": 6})
    with patch("milepost.runtime.setup.sources.survey", lambda *given, **_: survey(*given, rules=Rules.V1)):
        api.train(config, {"run": str(tmp_path / "unbroken")})
        api.train(config, stop_after_steps=3)
    with caplog.at_level(logging.WARNING):
        api.train(config)
    assert said in caplog.text
    assert result_of(config) == result_of(tmp_path / "unbroken")


def test_the_hubs_cache_is_read_once_at_the_revision_that_main_names(tmp_path):
    write(tmp_path, {"blobs/1": jsonl([{"text": "Old."}]), "blobs/2": jsonl([{"text": "New."}]), "refs/main": "bbb"})
    for revision, blob in [("aaa", 1), ("bbb", 2)]:
        (folder := tmp_path / f"snapshots/{revision}").mkdir(parents=True)
        (folder / "train.jsonl").symlink_to(f"../../blobs/{blob}")
    assert read_source(tmp_path)[0] == read_source(tmp_path / "snapshots/bbb")[0] == ["New."]


@pytest.mark.slow
def test_the_cache_and_the_exports_of_the_datasets_library_are_read_once(tmp_path):
    import datasets

    files = {"train": DOCUMENTS[:20], "test": DOCUMENTS[20:25]}
    paths = {split: str(write_jsonl(tmp_path / f"{split}.jsonl", texts)) for split, texts in files.items()}
    with patch.object(datasets.config, "HF_HUB_OFFLINE", True):
        loaded = datasets.load_dataset("json", data_files=paths, cache_dir=tmp_path / "cache")
    loaded.map(lambda row: row | {"length": len(row["text"])})
    assert read_source(tmp_path / "cache")[0] == files["train"]
    pairs = datasets.Dataset.from_list([{"id": "row-0", "prompt": [ASKED], "completion": [ANSWER]}])
    pairs.to_parquet(tmp_path / "pairs.parquet")
    pairs.to_json(tmp_path / "pairs.json")
    assert turns_in(tmp_path / "pairs.parquet") == turns_in(tmp_path / "pairs.json") == PAIR
