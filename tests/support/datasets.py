"""Prepares a corpus, and reads back what was packed."""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest

from milepost import api
from milepost.core.config import Data
from milepost.data.corpus.documents import Conversation
from milepost.data.corpus.inventory import Corpus, list_sources, survey
from milepost.data.corpus.reading import read_file, skip_counter_for
from milepost.data.corpus.rules import CURRENT_RULES, Rules
from milepost.data.dataset.blocks import BlockReader
from milepost.data.dataset.manifest import Dataset, read_manifest
from milepost.data.dataset.tokens import Tokens
from milepost.data.tokenizer.loading import load_tokenizer
from milepost.data.tokenizer.tokenizer import Tokenizer
from milepost.runtime.setup.target import run_of
from milepost.storage.run import layout
from milepost.storage.run.ledger import open_run
from milepost.storage.run.plan import Plan
from milepost.storage.store import Store

from .runs import write_config


class Prepared(NamedTuple):
    data: Store
    plan: Plan
    dataset: Dataset

    @property
    def summary(self):
        return self.plan.dataset

    @property
    def corpus(self):
        return self.data.fetch_record(self.plan.corpus, Corpus)

    @property
    def tokenizer(self):
        return Tokenizer.fetch(self.data, self.dataset.tokenizer)

    def tokens(self, stream):
        reader = BlockReader(self.data, stream)
        try:
            return reader.read(0, stream.tokens) if stream.tokens else Tokens.join([])
        finally:
            reader.close()

    def documents(self, streams=None):
        """The ids of each document, its end-of-text token included."""
        runs = map(self.tokens, streams or self.dataset.train + self.dataset.validation)
        return [ids.tolist() for run in runs for ids in np.split(run.ids, np.flatnonzero(run.ends) + 1)[:-1]]

    def texts(self, streams=None):
        tokenizer = self.tokenizer
        return [tokenizer.decode(ids[:-1]) for ids in self.documents(streams)]


def opened(target):
    store = run_of(str(target))
    state = open_run(store)[1]
    data = layout.data_store(store, state.config)
    return Prepared(data, state.plan, read_manifest(data, state.plan.segments[-1].dataset))


def prepare(folder, train="corpus.jsonl", overrides=None, **top_level):
    api.prepare(config := write_config(folder, {"data.train": train} | (overrides or {}), **top_level))
    return opened(config)


def as_the_last_release():
    return patch("milepost.runtime.setup.sources.CURRENT_RULES", Rules.V2)


def read_source(path, rules=CURRENT_RULES, **options):
    """The documents of a source, as text or as (role, content) pairs, and the count of what was left out."""
    corpus = survey(list_sources(Data(train={"path": str(path), **options}), rules=rules), rules=rules)
    documents, text, skipped = [], "", dict(corpus.passed_over)
    for file in corpus.files:
        for item in read_file(file, counter := skip_counter_for(file)):
            if isinstance(item, Conversation):
                documents.append([turn[:2] for turn in item.turns])
                continue
            text += item.text
            if item.ends_document:
                documents.append(text)
                text = ""
        skipped |= {reason: skipped.get(reason, 0) + count for reason, count in counter.skipped.items()}
    return documents, skipped


def hub_tokenizer(name):
    """Ours, and the one that transformers makes of the same files."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    try:
        hf_hub_download(name, "tokenizer.json")
    except Exception as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached ({type(error).__name__})")
    return load_tokenizer(name), AutoTokenizer.from_pretrained(name)
