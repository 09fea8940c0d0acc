"""Each kind of server that a corpus may lie on. Each gives its gateway, the root of `files`, and `storage_options`."""

import time
from types import SimpleNamespace

import fsspec
import pytest

from milepost.storage.store import open_store

from .gcs import GcsStandIn
from .hub import NAME, hub_serving
from .loopback import gateway_to
from .stores import Azurite, azure_environment


def hub(stack, request, monkeypatch, files):
    gateway = stack.enter_context(gateway_to(stack.enter_context(hub_serving(files))))
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None, time=time.time))
    return gateway, f"hf://datasets/{NAME}", {"endpoint": gateway.url, "token": False}


def s3(stack, request, monkeypatch, files):
    root = request.getfixturevalue("bucket")
    for name, content in files.items():
        open_store(root).write(name, content)
    gateway = stack.enter_context(gateway_to(request.getfixturevalue("s3_server").url))
    return gateway, root, {"endpoint_url": gateway.url, "config_kwargs": {"retries": {"total_max_attempts": 1}}}


def gcs(stack, request, monkeypatch, files):
    from gcsfs.core import GCSFileSystem

    async def no_wait(_):
        pass

    # The class that gcsfs registers also asks Google's own servers about the bucket, whatever the endpoint.
    fsspec.register_implementation("gs", GCSFileSystem, clobber=True)
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=no_wait))
    server = stack.enter_context(GcsStandIn())
    for name, content in files.items():
        server.insert(name, content, {})
    gateway = stack.enter_context(gateway_to(server.url))
    return gateway, server.root, {"endpoint_url": gateway.url, "token": "anon"}


def azure(stack, request, monkeypatch, files):
    server = stack.enter_context(Azurite(request.getfixturevalue("tmp_path")))
    for name, content in files.items():
        server.client.upload_blob(name, content)
    monkeypatch.setattr("azure.storage.blob._shared.policies_async.ExponentialRetry.get_backoff_time", lambda *_: 0)
    gateway = stack.enter_context(gateway_to(f"http://127.0.0.1:{server.port}"))
    monkeypatch.setenv("CORPUS_ACCOUNT", *azure_environment(gateway.server_port).values())
    return gateway, server.root, {"connection_string": "$CORPUS_ACCOUNT"}


SERVERS = [hub, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (s3, gcs, azure))]
