"""Formats, tokens made elsewhere and chat, through the whole pipeline."""

import numpy as np
import pytest

from milepost import api
from milepost.core.errors import BadInputError
from milepost.data.corpus import ranges, token_files
from support.datasets import opened, prepare
from support.formats import COMPRESSORS, TEXTS, WRITERS, jsonl, llmc, megatron, npy, records_of, write
from support.runs import DOCUMENTS, TINY, copy_files, write_config

pytestmark = pytest.mark.usefixtures("quick")

ALL = TEXTS + DOCUMENTS[:20]
ENCODED = [[*text.encode(), 256] for text in ALL]
IDS = np.concatenate(ENCODED)
U16 = IDS.astype("<u2").tobytes()
TOKEN_FILES = {
    "uint16": ({"a.bin": U16}, {"dtype": "uint16"}),
    "uint32": ({"a.bin": IDS.astype("<u4").tobytes()}, {"dtype": "uint32"}),
    "npy": ({"a.npy": npy(IDS)}, {}),
    "big-endian npy": ({"a.npy": npy(IDS.astype(">u2").reshape(1, -1))}, {}),
    "llm.c": ({"a.bin": llmc(IDS)}, {}),
    "wide llm.c": ({"a.bin": llmc(IDS, wide=True)}, {}),
    "megatron": (dict(zip(["a.bin", "a.idx"], megatron(ENCODED), strict=True)), {}),
    "wide megatron": (dict(zip(["a.bin", "a.idx"], megatron(ENCODED, "<i4"), strict=True)), {}),
}


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 6000)
    monkeypatch.setattr(token_files, "_READ_TOKENS", 700)


def without_tokenizer(monkeypatch):
    monkeypatch.delitem(TINY, "tokenizer")


@pytest.mark.slow
def test_every_format_gives_the_same_fingerprint_and_decodes_to_the_documents(tmp_path):
    records = records_of(ALL)
    sources = [({name: writer(records)}, {}) for name, writer in WRITERS.items()]
    sources += [({f"a.jsonl{suffix}": compress(jsonl(records))}, {}) for suffix, compress in COMPRESSORS.items()]
    sources += [({"a.txt": "\n<end>\n".join(ALL)}, {"separator": "<end>"}), *TOKEN_FILES.values()]
    sources += [({f"{number}.txt": text for number, text in enumerate(ALL)}, {})]
    fingerprints = set()
    for number, (files, options) in enumerate(sources):
        write(tmp_path / f"{number}/corpus", files)
        prepared = prepare(tmp_path / str(number), {"path": "corpus", **options})
        assert sorted(prepared.texts()) == sorted(ALL), list(files)
        fingerprints.add(prepared.summary.fingerprint)
    assert len(fingerprints) == 1


def test_a_trained_tokenizer_too_gives_the_same_fingerprint_in_every_format(tmp_path):
    write(tmp_path, {name: WRITERS[name](records_of(ALL)) for name in WRITERS})
    names = ["lines.jsonl", "table.csv", "table.parquet"]
    assert len({prepare(tmp_path, name, tokenizer={"vocab_size": 400}).summary.fingerprint for name in names}) == 1


def test_sources_in_a_bucket_give_the_fingerprint_of_local_ones(tmp_path, bucket):
    files = {"0.jsonl": jsonl(records_of(DOCUMENTS)), "1.parquet": WRITERS["table.parquet"](records_of(DOCUMENTS))}
    files |= {"2.bin": llmc(IDS)} | {f"{number}.txt": text.encode() for number, text in enumerate(TEXTS)}
    write(tmp_path / "corpus", files)
    copy_files(tmp_path / "corpus", bucket)
    assert prepare(tmp_path, bucket).summary == prepare(tmp_path, "corpus", run="local").summary


def test_tokens_train_without_a_tokenizer(tmp_path, monkeypatch):
    without_tokenizer(monkeypatch)
    write(tmp_path, {"a.npy": npy(np.arange(9000) % 7 * 100)})
    api.train(config := write_config(tmp_path, {"data.train": "a.npy"}))
    prepared = opened(config)
    assert (prepared.tokenizer, prepared.dataset.vocabulary, prepared.dataset.train[0].words) == (None, 601, None)
    assert prepared.summary.validation_tokens == 450
    assert api.status(config).validation_loss < np.log(7)


def test_ids_past_65535_survive_and_megatron_keeps_its_documents(tmp_path, monkeypatch):
    without_tokenizer(monkeypatch)
    documents = [list(range(65_500 + number, 65_540 + number)) for number in range(100)]
    write(tmp_path, dict(zip(["a.bin", "a.idx"], megatron(documents, "<i4"), strict=True)))
    assert sorted(prepare(tmp_path, "a.bin").documents()) == documents


