"""Archives are read as folders, other containers are refused, and a file is read as what it is."""

import gzip
import io
import os
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core.errors import BadInputError
from milepost.data.corpus import archives
from milepost.storage.store import open_store
from support.datasets import opened, prepare, read_source
from support.formats import COMPRESSORS, TEXTS, delimited, jsonl, parquet, records_of, write
from support.runs import DOCUMENTS, write_config

RECORDS = records_of(TEXTS)
DATA_SET = {
    "set-main/README.md": b"# A card",
    "set-main/data/train-0.parquet": parquet(RECORDS[:2]),
    "set-main/data/train-1.jsonl.gz": gzip.compress(jsonl(RECORDS[2:])),
    "set-main/data/test.jsonl": jsonl(records_of(["Held out."])),
    "__MACOSX/set-main/._README.md": b"\0\5\26\7",
}


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


ARCHIVES = {"set.zip": zipped(DATA_SET), "set.tar": tarred(DATA_SET), "set.tgz": gzip.compress(tarred(DATA_SET))}
ARCHIVES |= {f"set.tar{suffix}": compress(tarred(DATA_SET)) for suffix, compress in COMPRESSORS.items()}
ARCHIVES |= {"download": zipped(DATA_SET), "outer.tar": tarred({"inner.xz": COMPRESSORS[".xz"](tarred(DATA_SET))})}


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_is_read_as_its_folder_would_be(tmp_path, name):
    expected = TEXTS, {"notes on a dataset": 1, "hidden files": 1, "files of the test split": 1}
    assert read_source(write(tmp_path, {name: ARCHIVES[name]})) == read_source(tmp_path) == expected
    assert read_source(tmp_path / name, split="test")[0] == ["Held out."]


def test_an_archive_gives_the_fingerprint_of_its_folder_and_a_run_goes_on_without_it(quick, tmp_path):
    write(tmp_path / "texts", files := {f"{number}.txt": text for number, text in enumerate(DOCUMENTS)})
    os.link(tmp_path / "texts/0.txt", tmp_path / "texts/linked.txt")
    subprocess.run(["tar", "czf", "texts.tar.gz", "./texts"], cwd=tmp_path, check=True)
    folder, archive = prepare(tmp_path, "texts", run="folder"), prepare(tmp_path, "*.tar.gz")
    assert archive.summary == folder.summary
    assert archive.summary.documents == len(files) + 1
    api.train(config := tmp_path / "config.yaml", stop_after_steps=1)
    (tmp_path / "texts.tar.gz").unlink()
    assert api.train(config, stop_after_steps=1).status.step == 2


def unpacked_in(cache):
    return list(cache.glob("archives/*"))


