"""A store in an S3 bucket.

Every object goes up in one request. There is never a multipart upload for a kill to leave behind.
"""

import re
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from botocore import exceptions as boto
from botocore.config import Config
from botocore.session import Session
from botocore.utils import parse_timestamp

from ...core.errors import BadInputError, StoreError
from .backend import UNANSWERED, Retention
from .buckets import CONNECT_SECONDS, CONNECTIONS, READ_SECONDS, Bucket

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


def _parse_time(text: str) -> Any:
    """botocore's own parser takes half the time of listing a long ledger."""
    return datetime.fromisoformat(text) if _ISO_TIME.fullmatch(text) else parse_timestamp(text)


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
    variables, endpoint = ("AWS_",), "AWS_ENDPOINT_URL"
    on_credentials = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and AWS_ENDPOINT_URL."

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        part = {"Range": f"bytes={start or 0}-{'' if end is None else end - 1}"} if start or end else {}
        with self._asking(path) as s3:
            return bytes(s3.get_object(Bucket=self._bucket, Key=self._prefix + path, **part)["Body"].read())

    def write(self, path: str, data: bytes) -> None:
        self._call("put_object", path, Body=data)

    def create(self, path: str, data: bytes) -> None:
        self._call("put_object", path, Body=data, IfNoneMatch="*")

    def copy(self, url: str, path: str) -> bool:
        if url.startswith("s3://"):
            bucket, _, key = url.removeprefix("s3://").partition("/")
            with suppress(FileNotFoundError, NotImplementedError, BadInputError, StoreError):
                self._call("copy_object", path, CopySource={"Bucket": bucket, "Key": key})
                return True
        return False

    def names(self, folder: str) -> list[str]:
        prefix, found = self._folder_key(folder), []
        with self._asking(folder) as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                found += [item["Key"] for item in page.get("Contents", ())]
                found += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return [key.removeprefix(prefix) for key in found if key != prefix]

    def sizes(self, folder: str) -> dict[str, int]:
        with self._asking(folder) as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._folder_key(folder))
            return self._files_below(
                folder, {it["Key"]: it["Size"] for page in pages for it in page.get("Contents", ())}
            )

    def delete(self, path: str) -> None:
        # Some stores refuse a key that ends in a slash, and so hold none.
        with suppress(FileNotFoundError, *[StoreError] * path.endswith("/")):
            self._call("delete_object", path)

    def age(self, path: str) -> float:
        reply = self._call("head_object", path)
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - reply["LastModified"]).total_seconds())

    def retention(self, path: str) -> Retention | None:
        with self._asking(path) as s3:
            if s3.get_bucket_versioning(Bucket=self._bucket).get("Status") != "Enabled":
                return None
        rules = []
        with suppress(*UNANSWERED), self._asking(path) as s3:  # A bucket without rules answers 404.
            rules = s3.get_bucket_lifecycle_configuration(Bucket=self._bucket).get("Rules", [])
        limits = [days for rule in rules if (days := _expiry_days(rule, self._prefix + path))]
        remedy = "Suspend it, or have a lifecycle rule expire noncurrent versions after a day."
        return Retention("versioning", min(limits, default=None), remedy)

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        with self._asking(path) as s3:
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
            return BadInputError(f"Cannot open {self._url}: {error}", self.on_credentials)
        if isinstance(error, boto.NoCredentialsError):
            return self._no_credentials()
        if not isinstance(error, boto.ClientError):
            return self._no_answer(str(error) or type(error).__name__)
        code, message = (error.response.get("Error", {}).get(key, "") for key in ("Code", "Message"))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return self._no_bucket()
        if code == "NoSuchKey" or (status == 404 and message == "Not Found"):
            return FileNotFoundError(path)
        if code in _RETRY:
            return self._no_answer(f"{status} {code}")
        return self._for_status(507 if code in _FULL else status, code, path)
