"""Sources on the Hugging Face Hub, and in buckets that are reached with options of their own."""

import functools
import json
from contextlib import ExitStack
from http.server import SimpleHTTPRequestHandler

import botocore.session
import pytest

from milepost import api
from milepost.core.errors import BadInputError
from milepost.storage.store import open_store
from support.corpus_servers import SERVERS
from support.datasets import opened, prepare, read_source
from support.formats import jsonl, parquet, records_of
from support.hub import NAME, hub_serving
from support.loopback import http_server
from support.runs import DOCUMENTS, files_of, refused, write_config, write_jsonl
from support.stores import S3Server

CARD = b"""---
configs:
- config_name: default
  data_files: [{split: train, path: data/a-*}, {split: test, path: data/b-*}]
---
"""
DATA_SET = {
    "README.md": CARD,
    ".gitattributes": b"*.parquet filter=lfs",
    "data/a-0.parquet": parquet(records_of(DOCUMENTS[:40])),
    "data/b-0.parquet": parquet(records_of(DOCUMENTS[40:45])),
}
URL = f"hf://datasets/{NAME}"


def test_a_data_set_on_the_hub_is_read_by_what_it_declares(quick, tmp_path):
    with hub_serving(files := dict(DATA_SET)) as address:
        source = {"path": URL, "storage_options": {"endpoint": address, "token": False}}
        prepared = prepare(tmp_path, source, {"data.validation": source})
        assert prepared.texts(prepared.dataset.train) == DOCUMENTS[:40]
        assert prepared.texts(prepared.dataset.validation) == DOCUMENTS[40:45]
        options = source["storage_options"]
        assert read_source(f"{URL}/data/b-*", storage_options=options)[0] == DOCUMENTS[40:45]
        assert read_source(f"{URL}/data/b-0.parquet", storage_options=options)[0] == DOCUMENTS[40:45]
        files["data/a-1.parquet"] = parquet(records_of(["A later upload."]))
        assert read_source(URL, storage_options=options)[0][-1] == "A later upload."
        with pytest.raises(BadInputError, match="Repository Not Found"):
            read_source("hf://datasets/someone/else", storage_options=options)


@pytest.mark.parametrize("server", SERVERS)
def test_folders_and_globs_are_read_alike_on_every_store(request, monkeypatch, server):
    files = {f"test/set/{name}": content for name, content in DATA_SET.items()}
    files |= {
        "test/set-2/a.txt": b"Beside it.",
        "repo/.gitignore": b"*.log",
        "repo/a.py": b"a = 1",
        "repo/a.log": b"No.",
    }
    with ExitStack() as stack:
        _, root, options = server(stack, request, monkeypatch, files)

        def read(path):
            return read_source(f"{root}/{path}", storage_options=options)

        assert read("test/set")[0] == DOCUMENTS[:40]
        assert read("test/set/data/*.parquet") == read("test/**/*.parquet") == (DOCUMENTS[:45], {})
        assert read("test/*/data/b-?.parquet") == read("test/set/data/b-0.parquet") == (DOCUMENTS[40:45], {})
        assert read("repo") == (["a = 1"], {"hidden files": 1, "files that .gitignore names": 1})
        for absent in ("test/se", "test/set/*.txt", "nothing/*.txt"):
            with pytest.raises(BadInputError, match="No file is at"):
                read(absent)


def test_a_secret_comes_from_the_environment_and_reaches_neither_store_nor_log(cli, tmp_path, monkeypatch):
    secret = "hf_dummy_secret"
    with hub_serving(DATA_SET, token=secret) as address:
        source = {"path": URL, "storage_options": {"endpoint": address, "token": "$STORIES_TOKEN"}}
        config = write_config(tmp_path, {"data.train": source})
        assert "$STORIES_TOKEN, which is not set" in refused(cli, tmp_path, "prepare", config)
        monkeypatch.setenv("STORIES_TOKEN", secret)
        result = cli("prepare", config)
    assert result.code == 0, result.err
    assert secret not in result.out + result.err
    assert not any(secret.encode() in content for content in files_of(tmp_path / "run").values())
    [file] = opened(config).corpus.files
    assert json.loads(file.blob.options)["token"] == "$STORIES_TOKEN"
    monkeypatch.delenv("STORIES_TOKEN")
    assert cli("train", tmp_path / "run", "--stop-after-steps", 1).code == 0


