"""A store in Google Cloud Storage.

It uses Google's own client, because the service's S3 interface ignores create-if-absent. Here that is a write on the
condition that the object's generation is 0. The client is in the `gcs` extra.
"""

import os
import threading
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import google.auth
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Client
from requests import Response
from requests.adapters import HTTPAdapter

from ...core.errors import BadInputError
from .backend import Retention
from .buckets import CONNECT_SECONDS, CONNECTIONS, READ_SECONDS, Bucket, split_bucket_url

_NO_RETRY: dict[str, Any] = {"retry": None, "timeout": (CONNECT_SECONDS, READ_SECONDS)}

_DAY_SECONDS = 86_400

_last_reply = threading.local()


def _remember_date(reply: Response, **_: object) -> None:
    """Keeps the Date header of this thread's latest reply. It is the store's clock, and the client hides it."""
    _last_reply.date = reply.headers.get("Date")


def _expiry_days(rule: dict[str, Any], key: str) -> float | None:
    """Returns the days after which a lifecycle rule deletes an old version of `key`, if it does."""
    condition = rule["condition"]
    prefixes = tuple(condition.get("matchesPrefix", [""]))
    if rule["action"]["type"] != "Delete" or not key.startswith(prefixes):
        return None
    days: float | None = condition.get("daysSinceNoncurrentTime", condition.get("age"))
    return days


class GoogleBucket(Bucket):
    variable_prefixes = ("GOOGLE_", "STORAGE_EMULATOR_HOST")
    endpoint_variable = "STORAGE_EMULATOR_HOST"
    credentials_remedy = "Check GOOGLE_APPLICATION_CREDENTIALS, or the machine's service account and its access scopes."

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        last_byte = end - 1 if end else end  # The client's range includes its end.
        with self._client(path) as client:
            blob = self._blob(client, path)
            # The client's checksum is skipped, since our files have their own hashes.
            data = blob.download_as_bytes(start=start, end=last_byte, checksum=None, raw_download=True, **_NO_RETRY)
            return bytes(data)

    def write(self, path: str, data: bytes) -> None:
        self._upload(path, data)

    def create(self, path: str, data: bytes) -> None:
        self._upload(path, data, if_generation_match=0)

    def copy(self, url: str, path: str) -> bool:
        if not url.startswith("gs://"):
            return False
        bucket, key = split_bucket_url(url)
        with suppress(FileNotFoundError, BadInputError), self._client(path) as client:
            target = self._blob(client, path)
            source = client.bucket(bucket).blob(key)
            # A copy between regions takes several calls. Each but the last returns a token for the next.
            token = None
            while True:
                token, _, _ = target.rewrite(source, token, **_NO_RETRY)
                if not token:
                    return True
        return False

    def names(self, folder: str) -> list[str]:
        prefix = self._folder_key(folder)
        fields = "items(name),prefixes,nextPageToken"
        try:
            with self._client(folder) as client:
                listing = client.list_blobs(self._bucket, prefix=prefix, delimiter="/", fields=fields, **_NO_RETRY)
                keys = [blob.name for blob in listing]
        except FileNotFoundError:
            # A missing folder gives an empty listing, so a 404 means that the bucket is missing.
            raise self._no_bucket_error() from None
        keys += listing.prefixes
        return [key.removeprefix(prefix) for key in keys if key != prefix]

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = self._folder_key(folder)
        fields = "items(name,size),nextPageToken"
        with self._client(folder) as client:
            listing = client.list_blobs(self._bucket, prefix=prefix, fields=fields, **_NO_RETRY)
            sizes = {blob.name: blob.size for blob in listing}
        return self._files_below(folder, sizes)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), self._client(path) as client:
            self._blob(client, path).delete(**_NO_RETRY)

    def age(self, path: str) -> float:
        with self._client(path) as client:
            blob = self._blob(client, path)
            blob.reload(**_NO_RETRY)
        now = parsedate_to_datetime(_last_reply.date)
        return float((now - blob.time_created).total_seconds())

    def retention(self, path: str) -> Retention | None:
        with self._client(path) as client:
            bucket = client.bucket(self._bucket)
            bucket.reload(**_NO_RETRY)
            rules = list(bucket.lifecycle_rules)
        update = f"gcloud storage buckets update gs://{self._bucket}"
        soft_days = (bucket.soft_delete_policy.retention_duration_seconds or 0) / _DAY_SECONDS
        if bucket.versioning_enabled:
            expiries = [_expiry_days(rule, self._prefix + path) for rule in rules]
            days = min((expiry for expiry in expiries if expiry is not None), default=None)
            if days is not None:
                days += soft_days  # A version that expires is soft-deleted in turn.
            return Retention("versioning", days, f"Switch it off: {update} --no-versioning --clear-soft-delete")
        if soft_days:
            return Retention("soft delete", soft_days, f"Switch it off: {update} --clear-soft-delete")
        return None

    def _blob(self, client: Any, path: str) -> Any:
        return client.bucket(self._bucket).blob(self._prefix + path)

    def _upload(self, path: str, data: bytes, **condition: int) -> None:
        try:
            with self._client(path) as client:
                self._blob(client, path).upload_from_string(data, "application/octet-stream", **condition, **_NO_RETRY)
        except FileNotFoundError:
            raise self._transient_error("404: the server has dropped the upload") from None

    def _connect(self) -> Any:
        if os.environ.get(self.endpoint_variable):
            credentials: Any = AnonymousCredentials()
        else:
            credentials, _ = google.auth.default(scopes=Client.SCOPE)
        session = AuthorizedSession(credentials)
        session.mount("https://", HTTPAdapter(pool_maxsize=CONNECTIONS))
        session.hooks["response"].append(_remember_date)
        return Client(project=None, credentials=credentials, _http=session)

    def _translate(self, error: Exception, path: str) -> Exception:
        if isinstance(error, DefaultCredentialsError):
            return self._no_credentials_error()
        if isinstance(error, RefreshError):
            is_transient = error.retryable or isinstance(error.__cause__, TransportError)
            if not is_transient:
                return self._error_for_status(HTTPStatus.UNAUTHORIZED, "the credentials cannot be renewed", path)
        if type(error) is ValueError:  # The client raises this for a malformed bucket name.
            return self._no_bucket_error()
        if not isinstance(error, GoogleAPICallError) or not error.code:
            return self._transient_error(type(error).__name__)
        status = int(error.code)
        if status == HTTPStatus.NOT_FOUND:
            if "bucket does not exist" in str(error):
                return self._no_bucket_error()
            return FileNotFoundError(path)
        if status == HTTPStatus.GONE:  # The server has dropped an upload that it had begun, so it is tried again.
            status = HTTPStatus.SERVICE_UNAVAILABLE
        return self._error_for_status(status, type(error).__name__, path)
