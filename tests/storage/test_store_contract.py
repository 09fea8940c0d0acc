"""What every back end must do, on every server that can run on loopback. That for GCS is a stand-in."""

import posixpath
import secrets
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError

from milepost import api
from milepost.core.errors import BadInputError, DamagedError, StoreError, UnreachableError
from milepost.storage.store import open_store
from milepost.storage.store.backend import TransientError
from milepost.storage.store.store import BACKENDS
from support.gcs import GcsStandIn, Refusal
from support.quick import in_one_process
from support.runs import copy_files, garbage_in, result_of, unbroken, write_config
from support.servers import free_port
from support.stores import Azurite, MinioOverTls, SeaweedFS, azure_environment
from support.trainer_faults import Fault

SERVERS = {"minio-tls": MinioOverTls, "seaweedfs": SeaweedFS, "azurite": Azurite, "gcs": GcsStandIn}
BUCKETS = [pytest.param(name, marks=[] if name == "gcs" else pytest.mark.slow) for name in SERVERS]
in_buckets = pytest.mark.parametrize("anywhere", BUCKETS, indirect=True)


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    with ExitStack() as stack:
        servers = {}

        def server(name):
            if name not in servers:
                servers[name] = stack.enter_context(SERVERS[name](tmp_path_factory.mktemp(name)))
            return servers[name]

        yield server


@pytest.fixture
def new_place(running, monkeypatch):
    def place(name):
        for variable, value in running(name).environment.items():
            monkeypatch.setenv(variable, value)
        return f"{running(name).root}/{secrets.token_hex(6)}"

    return place


@pytest.fixture(params=["folder", *BUCKETS])
def anywhere(request, new_place, tmp_path):
    return str(tmp_path / "place") if request.param == "folder" else new_place(request.param)


def test_every_back_end_has_a_server():
    assert set(BACKENDS) == {"file", *(server.root.partition(":")[0] for server in SERVERS.values())}


def test_files_are_written_read_listed_and_deleted(anywhere):
    store, odd = open_store(anywhere), "c d?*#%20+é"
    assert (store.names(), store.read("a/b"), store.age("a/b")) == ([], None, None)
    store.write("a/b", b"first")
    store.write("a/b", b"0123456789")
    store.write(odd, b"")
    assert ([name for name in store.names() if name != ".partial/"], store.names("a")) == (["a/", odd], ["b"])
    ranges = [(2, 5), (0, 1), (0, 99), (7, None), (None, 3), (20, 30), (0, 0), (4, 4)]
    assert [store.read("a/b", *part) for part in ranges] == [b"0123456789"[slice(*part)] for part in ranges]
    assert (store.read(odd), store.read(odd, 0, 10)) == (b"", b"")
    assert abs(store.age("a/b")) < 60
    store.delete("a/")
    assert store.names("a") == ["b"]
    store.delete("a/b")
    store.delete("a/b")
    store.delete("a/")
    assert (store.read("a/b"), "a/" in store.names()) == (None, False)


def test_sizes_are_listed_at_any_depth_and_only_below_the_store(anywhere):
    files = {f"a/{number}/c d": bytes(number) for number in range(25)} | {"top": b"12"}
    for path, data in (files | {"../run-2/other": b"x"}).items():
        open_store(anywhere).write(posixpath.normpath(f"run/{path}"), data)
    expected = {path: len(data) for path, data in files.items()}
    assert open_store(f"{anywhere}/run").sizes() == open_store(anywhere).below("run").sizes() == expected


def test_a_file_of_a_checkpoints_size_comes_back_whole(anywhere):
    store, data = open_store(anywhere), secrets.token_bytes(1 << 20) * 33
    assert store.fetch(store.put("large", data)) == data


def test_a_create_that_loses_gets_the_winners_file_whatever_its_size(anywhere):
    store = open_store(anywhere, retry_seconds=20)
    assert store.create("slot", b"winner") == store.create("slot", bytes(5 << 20)) == b"winner"


def assert_one_winner_in_each_race(url, races=15):
    store, barrier = open_store(url, retry_seconds=60), threading.Barrier(8, timeout=120)

    def racer(number):
        won = []
        for race in range(races):
            barrier.wait()
            won.append(store.create(f"races/{race:02}", b"%d" % number) == b"%d" % number)
        return won

    with ThreadPoolExecutor(8) as pool:
        assert [sum(race) for race in zip(*pool.map(racer, range(8)), strict=True)] == [1] * races


def test_a_race_to_create_has_one_winner(anywhere, request):
    """SeaweedFS has the losers of a race wait for seconds."""
    assert_one_winner_in_each_race(anywhere, 4 if "seaweedfs" in request.node.name else 15)


def test_a_listing_of_several_pages_is_whole(new_place):
    store, names = open_store(new_place("gcs")), [f"{number:02}{'/' * (number % 2)}" for number in range(45)]
    for name in names:
        store.write(f"{name}file" if name.endswith("/") else name, b"")
    assert store.names() == names


def test_a_race_has_one_winner_without_hard_links(tmp_path):
    with patch("os.link", side_effect=PermissionError(1, "Operation not permitted")):
        assert_one_winner_in_each_race(str(tmp_path))


def test_a_create_whose_reply_was_lost_still_wins(anywhere):
    store = open_store(anywhere, retry_seconds=60)
    real, replies = store.backend.create, iter([TransientError("reset")])

    def lossy(path, data):
        real(path, data)
        raise next(replies)

    with patch.object(store.backend, "create", lossy):
        assert store.create("slot", b"ours") == b"ours"


