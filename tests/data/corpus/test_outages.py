"""A corpus's server that is busy, or loses connections, while it is listed or read."""

import functools
import gzip
import http.server
import time
from contextlib import ExitStack
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from milepost.core.errors import BadInputError, UnreachableError
from milepost.data.corpus import remote
from milepost.data.corpus.remote import open_url
from support.corpus_servers import SERVERS, hub
from support.datasets import read_source
from support.formats import jsonl, parquet, records_of, write
from support.loopback import gateway_to, http_server
from support.runs import write_config

FILES = {"set/a.jsonl.gz": gzip.compress(jsonl(records_of(["A"]))), "set/more/b.parquet": parquet(records_of(["B"]))}


@pytest.fixture
def waits(monkeypatch):
    """Time passes only by waiting, and every wait is noted."""
    waited = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waited.append))
    monkeypatch.setattr("tenacity.time", SimpleNamespace(monotonic=lambda: sum(waited)))
    return waited


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def website(tmp_path):
    write(tmp_path / "site", FILES)
    with (
        http_server(functools.partial(QuietHandler, directory=tmp_path / "site")) as server,
        gateway_to(f"http://127.0.0.1:{server.server_port}") as gateway,
    ):
        yield gateway


def fail_from(gateway, first, fault, count):
    gateway.requests.clear()
    gateway.fault = lambda number, _: fault if first <= number < first + count else None


@pytest.mark.parametrize("fault", [429, 503, "hang up", "cut"])
@pytest.mark.slow
def test_a_web_server_may_fail_at_any_request(website, waits, fault):
    read = functools.partial(read_source, f"{website.url}/set/**/*.*")
    assert read() == (["A", "B"], {})
    for first in range(len(website.requests)):
        fail_from(website, first, fault, count=4)  # The client itself gets past one or two.
        assert read() == (["A", "B"], {}), first
    assert waits


@pytest.mark.slow
def test_an_outage_that_lasts_is_never_taken_for_bad_input_or_an_empty_folder(website, waits):
    read = functools.partial(read_source, f"{website.url}/set/**/*.*", bad_records="skip")
    read()
    for first in range(len(website.requests)):
        fail_from(website, first, 503, count=10**6)
        website.fault_headers = {"Retry-After": "70"}
        with pytest.raises(UnreachableError, match="status 503"):
            read()


def test_the_command_exits_1_after_two_minutes(cli, tmp_path, website, waits):
    website.fault = lambda *_: 503
    result = cli("prepare", write_config(tmp_path, {"data.train": f"{website.url}/set/a.jsonl.gz"}))
    assert result.code == 1
    assert "busy or down" in result.err
    assert 110 <= sum(waits) <= 120


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_heeded(website, waits, as_date):
    website.fault_headers = {"Retry-After": formatdate(time.time() + 50, usegmt=True) if as_date else "50"}
    fail_from(website, 0, 429, count=2)
    assert read_source(f"{website.url}/set/a.jsonl.gz")[0] == ["A"]
    assert waits == [pytest.approx(50, abs=10)]


def test_a_wait_of_an_hour_is_left_to_the_caller(website, waits):
    website.fault, website.fault_headers = lambda *_: 429, {"Retry-After": "3600"}
    with pytest.raises(UnreachableError, match="in 3,600 seconds"):
        read_source(f"{website.url}/set/a.jsonl.gz")
    assert not waits


@pytest.mark.parametrize(("status", "said"), [(403, "Cannot read .*403"), (404, "No file is at")])
def test_a_refusal_is_bad_input_at_once(website, waits, status, said):
    website.fault = lambda *_: status
    with pytest.raises(BadInputError, match=said):
        read_source(f"{website.url}/set/a.jsonl.gz")
    assert not waits


@pytest.fixture(params=SERVERS)
def served(request, monkeypatch):
    """The gateway to a server that has FILES, their root, and the options that lead there."""
    with ExitStack() as stack:
        yield request.param(stack, request, monkeypatch, FILES)


@pytest.mark.parametrize("path", ["set", "set/*/*.parquet"])
def test_each_kind_of_server_is_waited_for_while_it_is_listed_and_read(served, waits, path):
    gateway, root, options = served
    read = functools.partial(read_source, f"{root}/{path}", storage_options=options)
    expected = (["A", "B"] if path == "set" else ["B"], {})
    assert read() == expected
    gateway.requests.clear()
    read()
    for first in sorted({gateway.requests.index(request) for request in gateway.requests}):
        # The outage lasts until Milepost has waited, so the client's own tries are all used up.
        gateway.requests.clear()
        waits.clear()
        gateway.fault = lambda number, _, first=first: 503 if number >= first and not waits else None
        assert read() == expected, first
    gateway.fault = lambda *_: 429
    with pytest.raises(UnreachableError, match="status 429"):
        read()


def test_a_read_goes_on_from_the_byte_at_which_it_failed(request, monkeypatch, waits):
    content = bytes(range(251)) * 1000
    with ExitStack() as stack:
        gateway, root, _ = hub(stack, request, monkeypatch, {"a.bin": content})
        options = f'{{"endpoint": "{gateway.url}", "token": false}}'
        with open_url(f"{root}/a.bin", options, block_bytes=1000) as file:
            start = file.read(100_000)
            gateway.fault = lambda *_: None if waits else "cut"
            assert start + file.read() == content
    assert waits == [0.1]


def test_a_server_that_never_answered_is_given_up_soon(waits):
    def refused():
        raise ConnectionRefusedError

    with pytest.raises(ConnectionRefusedError):
        remote.retried("https://mistyped/a.txt", refused)
    assert 1 < sum(waits) <= 3
