import errno
import os
import secrets
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

from milepost.core.errors import BadInputError, DamagedError, StoreError, UnreachableError
from milepost.storage.run import tensors
from milepost.storage.store import open_store
from milepost.storage.store.backend import TransientError
from milepost.storage.store.store import BACKENDS
from support.servers import S3Server, free_port

needs_minio = pytest.mark.skipif(not S3Server.is_minio, reason="needs MinIO on PATH")


def no_hard_links():
    return patch("os.link", side_effect=OSError(errno.EPERM, "Operation not permitted"))


def test_files_are_written_read_listed_and_deleted(place):
    store = open_store(place)
    assert (store.names(), store.read("a/b"), store.age("a/b")) == ([], None, None)
    store.write("a/b", b"0123456789")
    store.write("c d?*", b"")
    assert ([name for name in store.names() if name != ".partial/"], store.names("a")) == (["a/", "c d?*"], ["b"])
    assert (store.read("a/b", 2, 5), store.read("a/b", 20, 30), store.read("c d?*")) == (b"234", b"", b"")
    assert abs(store.age("a/b")) < 60
    store.delete("a/b")
    store.delete("a/b")
    assert store.read("a/b") is None


def assert_one_winner_in_each_race(url):
    store, barrier = open_store(url), threading.Barrier(8)

    def racer(number):
        won = []
        for race in range(15):
            barrier.wait()
            won.append(store.create(f"race-{race}", b"%d" % number) == b"%d" % number)
        return won

    with ThreadPoolExecutor(8) as pool:
        assert [sum(race) for race in zip(*pool.map(racer, range(8)), strict=True)] == [1] * 15


def test_the_place_fixture_has_every_back_end():
    assert set(BACKENDS) == {"file", "s3"}


def test_a_race_to_create_has_one_winner(place):
    assert_one_winner_in_each_race(place)


def test_a_race_has_one_winner_without_hard_links(tmp_path):
    with no_hard_links():
        assert_one_winner_in_each_race(str(tmp_path))


def test_a_create_whose_reply_was_lost_still_wins(place):
    store = open_store(place)
    real, replies = store.backend.create, iter([TransientError("reset")])

    def lossy(path, data):
        real(path, data)
        raise next(replies)

    with patch.object(store.backend, "create", lossy):
        assert store.create("slot", b"ours") == b"ours"


def test_one_bad_transfer_is_not_damage_but_two_are(place):
    store = open_store(place)
    file = store.put("file", b"good")
    with patch.object(store.backend, "read", side_effect=[b"evil", b"good"]):
        assert store.fetch(file) == b"good"
    store.write("file", b"evil")
    with pytest.raises(DamagedError, match="fails its hash"):
        store.fetch(file)


def test_an_outage_of_minutes_is_ridden_out_and_a_longer_one_reported(tmp_path):
    store, now = open_store(str(tmp_path), patience=900), [0.0]

    def back_after(seconds):
        def read(*_):
            if now[0] < seconds:
                raise TransientError("down")
            return b"back"

        return patch.object(store.backend, "read", read)

    with patch("time.monotonic", lambda: now[0]), patch("time.sleep", lambda wait: now.append(now.pop() + wait)):
        with back_after(600):
            assert store.read("file") == b"back"
        with back_after(6000), pytest.raises(UnreachableError):
            store.read("file")


@pytest.mark.parametrize("ask", [lambda s: s.read("a"), lambda s: s.names(), lambda s: s.age("a")])
def test_a_store_that_is_down_does_not_look_empty(monkeypatch, ask):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(UnreachableError):
        ask(open_store("s3://bucket/run", patience=0))


@pytest.mark.parametrize("ask", [lambda s: s.read("a"), lambda s: s.names(), lambda s: s.write("a", b"")])
def test_a_missing_bucket_is_named_and_not_retried(bucket, ask):
    with pytest.raises(BadInputError, match="'no-such-bucket' does not exist"):
        ask(open_store("s3://no-such-bucket/run", patience=3600))


@needs_minio
def test_wrong_credentials_are_named_without_being_shown(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret := secrets.token_hex(8))
    with pytest.raises(BadInputError, match="refused access") as caught:
        open_store(bucket, patience=3600).names()
    assert secret not in str(caught.value)


def test_a_full_disk_is_named_and_leaves_nothing_behind(tmp_path):
    full = patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    (tmp_path / ".partial").mkdir()
    with full, pytest.raises(StoreError, match="is full"):
        open_store(str(tmp_path), patience=3600).write("file", b"data")
    assert [names for _, _, names in os.walk(tmp_path) if names] == []


def test_tensors_of_any_size_come_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "FILE_BYTES", 400)
    store, chance = open_store(str(tmp_path)), np.random.default_rng(0)
    shapes = {"z": (3,), "big": (23, 10), "step": (), "a": (2, 2), "bigger": (31, 10), "last": (5,)}
    saved = {name: chance.random(shape, np.float32) for name, shape in shapes.items()}
    files = tensors.upload_tensors(store, "weights", saved.items(), lambda: None)
    loaded = list(tensors.fetch_tensors(store, files, lambda: None))
    assert len(loaded) == len(saved)
    np.testing.assert_equal(dict(loaded), saved)
    assert max(file.size for file in files) < 800


def test_a_large_tensor_goes_up_in_bounded_memory_and_in_whole_requests(bucket, s3_server, monkeypatch):
    monkeypatch.setattr(tensors, "FILE_BYTES", 1 << 20)
    store, tensor = open_store(bucket), np.ones((64, 1 << 18), np.float32)
    store.names()
    tracemalloc.start()
    files = tensors.upload_tensors(store, "weights", [("w", tensor)], lambda: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 3
    key = f"{bucket.split('/', 3)[3]}/{files[0].path}"
    assert "-" not in s3_server.client.head_object(Bucket=s3_server.bucket, Key=key)["ETag"]  # multipart ETags have one
