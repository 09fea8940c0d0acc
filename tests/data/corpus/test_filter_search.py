import csv
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from milepost.core.config import Data
from milepost.data.corpus.filter_search import Example, find_filter
from milepost.data.corpus.inventory import list_sources, survey
from milepost.data.corpus.ranges import WHOLE
from support.datasets import read_source


def records(is_junk, **fields):
    """Each keyword makes a field's value from whether the record is junk. The other fields say nothing of that."""
    chance = random.Random(0)
    return [
        {"text": f"{'junk' if is_junk(number) else 'prose'} {number}", "id": number, "luck": chance.random()}
        | {"site": chance.choice("abc"), **{name: make(is_junk(number), chance) for name, make in fields.items()}}
        for number in range(1000)
    ]


def filter_for(path, table, **options):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([table[0].keys(), *(record.values() for record in table)])
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in table))
    file = survey(list_sources(Data(train={"path": str(path), **options}))).files.first
    first_number = 2 if path.suffix == ".csv" else 1
    examples = [Example(file, WHOLE, first_number + each["id"], "junk" in each["text"]) for each in table]
    hard = [each for each in examples if each.is_hard]
    ordinary = [each for each in examples if not each.is_hard]
    found = find_filter(hard[:12] + ordinary[::80], options.get("where", {}))
    return found and found.where


def every_tenth(number):
    return number % 10 == 3


def score(is_junk, chance):
    return chance.uniform(0, 1) if is_junk else chance.uniform(2, 5)


def origin(is_junk, chance):
    return {"origin": "ocr" if is_junk else chance.choice(["web", "books"])}


@pytest.mark.parametrize(
    ("suffix", "field"), [("jsonl", score), ("csv", score), ("parquet", score), ("jsonl", origin), ("parquet", origin)]
)
def test_the_filter_leaves_out_all_junk_and_nothing_else(tmp_path, suffix, field):
    path = tmp_path / f"data.{suffix}"
    kept, _ = read_source(
        path, where=filter_for(path, records(every_tenth, label=field), text_field="text"), text_field="text"
    )
    assert kept == [f"prose {number}" for number in range(1000) if not every_tenth(number)]


def test_a_limit_that_the_source_has_already_is_kept(tmp_path):
    where = filter_for(tmp_path / "data.jsonl", records(every_tenth, label=score), where={"label": {"max": 4}})
    assert where == {"label": {"max": 4, "min": pytest.approx(2, abs=0.05)}}


@pytest.mark.parametrize("is_junk", [every_tenth, lambda number: number < 50], ids=["scattered", "at the start"])
def test_fields_that_say_nothing_of_the_junk_give_no_filter(tmp_path, is_junk):
    assert filter_for(tmp_path / "data.jsonl", records(is_junk)) is None