def test_one_bad_transfer_is_not_damage_but_two_are(anywhere):
    store = open_store(anywhere)
    file = store.put("file", b"good")
    with patch.object(store.backend, "read", side_effect=[b"evil", b"good"]):
        assert store.fetch(file) == b"good"
    store.write("file", b"evil")
    with pytest.raises(DamagedError, match="fails its hash"):
        store.fetch(file)


def test_a_file_is_copied_within_a_store_and_a_missing_one_is_damage(anywhere):
    source, target = open_store(f"{anywhere}/a"), open_store(f"{anywhere}/b")
    file = source.put("file", b"data")
    assert target.fetch(target.copy(source, file, "copy")) == b"data"
    with pytest.raises(DamagedError, match="is missing"):
        target.copy(source, file.replace(path="absent"), "other")


QUESTIONS = [lambda s: s.read("a"), lambda s: s.names(), lambda s: s.age("a"), lambda s: s.write("a", b"")]


@in_buckets
def test_a_missing_bucket_is_named_and_not_retried(anywhere):
    store = open_store(f"{anywhere.partition(':')[0]}://no-such-bucket/run", retry_seconds=3600)
    with pytest.raises(BadInputError, match="'no-such-bucket' does not exist"):
        store.names()


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_store_that_is_down_does_not_look_empty_or_show_a_secret(monkeypatch, scheme):
    nowhere = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", nowhere)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={nowhere}/a;SharedAccessSignature=sig=secret")
    for ask in QUESTIONS:
        with pytest.raises(UnreachableError) as caught:
            ask(open_store(f"{scheme}://bucket/run", retry_seconds=0))
        assert "secret" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minio-tls", "seaweedfs", "azurite"])
def test_wrong_credentials_are_named_without_being_shown(new_place, running, monkeypatch, name):
    url, secret = new_place(name), secrets.token_hex(8)
    wrong = azure_environment(running(name).port, secret) if name == "azurite" else {"AWS_SECRET_ACCESS_KEY": secret}
    monkeypatch.setenv(*wrong.popitem())
    for ask in QUESTIONS:
        with pytest.raises(BadInputError, match="refused access") as caught:
            ask(open_store(url, retry_seconds=3600))
        assert secret not in str(caught.value)


@pytest.mark.slow
def test_gcs_is_retried_only_where_that_may_help(new_place, running):
    store, refusals = open_store(new_place("gcs"), retry_seconds=60), running("gcs").refusals
    refusals += [
        Refusal(429, "Slow down."),
        Refusal(503, "Backend Error"),
        Refusal(404, "Not Found"),
        Refusal(410, "Gone"),
    ]
    store.write("file", b"data")
    assert (store.read("file"), refusals) == (b"data", [])
    refusals += [Refusal(403, "Forbidden")] * 2  # Credentials that were accepted once are read again.
    with pytest.raises(BadInputError, match="refused access"):
        store.read("file")


def test_a_token_that_cannot_be_renewed_for_a_while_is_an_outage(new_place):
    (store := open_store(new_place("gcs"), retry_seconds=60)).write("file", b"data")
    unreachable = RefreshError("The token's service does not answer.")
    unreachable.__cause__ = TransportError()
    failures = [unreachable, DefaultCredentialsError(), DefaultCredentialsError()]

    def sign(_credentials, _request, _method, url, _headers):
        if failures and "/o/" in url:  # The client also asks about the bucket, by itself.
            raise failures.pop(0)

    with patch("google.auth.credentials.AnonymousCredentials.before_request", sign):
        assert (store.read("file"), failures) == (b"data", [])


def test_gcs_without_credentials_is_worth_another_start(monkeypatch, tmp_path):
    """A named file ends the search for credentials, so no other place is asked."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(StoreError, match="no credentials"):
        open_store("gs://bucket/run").names()


@pytest.mark.parametrize(("text", "cause"), [("", "which storage account"), ("secret", "malformed")])
def test_azure_needs_an_account(monkeypatch, text, cause):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    with pytest.raises(BadInputError, match=cause):
        open_store("az://container/run").names()


@pytest.mark.parametrize(("scheme", "extra"), [("gs", "gcs"), ("az", "azure")])
def test_a_missing_client_names_its_extra(scheme, extra):
    with patch("pkgutil.resolve_name", side_effect=ImportError), pytest.raises(BadInputError, match=rf"\[{extra}\]"):
        open_store(f"{scheme}://bucket/run")


@pytest.mark.slow
def test_a_run_goes_on_through_every_store(quick, new_place, tmp_path):
    run, corpus = tmp_path / "run", new_place("azurite")
    write_config(tmp_path)
    open_store(corpus).write("corpus.jsonl", (tmp_path / "corpus.jsonl").read_bytes())
    api.train(write_config(tmp_path, {"data.train": f"{corpus}/*.jsonl"}), stop_after_steps=8)
    open_store(corpus).delete("corpus.jsonl")
    for name in ("minio-tls", "azurite", "seaweedfs", "gcs"):  # One process has one endpoint for S3 at a time.
        copy_files(run, run := new_place(name))
        api.train(run, stop_after_steps=8)
    assert result_of(run) == unbroken()


@in_buckets
def test_a_run_is_killed_in_an_upload_and_resumed(start, anywhere, tmp_path):
    config, fault = write_config(tmp_path, {"chunk.steps": 10}, run=anywhere), Fault(tmp_path, "wait in upload")
    with in_one_process():
        api.train(config, stop_after_chunks=1)
    fault.await_strike(command := start("train", anywhere, env=fault.env))
    command.signal(signal.SIGKILL, group=True)
    command.result()
    assert (api.status(anywhere).step, bool(garbage_in(anywhere))) == (10, True)
    assert start("train", anywhere).result().code == 0
    assert (result_of(anywhere), garbage_in(anywhere)) == (unbroken(), [])