@pytest.mark.slow
def test_an_archive_is_freed_with_its_tokens_stored_and_not_unpacked_to_go_on(quick, tmp_path, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE", str(cache := tmp_path / "cache"))
    inner = zipped({"a.jsonl": jsonl(records_of(DOCUMENTS))})
    write(tmp_path / "set", {"train.tar": tarred({"inner.zip": inner}), "test.zip": inner, "README.md": "# A card"})
    api.plan(config := write_config(tmp_path, {"data.train": "set"}))
    assert len(unpacked_in(cache)) == 3
    api.prepare(config)
    assert unpacked_in(cache) == []
    with patch.object(archives, "_unpack", side_effect=AssertionError):
        api.train(config, stop_after_steps=1)
        api.train(config, stop_after_steps=1)
    write(tmp_path / "set", {"train.tar": tarred({"a.jsonl": jsonl(records_of(DOCUMENTS[1:]))})})
    with pytest.raises(BadInputError, match=r"a\.jsonl changed"):
        api.train(config)


def test_an_archive_that_another_process_reads_is_freed_only_after_that(tmp_path, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE", str(cache := tmp_path / "cache"))
    path = write(tmp_path, {"a.zip": zipped({"a.txt": "First."})})
    script = f"""
from milepost.data.corpus.archives import members_of
from milepost.data.corpus.files import Blob
print(len(members_of(Blob({str(path)!r}, 1, "stamp"))), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline() == b"1\n"
        archives.delete_unpacked_archives()
        assert len(unpacked_in(cache)) == 1
        reader.communicate(b"\n")
    archives.delete_unpacked_archives()
    assert unpacked_in(cache) == []


def test_a_replaced_archive_is_unpacked_anew(tmp_path):
    assert read_source(write(tmp_path, {"a.zip": zipped({"a.txt": "First."})}))[0] == ["First."]
    assert read_source(write(tmp_path, {"a.zip": zipped({"a.txt": "The second."})}))[0] == ["The second."]


def test_an_archive_in_a_bucket_is_read(quick, tmp_path, bucket):
    open_store(bucket).write("all.zip", zipped({"a.jsonl": jsonl(records_of(DOCUMENTS))}))
    api.prepare(config := write_config(tmp_path, {"data.train": f"{bucket}/all.zip"}))
    assert sorted(opened(config).texts()) == sorted(DOCUMENTS)


def test_no_name_in_an_archive_becomes_a_path(tmp_path):
    path = write(tmp_path / "in", {"a.tar": tarred({"../../up.txt": b"Up.", f"{tmp_path}/root.txt": b"Root."})})
    with tarfile.open(path, "a") as archive:
        (link := tarfile.TarInfo("link.txt")).type, link.linkname = tarfile.SYMTYPE, "/etc/passwd"
        archive.addfile(link)
    documents, skipped = read_source(path)
    assert (sorted(documents), skipped) == (["Root.", "Up."], {"hidden files": 1})
    assert [file.name for file in tmp_path.rglob("*.*")] == ["a.tar"]


TWO = {"a.txt": b"A" * 512, "b.txt": b"B" * 999}


@pytest.mark.parametrize(
    "content",
    [
        zipped(TWO)[:-30],
        zipped(TWO).replace(b"a.txt", b"c.txt", 1),
        tarred(TWO)[:1024],
        tarred(TWO)[:1800],
        tarred(TWO)[:1024] + b"?" + tarred(TWO)[1025:],
        tarred(TWO) * 2,
        gzip.compress(tarred(TWO))[:-4],
    ],
    ids=["cut zip", "altered zip", "cut between files", "cut in a file", "bad header", "joined", "cut gzip"],
)
def test_a_damaged_archive_is_refused_and_never_read_in_part(tmp_path, content):
    with pytest.raises(BadInputError, match="truncated or damaged archive"):
        read_source(write(tmp_path, {"download": content}))


def test_expansion_is_limited_also_across_archives_in_an_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 10**6)
    inner = zipped({"a.txt": "a" * 900_000})
    assert read_source(write(tmp_path, {"one.zip": zipped({"1.zip": inner})}))[0] == ["a" * 900_000]
    for content in (zipped({"a.txt": "a" * 2_000_000}), zipped({"1.zip": inner, "2.zip": inner})):
        with pytest.raises(BadInputError, match=r"unpacks to more than 1(\.0+)? MB"):
            read_source(write(tmp_path, {"bomb.zip": content}))
    with pytest.raises(BadInputError, match="more than 2 archives deep"):
        read_source(write(tmp_path, {"deep.zip": zipped({"b.zip": zipped({"c.zip": inner})})}))


WET = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 5\r\n\r\nWords\r\n\r\n"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.warc.wet.gz", gzip.compress(WET), "a WARC archive"),
        ("a.txt", WET, "a WARC archive"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0\4", "a 7z archive"),
        ("a.a", b"!<arch>\na.txt/  0  0  0  644  5  `\nWords\n", "an ar archive"),
        ("wiki.xml", b'<mediawiki xmlns="x">\n<page>', "a MediaWiki dump"),
        ("a.xlsx", zipped({"xl/sharedStrings.xml": "<sst/>"}), "a zipped .xlsx file"),
        ("a.jsonl", zipped({"a.jsonl": jsonl(RECORDS)}), "an archive under another name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_container_is_refused_wherever_it_lies(tmp_path, name, content, kind):
    write(tmp_path, {name: content, "book.txt": "A whole book."})
    with pytest.raises(BadInputError, match=f"{name} is {kind}"):
        read_source(tmp_path)


def test_a_database_is_refused_and_a_stray_document_is_counted(tmp_path):
    database = sqlite3.connect(tmp_path / "a.db")
    database.execute("CREATE TABLE texts (text)")
    database.close()
    with pytest.raises(BadInputError, match="an SQLite database"):
        read_source(tmp_path / "a.db")
    strays = {"a.docx": zipped({"word/document.xml": "<w/>"}), "b.rtf": r"{\rtf1\ansi Words}"}
    write(tmp_path / "texts", strays | {"book.txt": "A whole book."})
    assert read_source(tmp_path / "texts") == (["A whole book."], {"binary files": 2})
    with pytest.raises(BadInputError, match="an RTF document"):
        read_source(tmp_path / "texts/b.rtf")
    assert read_source(tmp_path / "texts/b.rtf", format="text")[0] == [strays["b.rtf"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [("z.parquet", parquet(RECORDS)), ("z.csv", delimited(RECORDS)), ("z.json", jsonl(RECORDS))],
    ids=["parquet", "csv", "json"],
)
def test_records_are_data_among_code_too(tmp_path, name, content):
    own = {f"m{number:02}.py": f"x = {number}" for number in range(20)}
    own |= {"n.json": '{"text": "A label"}', "o.csv": "code,body\n200,OK\n"}
    write(tmp_path, own | {name: content, "log.jsonl": jsonl([{"level": "a", "unit": "b"}]), "bad.zip": b"PK\3\4"})
    skipped = {"binary files": 1, "files of records without a text field": 1}
    assert read_source(tmp_path) == ([*own.values(), *TEXTS], skipped)
