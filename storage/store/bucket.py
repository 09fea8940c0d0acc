"""A store under a prefix of an S3 bucket.

Every object goes up in one request. There is never a multipart upload for a kill to leave behind.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any

from aiobotocore.session import AioSession
from botocore import exceptions as boto
from botocore.utils import parse_timestamp
from s3fs import S3FileSystem

from ...core.errors import BadInputError, MilepostError, StoreError
from .backend import TransientError

_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and AWS_ENDPOINT_URL."
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage"}
_RETRY = {"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "ClientDisconnect"}
_RETRY |= {"ExpiredToken", "KMS.ThrottlingException"}
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z")
_MISCONFIGURED = (
    boto.PartialCredentialsError,
    boto.ProfileNotFound,
    boto.ConfigParseError,
    boto.ParamValidationError,
    ValueError,  # a malformed endpoint
)


class _NoAnswerError(TransientError):
    what_to_check = "the network and AWS_ENDPOINT_URL"


@lru_cache(maxsize=4)
def _client(_process: int, _settings: frozenset[tuple[str, str]]) -> S3FileSystem:
    """Shared, since making one takes a quarter of a second. It survives neither a fork nor a change of settings."""
    session = AioSession()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    # The Store does the retrying, so that it knows when a create was sent twice.
    client = S3FileSystem(
        session=session,
        use_listings_cache=False,
        skip_instance_cache=True,
        config_kwargs={
            "retries": {"total_max_attempts": 1},
            "connect_timeout": 5,
            "read_timeout": 60,
            "max_pool_connections": 32,
            # Over HTTPS the default sends checksums in trailers, which many stores reject. Our files have their own.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        },
    )
    client.retries = 1
    return client


def _parse_time(text: str) -> Any:
    """botocore's own parser takes half the time of listing a long ledger."""
    return datetime.fromisoformat(text) if _ISO_TIME.fullmatch(text) else parse_timestamp(text)


class Bucket:
    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self._accepted: S3FileSystem | None = None
        """The store has accepted this client's credentials."""

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._asking(path) as s3:
            # With more concurrency s3fs first asks for the size, which doubles the requests.
            key = f"{self._bucket}/{self._prefix}{path}"
            return bytes(s3.cat_file(key, start=start, end=end, max_concurrency=1))

    def write(self, path: str, data: bytes) -> None:
        self._call("put_object", path, Body=data)

    def create(self, path: str, data: bytes) -> None:
        self._call("put_object", path, Body=data, IfNoneMatch="*")

    def copy(self, url: str, path: str) -> bool:
        if url.startswith("s3://"):
            bucket, _, key = url.removeprefix("s3://").partition("/")
            with suppress(FileNotFoundError, NotImplementedError, BadInputError):
                self._call("copy_object", path, CopySource={"Bucket": bucket, "Key": key})
                return True
        return False

    def names(self, folder: str) -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        found: list[str] = []
        page: dict[str, Any] = {"IsTruncated": True}
        while page["IsTruncated"]:
            after = {"ContinuationToken": token} if (token := page.get("NextContinuationToken")) else {}
            with self._asking(folder) as s3:
                page = s3.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=prefix, Delimiter="/", **after)
            found += [item["Key"] for item in page.get("Contents", ())]
            found += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return [key.removeprefix(prefix) for key in found if key != prefix]

    def delete(self, path: str) -> None:
        # Some stores refuse a key that ends in a slash, and so hold none.
        with suppress(FileNotFoundError, *[StoreError] * path.endswith("/")):
            self._call("delete_object", path)

    def age(self, path: str) -> float:
        reply = self._call("head_object", path)
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - reply["LastModified"]).total_seconds())

    def discard_partial_writes(self) -> None:
        """The server drops a request that was cut short."""

    def free_bytes(self) -> None:
        return None

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        with self._asking(path) as s3:
            return s3.call_s3(method, Bucket=self._bucket, Key=self._prefix + path, **arguments)

    @contextmanager
    def _asking(self, path: str) -> Iterator[S3FileSystem]:
        """Gives the client, and translates its errors."""
        client = _client(os.getpid(), self._settings)
        try:
            yield client
            self._accepted = client
        except Exception as error:
            # s3fs turns replies into OSErrors that differ between servers, so go by the reply itself.
            reply = error if isinstance(error, boto.ClientError) else error.__cause__
            ours: Exception = _NoAnswerError(str(error) or type(error).__name__)
            if isinstance(reply, boto.ClientError):
                ours = self._translate(reply.response, path)
            elif isinstance(error, _MISCONFIGURED):
                ours = BadInputError(f"Cannot open {self._url}: {error}", _CREDENTIALS)
            elif isinstance(error, boto.NoCredentialsError):
                # A machine's role can take a while to arrive after a boot.
                ours = StoreError(f"There are no credentials for {self._url}.", _CREDENTIALS)
            if isinstance(ours, MilepostError) or "ExpiredToken" in str(ours):
                _client.cache_clear()  # The next client reads the credentials again.
            if isinstance(ours, BadInputError) and client is self._accepted:
                ours = _NoAnswerError(ours.cause)  # They may have been replaced since, so a new client gets a try.
            raise ours from error

    def _translate(self, response: Any, path: str) -> Exception:
        code = response.get("Error", {}).get("Code", "")
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return BadInputError(
                f"The bucket {self._bucket!r} does not exist.",
                "Create it, or correct its name. For a store other than AWS, set AWS_ENDPOINT_URL.",
            )
        if code == "NoSuchKey" or (status == 404 and response.get("Error", {}).get("Message") == "Not Found"):
            return FileNotFoundError(path)
        if status == 412:
            return FileExistsError(path)
        if status == 416:
            return EOFError(path)
        if status == 501:
            return NotImplementedError(code)
        if code in _FULL or status == 507:
            return StoreError(f"{self._url} is full ({code}).", "Free some space or raise the quota.")
        if status >= 500 or status in (404, 408, 409, 429) or code in _RETRY:
            return _NoAnswerError(f"{status} {code}")
        if status in (401, 403):
            return BadInputError(f"{self._url} refused access ({code}).", _CREDENTIALS)
        return StoreError(f"{self._url} refused a request for {path!r} ({status} {code}).", _CREDENTIALS)
