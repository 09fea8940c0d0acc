"""`prepare` and `plan` show how each source is read."""

import pytest

from milepost import api
from support.formats import delimited, jsonl, parquet, records_of, write
from support.runs import DOCUMENTS, write_config


@pytest.mark.parametrize("command", ["prepare", "plan"])
@pytest.mark.slow
def test_files_fields_and_a_document_are_shown(cli, tmp_path, command):
    texts = ["A \x1b[31m[bold]first\ndocument.", *DOCUMENTS]
    write(tmp_path / "set", {"train.parquet": parquet(records_of(texts)), "test.jsonl": jsonl(records_of(["Held."]))})
    result = cli(command, config := write_config(tmp_path, {"data.train": "set", "tokenizer": {"vocab_size": 300}}))
    shown = [" ".join(line.split()) for line in (result.out + result.err).splitlines()]
    first = next(number for number, line in enumerate(shown) if line.endswith(f"data.train: {tmp_path}/set"))
    assert shown[first + 1 : first + 6] == [
        "uses 1 parquet file: train.parquet",
        "fields text",
        "ignores id, url",
        "passes over files of the test split: test.jsonl",
        r"begins A \x1b[31m[bold]first\ndocument.<|endoftext|>",
    ]
    [source] = cli("plan", config, "--json").json["sources"]
    assert (source["used"][0]["ignored"], source["start"]) == (["id", "url"], f"{texts[0]}<|endoftext|>")


def test_a_conversation_is_shown_with_its_targets_before_anything_is_tokenized(quick, tmp_path):
    rows = [{"id": 1, "prompt": "Why? " * 99, "completion": text} for text in ["Because.", *DOCUMENTS]]
    write(tmp_path, {"pairs.csv": delimited(rows)})
    api.prepare(
        write_config(tmp_path, {"data.train": "pairs.csv", "data.packing": "stream"}),
        subscribers=[(events := []).append],
    )
    [source] = events[1].sources
    assert (source.used[0].fields, source.used[0].ignored) == (("prompt", "completion"), ("id",))
    assert source.start.startswith("User: Why? ")
    assert source.start.endswith("Because.<|endoftext|>⟧")
    assert len(source.start) < 300
