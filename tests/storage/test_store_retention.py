"""A bucket that keeps deleted files bills them, and its user hears of that before the bill."""

import secrets
from contextlib import closing
from unittest.mock import patch

import pytest
from azure.storage.blob import BlobClient, BlobProperties, BlobServiceClient, RetentionPolicy

from milepost import api
from milepost.core.config.loading import validate
from milepost.core.text import format_bytes
from milepost.monitoring.progress import describe_retention
from milepost.storage.run.state import RunState
from milepost.storage.store import open_store
from milepost.storage.store.backend import Retention
from support.gcs import GcsStandIn
from support.runs import TINY, write_config
from support.stores import Azurite

A_WEEK = {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}
VERSIONED = {"versioning": {"enabled": True}}


@pytest.fixture
def gcs(monkeypatch):
    with GcsStandIn() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


def retention_at(url):
    (store := open_store(url)).write("file", b"")
    found = store.retention("file")
    store.write("after", b"")
    return found and (found.feature, found.days)


def expiring(**condition):
    return {"lifecycle": {"rule": [{"action": {"type": "Delete"}, "condition": condition}]}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (A_WEEK, ("soft delete", 7)),
        ({"softDeletePolicy": {"retentionDurationSeconds": "0"}}, None),
        (VERSIONED, ("versioning", None)),
        (VERSIONED | A_WEEK | expiring(daysSinceNoncurrentTime=2), ("versioning", 9)),
        (VERSIONED | expiring(daysSinceNoncurrentTime=2, matchesPrefix=["logs/"]), ("versioning", None)),
        (None, None),
    ],
)
def test_gcs_says_how_long_it_keeps_deleted_files(gcs, settings, expected):
    gcs.settings = settings
    assert retention_at(f"{gcs.root}/run") == expected


def test_s3_says_how_long_it_keeps_deleted_files(s3_server, bucket):
    s3, name = s3_server.client, f"versioned-{secrets.token_hex(4)}"
    s3.create_bucket(Bucket=name)
    assert retention_at(f"s3://{name}/run") is None
    s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    assert retention_at(f"s3://{name}/run") == ("versioning", None)
    rule = {"Status": "Enabled", "Filter": {"Prefix": "run/"}, "NoncurrentVersionExpiration": {"NoncurrentDays": 3}}
    s3.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration={"Rules": [rule]})
    assert [retention_at(f"s3://{name}/{run}") for run in ("run", "other")] == [("versioning", 3), ("versioning", None)]


@pytest.mark.slow
def test_azure_says_how_long_it_keeps_deleted_files(tmp_path, monkeypatch):
    with Azurite(tmp_path) as server:
        [(variable, connection)] = server.environment.items()
        monkeypatch.setenv(variable, connection)
        assert retention_at(f"{server.root}/run") is None
        with closing(BlobServiceClient.from_connection_string(connection)) as account:
            account.set_service_properties(delete_retention_policy=RetentionPolicy(enabled=True, days=5))
        assert retention_at(f"{server.root}/run") == ("soft delete", 5)
        versioned = BlobProperties(**{"x-ms-version-id": "2030-01-01T00:00:00Z"})  # Azurite has no versions.
        with patch.object(BlobClient, "get_blob_properties", return_value=versioned):
            assert retention_at(f"{server.root}/run") == ("versioning", None)


@pytest.mark.parametrize(("days", "size"), [(7, 7 * 24 * 6 * 10**9), (None, 30 * 24 * 6 * 10**9)])
def test_the_size_is_that_of_the_checkpoints_of_the_time_for_which_they_are_kept(days, size):
    state = RunState(config=validate(TINY | {"chunk": {"minutes": 10}}, "A config"))
    assert format_bytes(size) in describe_retention(Retention("it", days, ""), state, 10**9, 30 * 86_400)


def test_only_the_first_start_says_so_with_the_size(quick, gcs, tmp_path, caplog):
    gcs.settings, events = A_WEEK, []
    config = write_config(tmp_path, {"chunk.steps": 7}, run=f"{gcs.root}/run")
    api.train(config, stop_after_chunks=2, subscribers=[events.append])
    api.train(config, stop_after_chunks=1)
    size = next(event.size for event in events if isinstance(event, api.Committed))
    [notice] = [line for line in caplog.messages if "soft delete" in line]
    assert ("for 7 days" in notice, format_bytes(6 * size) in notice, "--clear-soft-delete" in notice) == (True,) * 3


def test_an_account_that_may_not_ask_trains_without_a_word(quick, gcs, tmp_path, caplog):
    gcs.settings = None
    assert api.train(write_config(tmp_path, {"train.steps": 2}, run=f"{gcs.root}/run")).reason == "complete"
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.slow
def test_plan_says_so_with_the_size(gcs, tmp_path):
    gcs.settings = A_WEEK
    found = api.plan(write_config(tmp_path, {"chunk.steps": 7}, run=f"{gcs.root}/run"))
    [notice] = [warning for warning in found.warnings if "soft delete" in warning]
    assert format_bytes(6 * found.checkpoint_bytes) in notice
