"""Folders, globs and URLs, and the stray files in them."""

import functools
import http.server
import os
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from milepost.core.config import Data
from milepost.core.errors import BadInputError, UnreachableError
from milepost.data.corpus.inventory import Corpus, list_sources, survey, with_hashes
from milepost.storage.store import open_store, seal, unseal
from support.datasets import read_source
from support.formats import COMPRESSORS, TEXTS, jsonl, parquet, records_of, write
from support.loopback import http_server
from support.servers import free_port

RECORDS = records_of(TEXTS)


def upload(place, files):
    if "://" not in place:
        write(Path(place), files)
        return
    store = open_store(place)
    for name, content in files.items():
        store.write(name, content.encode() if isinstance(content, str) else content)


def test_a_folder_of_code_is_read_and_its_strays_are_reported(place):
    code = {"README.md": "# Tool\n", "package.json": '{"name": "tool"}', "src/main.py": "print(1)\n" * 3000}
    strays = {
        ".env": "KEY=1",
        ".git/config": "[core]",
        "src/__pycache__/main.pyc": b"\0\1",
        "logo.png": b"\x89PNG\r\n\x1a\n\0\0",
        "manual.pdf": b"%PDF-1.4\n%\xe2\xe3\n",
        "secret.key": b"\xfe\x02\x91\x85",
        "weights.bin": b"\1\0\2\0",
        "src/old.c": b"// filler\n" * 2000 + b"// Andr\xe9\n",
    }
    upload(place, code | strays | {"src/__init__.py": ""})
    skipped = {"hidden files": 3, "binary files": 4, "files that are not UTF-8": 1, "empty texts": 1}
    assert read_source(place) == (list(code.values()), skipped)
    survey(list_sources(Data(train=place)), on_selection=(selections := []).append)
    assert selections[0].passed_over["files that are not UTF-8"] == [f"{place}/src/old.c"]


def test_a_repository_with_large_fixtures_is_still_code(tmp_path):
    write(tmp_path, files := {"data.json": f"[{'1, ' * 999}1]"} | {f"m{n:02}.py": f"x = {n}" for n in range(20)})
    assert read_source(tmp_path) == (list(files.values()), {})


def test_a_downloaded_dataset_is_read_without_its_notes(place):
    notes = {"README.md": "# Card", "dataset_info.json": "{}", "load.py": "import datasets", ".gitattributes": "*"}
    shards = {"data/0.parquet": parquet(RECORDS[:2]), "data/1.jsonl.zst": COMPRESSORS[".zst"](jsonl(RECORDS[2:]))}
    upload(place, notes | shards)
    assert read_source(place) == (TEXTS, {"notes on a dataset": 3, "hidden files": 1})


def test_a_stray_binary_among_texts_is_passed_over_but_a_zeroed_shard_is_not(tmp_path):
    write(tmp_path, {"texts/book.txt": "A whole book.", "texts/model.bin": b"\0\1", "shards/0.jsonl": bytes(99)})
    assert read_source(tmp_path / "texts") == (["A whole book."], {"binary files": 1})
    with pytest.raises(BadInputError, match=r"0\.jsonl is a binary file"):
        read_source(tmp_path / "shards")


@pytest.mark.parametrize(("pattern", "found"), [("*.txt", ["A"]), ("**/*.txt", ["A", "C"]), ("?.*", ["A", "B"])])
def test_a_glob_takes_what_it_matches(place, pattern, found):
    upload(place, {"a.txt": "A", "b.md": "B", "deep/er/c.txt": "C"})
    assert read_source(f"{place}/{pattern}") == (found, {})


def test_odd_folder_names_and_links_do_no_harm(tmp_path):
    folder = write(tmp_path, {".cache/[v1] my texts/a.txt": "A"}).parent
    (folder / "circle").symlink_to(folder)
    (folder / "broken").symlink_to(tmp_path / "nothing")
    assert read_source(folder) == (["A"], {"hidden files": 1})
    assert read_source(folder / "*.txt") == (["A"], {})


def test_what_cannot_be_read_is_named(place):
    upload(place, {"images/a.png": b"\x89PNG\0"})
    for path, message in {"nothing": "No file is at", "images": "holds no file", "images/a.png": "binary"}.items():
        with pytest.raises(BadInputError, match=message):
            read_source(f"{place}/{path}")


def test_a_pipe_and_an_unknown_protocol_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BadInputError, match="pipe or device"):
        read_source(tmp_path / "pipe")
    with pytest.raises(BadInputError, match="a URL that fsspec knows"):
        read_source("nonsense://corpus")


def test_files_are_read_from_inside_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("inner/a.csv", "text\nA\nB\n")
        archive.writestr("inner/c.txt", "C")
    assert read_source(f"zip://inner/*::{tmp_path}/all.zip") == (["A", "B", "C"], {})


@pytest.fixture
def website(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http_server(handler) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def test_a_web_address_is_read(tmp_path, website):
    write(tmp_path, {"a.csv.gz": COMPRESSORS[".gz"](b"text\nA\nB\n")})
    assert read_source(f"{website}/a.csv.gz?download=true") == (["A", "B"], {})
    with pytest.raises(BadInputError, match="No file is at"):
        read_source(f"{website}/b.csv")


def test_a_server_that_cannot_send_ranges_is_named(tmp_path, website):
    write(tmp_path, {"a.parquet": parquet(records_of(["x" * 9_000_000]), compression="none")})
    with pytest.raises(BadInputError, match="cannot send part of a file"):
        read_source(f"{website}/a.parquet")


def test_a_server_that_is_down_is_not_taken_for_a_missing_file(monkeypatch):
    # Another test's server may have had this port, and one that has answered is waited for much longer.
    monkeypatch.setattr("milepost.data.corpus.remote._servers_that_answered", answered := set())
    with pytest.raises(UnreachableError):
        read_source(f"http://127.0.0.1:{free_port()}/a.txt")
    assert not answered


def test_a_stored_inventory_takes_under_200_bytes_a_file(tmp_path):
    write(tmp_path, {f"{number}.txt": f"Text {number}." for number in range(1000)})
    corpus = with_hashes(survey(list_sources(Data(train=str(tmp_path)))), lambda _: None)
    stored = seal(corpus)
    assert unseal(stored, Corpus, "inventory") == corpus
    tracemalloc.start()
    try:
        opened = unseal(stored, Corpus, "inventory")
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 200 * len(opened.files)