@pytest.mark.parametrize(
    "options",
    [
        {"key": "AKIAhunter2", "secret": "$SECRET"},
        {"client_kwargs": {"aws_secret_access_key": "hunter2"}},
        {"headers": {"Authorization": "Bearer hunter2"}},
        {"endpoint_url": "http://me:hunter2@127.0.0.1:9"},
        {"token": {"type": "hunter2"}},
        {"password": 1234},
        {"connection_string": "AccountName=${ACCOUNT};AccountKey=hunter2"},
        {"endpoint_url": "http://me:hunter2@${HOST}"},
    ],
    ids=str,
)
def test_a_secret_that_is_written_out_is_refused_and_not_repeated(cli, tmp_path, options):
    config = write_config(tmp_path, {"data.train": {"path": "s3://corpus/a.txt", "storage_options": options}})
    message = refused(cli, tmp_path, "prepare", config)
    assert "looks like a secret" in message
    assert "hunter2" not in message


def test_an_error_that_quotes_a_secret_shows_its_name(monkeypatch):
    monkeypatch.setenv("PLACE", "not an address hunter2")
    with pytest.raises(BadInputError, match="Correct `storage_options`") as caught:
        read_source("s3://corpus/a.txt", storage_options={"endpoint_url": "$PLACE"})
    assert "$PLACE" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_public_bucket_is_read_anonymously_while_the_run_goes_to_another_server(quick, bucket, tmp_path, monkeypatch):
    (tmp_path / "public").mkdir()
    with S3Server(tmp_path / "public") as public:
        with monkeypatch.context() as there:
            there.setenv("AWS_ENDPOINT_URL", public.url)
            open_store(corpus := f"s3://{public.bucket}/corpus").write("a.jsonl", jsonl(records_of(DOCUMENTS)))
        source = {"path": corpus, "storage_options": {"anon": True, "endpoint_url": public.url}}
        config = write_config(tmp_path, {"data.train": source}, run=bucket)
        with pytest.raises(BadInputError, match=r"Cannot read|No file is at"):
            api.prepare(config)
        arn = f"arn:aws:s3:::{public.bucket}"
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        botocore.session.Session().create_client("s3", endpoint_url=public.url).put_bucket_policy(
            Bucket=public.bucket,
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule | {"Resource": [arn, f"{arn}/*"]}]}),
        )
        api.prepare(config)
    assert sorted(opened(config).texts()) == sorted(DOCUMENTS)


@pytest.mark.parametrize("query", ["", "?X-Signature=s3cr3t"])
def test_an_index_page_gives_its_files_but_no_link_with_a_secret(cli, tmp_path, query):
    site = tmp_path / "site"
    write_jsonl(site / "texts/a.jsonl", DOCUMENTS[:40])
    (site / "texts/index.html").write_text(f'<a href="?C=N;O=D">Name</a> <a href="a.jsonl{query}">a.jsonl</a>')
    with http_server(functools.partial(SimpleHTTPRequestHandler, directory=site)) as server:
        config = write_config(tmp_path, {"data.train": f"http://127.0.0.1:{server.server_port}/texts/*"})
        result = cli("prepare", config, "--json")
    if query:
        assert (result.code, "holds a password, a token or a query" in result.err) == (2, True)
        assert files_of(tmp_path / "run") == {}
    else:
        assert (result.json["documents"], result.json["skipped"]) == (40, 0)
