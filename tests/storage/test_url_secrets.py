"""A secret in a URL is known by where it stands, and reaches neither the store, nor Prefect, nor a log."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

import pytest

from milepost import api, flows
from milepost.core.config.loading import parse_yaml
from milepost.storage.store import urls
from support.loopback import http_server
from support.runs import DOCUMENTS, files_of, refused, write_config

SECRET = "hunter2"
URL = f"https://{SECRET}@127.0.0.1:9/a?code={SECRET}"


@pytest.mark.parametrize(
    "url",
    [
        "https://hunter2@host/a.txt",
        "HTTPS://me:hunter2@host/a.txt",
        "https://me:hunter2?more@host/a.txt",
        "https://me@example.com:hunter2@host/a.txt",
        "s3://hunter2@bucket/run",
        "s3://key:hunter2/more@bucket/run",
        "sftp://me:hunter2@host/a.txt",
        "https://host/a.txt?code=hunter2",
        "https://host/a.txt?hunter2",
        "https://host/a.txt?download=true&jwt=hunter2",
        "https://host/a.txt#access=hunter2",
        "https://host/my file.txt?t=hunter2",
        "az://container/run?sv=2024&x=hunter2",
        "zip://*.txt::https://hunter2@host/a.zip",
        "simplecache::https://host/a.txt?hunter2",
    ],
)
def test_a_login_or_a_query_is_refused_and_not_repeated(url):
    with pytest.raises(api.BadInputError, match="holds a password") as caught:
        urls.absolute(url)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "https://huggingface.co/datasets/a/b/resolve/main/c.parquet?download=true",
        "https://host/a.txt?dl=1&raw=true",
        "https://host/@someone/a.txt",
        "hf://datasets/owner/name@main/data",
        "s3://bucket/part-?.jsonl",
        "s3://bucket/year=202?/language=en/*.parquet",
        "s3://bucket/run@1200:average",
        "s3://bucket@best",
        "abfs://container@account.dfs.core.windows.net/corpus",
        "sftp://me@host/corpus",
        "zip://*.txt::https://host:8080/a.zip",
        "/home/me@work/what?a=b",
    ],
)
def test_an_ordinary_url_is_taken_as_it_is(url):
    assert urls.absolute(url) == url


@pytest.mark.parametrize(
    "key", ["run", "data.train", "data.validation", "data.store", "tokenizer", "init_from", "model.factory", "seed"]
)
def test_no_setting_takes_a_secret(cli, tmp_path, key):
    assert SECRET not in refused(cli, tmp_path, "prepare", write_config(tmp_path, {key: URL}))


def test_no_command_takes_a_secret(cli, tmp_path):
    api.train(config := write_config(tmp_path, {"train.steps": 1}))
    run, new = tmp_path / "run", tmp_path / "new"
    commands = [
        *([name, URL] for name in ("train", "plan", "status", "list", "verify", "sample", "delete", "schedule")),
        ["init", tmp_path / "new.yaml", "--data", URL],
        ["evaluate", run, "--data", URL],
        ["export", run, URL],
        ["report", run, "-o", URL],
        ["branch", run, URL],
        ["drill", config, "--scratch", URL],
        ["sweep", config, "--set", f"run={new}", "--vary", f"data.train='{URL}',other.txt"],
    ]
    for command in commands:
        message = refused(cli, tmp_path, *command)
        assert (SECRET in message, "holds a password" in message) == (False, True), command


@pytest.mark.parametrize(
    "source",
    [URL, {"path": "s3://corpus/a.txt", "storage_options": {"secret": SECRET}}],
    ids=["a URL", "an option"],
)
def test_a_flow_refuses_a_secret_before_prefect_hears_of_it(source):
    with pytest.raises(api.BadInputError, match="A parameter holds"):
        flows.pretrain("/run", {"data.train": source})


class Guarded(BaseHTTPRequestHandler):
    """Serves a corpus only to a request with the token and the signature."""

    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        is_allowed = query == {"format": "csv", "sig": f"{SECRET}/+="}
        is_allowed &= self.headers["Authorization"] == f"Bearer {SECRET}"
        body = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()
        self.send_response(200 if is_allowed else 403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_the_remedy_reads_a_guarded_corpus_and_stores_no_secret(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("SIG", f"{SECRET}/+=")
    remedy, options = urls.secret_in_url_error("It").remedy, {}
    for advice in ("{headers: {Authorization: 'Bearer ${TOKEN}'}}", "{params: {format: csv, sig: $SIG}}"):
        assert advice in remedy
        options |= parse_yaml(advice, "The remedy")
    with http_server(Guarded) as server:
        source = {"path": f"http://127.0.0.1:{server.server_port}/corpus.jsonl", "storage_options": options}
        result = cli("prepare", write_config(tmp_path, {"data.train": source}))
    assert result.code == 0, result.err
    assert SECRET not in result.out + result.err + repr(files_of(tmp_path / "run"))
