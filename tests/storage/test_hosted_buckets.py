"""What hosted stores do and a local MinIO does not, from a stand-in that speaks just enough S3, over TLS."""

import ssl
from http.server import BaseHTTPRequestHandler
from unittest.mock import patch

import pytest

from milepost.core.errors import BadInputError, StoreError
from milepost.storage.store import open_store
from support.loopback import http_server
from support.stores import self_signed


@pytest.fixture
def hosted(tmp_path, monkeypatch):
    """`refuse` may return a status and a code for a request. `stored` has what was put."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # An upload waits for its "100 Continue".

        def do_PUT(self):
            is_chunked = "aws-chunked" in self.headers.get("Content-Encoding", "")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, code = (400, "InvalidArgument") if is_chunked else server.refuse(self) or (200, "")
            if not code:
                server.stored[self.path] = body
            reply = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>".encode() * bool(code)
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_DELETE = do_PUT

        def log_message(self, *_):
            pass

    certificate, key = self_signed(tmp_path)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with http_server(Handler, tls=context) as server:
        server.stored, server.refuse = {}, lambda _: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        yield server


@pytest.mark.slow
def test_an_upload_over_tls_has_no_checksum_trailer(hosted):
    open_store("s3://bucket/run").write("file", b"data")
    assert hosted.stored == {"/bucket/run/file": b"data"}


def test_a_server_with_a_name_and_a_path_gets_the_bucket_in_the_path(monkeypatch):
    """No socket is opened. Hugging Face's buckets have such an endpoint, and no host for each bucket."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://s3.example.invalid/team")
    with patch("botocore.httpsession.URLLib3Session.send", side_effect=OSError) as send, pytest.raises(StoreError):
        open_store("s3://bucket/run", retry_seconds=0).write("file", b"data")
    assert send.call_args.args[0].url == "https://s3.example.invalid/team/bucket/run/file"


@pytest.mark.parametrize("code", ["ClientDisconnect", "KMS.ThrottlingException"])
def test_a_refusal_that_passes_is_retried(hosted, code):
    refusals = [(400, code)]
    hosted.refuse = lambda _: refusals and refusals.pop()
    open_store("s3://bucket/run", retry_seconds=60).write("file", b"data")
    assert (refusals, list(hosted.stored.values())) == ([], [b"data"])


def test_a_store_may_refuse_the_name_of_a_folder(hosted):
    hosted.refuse = lambda _: (400, "InvalidArgument")
    open_store("s3://bucket/run").delete("checkpoints/1/")
    with pytest.raises(StoreError):
        open_store("s3://bucket/run").delete("checkpoints/1/file")


@pytest.fixture
def keys(tmp_path, monkeypatch):
    """Writes an access key to the credentials file, which is then the only source of them."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    return lambda name: file.write_text(f"[default]\naws_access_key_id={name}\naws_secret_access_key=dummy\n")


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
@pytest.mark.slow
def test_credentials_that_are_renewed_on_disk_are_read(hosted, keys, refusal):
    keys("dummy-old")
    (store := open_store("s3://bucket/run", retry_seconds=20)).write("before", b"")
    keys("dummy-new")
    hosted.refuse = lambda request: "dummy-old" in request.headers["Authorization"] and refusal
    store.write("after", b"")
    assert "/bucket/run/after" in hosted.stored
    hosted.refuse = lambda _: (403, "AccessDenied")
    with pytest.raises(BadInputError, match="refused access"):
        store.write("never", b"")


def test_credentials_that_have_not_come_yet_are_worth_another_start(hosted, keys):
    with pytest.raises(StoreError, match="credentials") as caught:
        open_store("s3://bucket/run").write("file", b"")
    assert (caught.value.exit_code, caught.value.is_transient) == (1, True)
    keys("dummy-late")
    open_store("s3://bucket/run").write("file", b"")