def test_a_mask_chooses_the_targets(tmp_path):
    write(tmp_path, {"a.bin": U16, "a.mask": (IDS % 2).astype("u1").tobytes()})
    prepare(tmp_path, {"path": "a.bin", "dtype": "uint16", "mask": "a.mask"})
    batch = api.batch(tmp_path / "run", 1)
    assert batch.is_target == [[token % 2 == 1 for token in row[1:]] for row in batch.rows]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.bin": U16}, {}, "Set `dtype: uint16`"),
        ({"a.bin": U16 + b"x"}, {"dtype": "uint16"}, "ids of uint16 need"),
        ({"a.bin": IDS.astype("<u4").tobytes()}, {"dtype": "uint16"}, "Set `dtype: uint32`"),
        ({"a.bin": U16[:4000]}, {"dtype": "uint32"}, "ids must be from 0 to 256"),
        ({"a.bin.gz": COMPRESSORS[".gz"](U16)}, {"dtype": "uint16"}, "Decompress it first"),
        ({"a.npy": npy(np.append(IDS, 257))}, {}, "holds the id 257"),
        ({"a.npy": npy(np.append(IDS, -100))}, {}, "holds the id -100"),
        ({"a.npy": npy(IDS / 2)}, {}, "holds float64"),
        ({"a.npy": npy(np.array([[1], None], object))}, {}, "holds object"),
        ({"a.npy": npy(IDS)[:-8]}, {}, "truncated"),
        ({"a.bin": llmc(IDS)[:-2]}, {}, "truncated"),
        ({"a.bin": llmc(IDS)}, {"dtype": "uint32"}, "says that it holds uint16"),
        ({"a.bin": U16[:-2], "a.idx": megatron(ENCODED)[1]}, {}, "truncated"),
        ({"a.bin": U16, "a.idx": megatron(ENCODED)[1][:-8]}, {}, "not a Megatron index: it is truncated"),
        ({"a.bin": U16, "m": b"\1"}, {"dtype": "uint16", "mask": "m"}, "one byte for each token"),
        ({"a.bin": U16, "m": bytes(len(IDS) - 1) + b"\2"}, {"dtype": "uint16", "mask": "m"}, "holds 2 at position"),
        ({"a.bin": U16}, {"dtype": "uint16", "mask": "m"}, "No mask is at"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_length_width_or_id_is_refused(tmp_path, files, options, message):
    with pytest.raises(BadInputError, match=message):
        prepare(tmp_path, {"path": str(write(tmp_path, files)), **options})


def test_text_beside_tokens_needs_their_tokenizer(tmp_path, monkeypatch):
    without_tokenizer(monkeypatch)
    write(tmp_path, {"a.npy": npy(IDS)})
    with pytest.raises(BadInputError, match="Set `tokenizer` to the one that made"):
        prepare(tmp_path, ["a.npy", "corpus.jsonl"])


def test_chat_trains_on_the_answers_only(tmp_path):
    write(tmp_path, {"chat.jsonl": jsonl({"instruction": "Count.", "output": str(7**n)} for n in range(10, 90))})
    api.train(
        config := write_config(tmp_path, {"data.train": "chat.jsonl", "data.packing": "stream", "train.steps": 3})
    )
    for row in api.metrics(config):
        batch = api.batch(config, row.step)
        for ids, is_target in zip(batch.rows, batch.is_target, strict=True):
            # The space after "Assistant:" is the model's to write too.
            triples = zip(ids, ids[1:], ids[2:], strict=False)
            assert is_target[1:] == [it[2] in (*b"0123456789", 256) or it == tuple(b"t: ") for it in triples]
        assert row.targets == np.sum(batch.is_target)


def test_everything_left_out_is_in_the_summary(cli, tmp_path):
    lines = jsonl(records_of([*DOCUMENTS, None, ""])) + b"{broken\n"
    write(tmp_path / "corpus", {"a.jsonl": lines, ".DS_Store": b"\0"})
    refused = cli("prepare", config := write_config(tmp_path, {"data.train": "corpus"}))
    assert (refused.code, f"a.jsonl, line {len(DOCUMENTS) + 3}:" in refused.err) == (2, True)
    write_config(tmp_path, {"data.train": {"path": "corpus", "bad_records": "skip"}})
    assert cli("prepare", config).code == 0
    assert api.status(config).dataset.skipped_by_reason == {"bad records": 1, "empty texts": 2, "hidden files": 1}
    write_config(tmp_path, {"data.train": "corpus"})
    assert cli("prepare", config).code == 2  # the pieces that skipped it don't serve a source that would stop
