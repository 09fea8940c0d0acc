"""A store in an S3 bucket, or on any server with an S3 interface.

It calls botocore directly, with `If-None-Match: *` for create-if-absent. Every object goes up in one request, so a kill
never leaves a multipart upload behind. That limits an object to 5 GB, which is far more than any file of a run.
"""

import re
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

from botocore import exceptions as boto
from botocore.config import Config
from botocore.session import Session
from botocore.utils import parse_timestamp

from ...core.errors import BadInputError, StoreError
from .backend import SETTINGS_QUERY_ERRORS, Retention
from .buckets import CONNECT_SECONDS, CONNECTIONS, READ_SECONDS, Bucket, split_bucket_url

# Error codes that mean "out of space" or "try again", whatever HTTP status comes with them.
_FULL_CODES = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage"}
_TRANSIENT_CODES = {
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "ClientDisconnect",
    "ExpiredToken",
    "KMS.ThrottlingException",
}
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z")
_MISCONFIGURED = (
    boto.PartialCredentialsError,
    boto.ProfileNotFound,
    boto.ConfigParseError,
    boto.ParamValidationError,
    ValueError,  # a malformed endpoint
)


def _parse_time(text: str) -> Any:
    """A fast path for the usual timestamps. botocore's own parser takes half the time of listing a long ledger."""
    if _ISO_TIME.fullmatch(text):
        return datetime.fromisoformat(text)
    return parse_timestamp(text)


def _expiry_days(rule: dict[str, Any], key: str) -> float | None:
    """Returns the days after which a lifecycle rule deletes an old version of `key`, if it does."""
    scope = rule.get("Filter", rule)  # Older rules have their prefix at the top.
    scope = scope.get("And", scope)
    needs_tags = "Tag" in scope or "Tags" in scope
    if rule["Status"] != "Enabled" or needs_tags or not key.startswith(scope.get("Prefix", "")):
        return None
    days: float | None = rule.get("NoncurrentVersionExpiration", {}).get("NoncurrentDays")
    return days


class S3Bucket(Bucket):
    variable_prefixes = ("AWS_",)
    endpoint_variable = "AWS_ENDPOINT_URL"
    credentials_remedy = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and AWS_ENDPOINT_URL."

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        options = {}
        if start or end:
            last_byte = "" if end is None else end - 1  # An HTTP range includes its end.
            options["Range"] = f"bytes={start or 0}-{last_byte}"
        with self._client(path) as s3:
            reply = s3.get_object(Bucket=self._bucket, Key=self._prefix + path, **options)
            return bytes(reply["Body"].read())

    def write(self, path: str, data: bytes) -> None:
        self._call("put_object", path, Body=data)

    def create(self, path: str, data: bytes) -> None:
        self._call("put_object", path, Body=data, IfNoneMatch="*")

    def copy(self, url: str, path: str) -> bool:
        if not url.startswith("s3://"):
            return False
        bucket, key = split_bucket_url(url)
        try:
            self._call("copy_object", path, CopySource={"Bucket": bucket, "Key": key})
        except (FileNotFoundError, NotImplementedError, BadInputError, StoreError):
            return False
        return True

    def names(self, folder: str) -> list[str]:
        prefix = self._folder_key(folder)
        keys = []
        with self._client(folder) as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                keys += [item["Key"] for item in page.get("Contents", ())]
                keys += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return [key.removeprefix(prefix) for key in keys if key != prefix]

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = self._folder_key(folder)
        sizes = {}
        with self._client(folder) as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix):
                for item in page.get("Contents", ()):
                    sizes[item["Key"]] = item["Size"]
        return self._files_below(folder, sizes)

    def delete(self, path: str) -> None:
        try:
            self._call("delete_object", path)
        except FileNotFoundError:
            pass
        except StoreError:
            # Some servers refuse any key that ends in a slash. They hold no such key, so nothing is left to delete.
            if not path.endswith("/"):
                raise

    def age(self, path: str) -> float:
        reply = self._call("head_object", path)
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - reply["LastModified"]).total_seconds())

    def retention(self, path: str) -> Retention | None:
        with self._client(path) as s3:
            if s3.get_bucket_versioning(Bucket=self._bucket).get("Status") != "Enabled":
                return None
        rules = []
        with suppress(*SETTINGS_QUERY_ERRORS), self._client(path) as s3:  # A bucket without rules answers 404.
            rules = s3.get_bucket_lifecycle_configuration(Bucket=self._bucket).get("Rules", [])
        expiries = [_expiry_days(rule, self._prefix + path) for rule in rules]
        soonest = min((days for days in expiries if days), default=None)
        remedy = "Suspend it, or have a lifecycle rule expire noncurrent versions after a day."
        return Retention("versioning", soonest, remedy)

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        with self._client(path) as s3:
            return getattr(s3, method)(Bucket=self._bucket, Key=self._prefix + path, **arguments)

    def _connect(self) -> Any:
        session = Session()
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=CONNECT_SECONDS,
            read_timeout=READ_SECONDS,
            max_pool_connections=CONNECTIONS,
            # Over HTTPS the default sends checksums in trailers, which many stores reject. Our files have their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return session.create_client("s3", config=config)

    def _translate(self, error: Exception, path: str) -> Exception:
        if isinstance(error, _MISCONFIGURED):
            return BadInputError(f"Cannot open {self._url}: {error}", self.credentials_remedy)
        if isinstance(error, boto.NoCredentialsError):
            return self._no_credentials_error()
        if not isinstance(error, boto.ClientError):
            return self._transient_error(str(error) or type(error).__name__)
        details = error.response.get("Error", {})
        code = details.get("Code", "")
        message = details.get("Message", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return self._no_bucket_error()
        # The reply to a HEAD request has no body, and so no error code.
        if code == "NoSuchKey" or (status == HTTPStatus.NOT_FOUND and message == "Not Found"):
            return FileNotFoundError(path)
        if code in _TRANSIENT_CODES:
            return self._transient_error(f"{status} {code}")
        if code in _FULL_CODES:
            status = HTTPStatus.INSUFFICIENT_STORAGE
        return self._error_for_status(status, code, path)
