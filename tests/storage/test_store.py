import errno
import os
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest

from milepost.core.errors import BadInputError, StoreError, UnreachableError
from milepost.storage.run import tensors
from milepost.storage.store import open_store
from milepost.storage.store.backend import TransientError


def test_an_outage_of_minutes_is_ridden_out_and_a_longer_one_reported(tmp_path):
    store, now = open_store(str(tmp_path), retry_seconds=900), [0.0]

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


def test_a_retry_ends_when_the_patience_is_taken_away(tmp_path):
    store = open_store(str(tmp_path), retry_seconds=3600)

    def read(*_):
        store.retry_seconds = 0
        raise TransientError("down")

    with patch.object(store.backend, "read", read), pytest.raises(UnreachableError):
        store.read("file")


@pytest.mark.parametrize("ask", [lambda s: s.read("a"), lambda s: s.names(), lambda s: s.write("a", b"")])
def test_a_missing_bucket_is_named_and_not_retried(bucket, ask):
    with pytest.raises(BadInputError, match="'no-such-bucket' does not exist"):
        ask(open_store("s3://no-such-bucket/run", retry_seconds=3600))


def test_a_full_disk_is_named_and_leaves_nothing_behind(tmp_path):
    full = patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    (tmp_path / ".partial").mkdir()
    with full, pytest.raises(StoreError, match="is full"):
        open_store(str(tmp_path), retry_seconds=3600).write("file", b"data")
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
