"""A store in Google Cloud Storage, through its own API. Its S3 interface ignores create-if-absent."""

import os
import threading
from contextlib import suppress
from email.utils import parsedate_to_datetime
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
from .buckets import CONNECT_SECONDS, CONNECTIONS, READ_SECONDS, Bucket

_ONCE: dict[str, Any] = {"retry": None, "timeout": (CONNECT_SECONDS, READ_SECONDS)}

_DAY_SECONDS = 86_400

_last_reply = threading.local()


def _note_date(reply: Response, **_: object) -> None:
    """The client hides the headers, and the date is the store's clock."""
    _last_reply.date = reply.headers.get("Date")


def _expiry_days(rule: dict[str, Any], key: str) -> float | None:
    """Returns the days after which a lifecycle rule deletes an old version of `key`, if it does."""
    condition = rule["condition"]
    if rule["action"]["type"] != "Delete" or not key.startswith(tuple(condition.get("matchesPrefix", [""]))):
        return None
    days: float | None = condition.get("daysSinceNoncurrentTime", condition.get("age"))
    return days


class GoogleBucket(Bucket):
    variables, endpoint = ("GOOGLE_", "STORAGE_EMULATOR_HOST"), "STORAGE_EMULATOR_HOST"
    on_credentials = "Check GOOGLE_APPLICATION_CREDENTIALS, or the machine's service account and its access scopes."

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        # Our files have their own hashes. The client counts the last byte in.
        options = {"start": start, "end": end and end - 1, "checksum": None, "raw_download": True}
        with self._asking(path) as client:
            return bytes(self._blob(client, path).download_as_bytes(**options, **_ONCE))

    def write(self, path: str, data: bytes) -> None:
        self._upload(path, data)

    def create(self, path: str, data: bytes) -> None:
        self._upload(path, data, if_generation_match=0)

    def copy(self, url: str, path: str) -> bool:
        if url.startswith("gs://"):
            bucket, _, key = url.removeprefix("gs://").partition("/")
            with suppress(FileNotFoundError, BadInputError), self._asking(path) as client:
                target, source, token = self._blob(client, path), client.bucket(bucket).blob(key), None
                while token := target.rewrite(source, token, **_ONCE)[0]:
                    pass  # A copy between regions takes several calls.
                return True
        return False

    def names(self, folder: str) -> list[str]:
        prefix, fields = self._folder_key(folder), "items(name),prefixes,nextPageToken"
        try:
            with self._asking(folder) as client:
                listing = client.list_blobs(self._bucket, prefix=prefix, delimiter="/", fields=fields, **_ONCE)
                found = [blob.name for blob in listing]
        except FileNotFoundError:  # A folder that is not there is an empty listing.
            raise self._no_bucket() from None
        return [key.removeprefix(prefix) for key in (*found, *listing.prefixes) if key != prefix]

    def sizes(self, folder: str) -> dict[str, int]:
        options = {"prefix": self._folder_key(folder), "fields": "items(name,size),nextPageToken"}
        with self._asking(folder) as client:
            return self._files_below(
                folder, {it.name: it.size for it in client.list_blobs(self._bucket, **options, **_ONCE)}
            )

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), self._asking(path) as client:
            self._blob(client, path).delete(**_ONCE)

    def age(self, path: str) -> float:
        with self._asking(path) as client:
            (blob := self._blob(client, path)).reload(**_ONCE)
        return float((parsedate_to_datetime(_last_reply.date) - blob.time_created).total_seconds())

    def retention(self, path: str) -> Retention | None:
        with self._asking(path) as client:
            bucket = client.bucket(self._bucket)
            bucket.reload(**_ONCE)
            rules = list(bucket.lifecycle_rules)
        update = f"gcloud storage buckets update gs://{self._bucket}"
        soft_days = (bucket.soft_delete_policy.retention_duration_seconds or 0) / _DAY_SECONDS
        if bucket.versioning_enabled:
            limits = [days for rule in rules if (days := _expiry_days(rule, self._prefix + path)) is not None]
            days = min(limits) + soft_days if limits else None  # A version that expires is soft-deleted in turn.
            return Retention("versioning", days, f"Switch it off: {update} --no-versioning --clear-soft-delete")
        if soft_days:
            return Retention("soft delete", soft_days, f"Switch it off: {update} --clear-soft-delete")
        return None

    def _blob(self, client: Any, path: str) -> Any:
        return client.bucket(self._bucket).blob(self._prefix + path)

    def _upload(self, path: str, data: bytes, **condition: int) -> None:
        try:
            with self._asking(path) as client:
                self._blob(client, path).upload_from_string(data, "application/octet-stream", **condition, **_ONCE)
        except FileNotFoundError:
            raise self._no_answer("404: the server has dropped the upload") from None

    def _connect(self) -> Any:
        emulated = os.environ.get(self.endpoint)
        credentials = AnonymousCredentials() if emulated else google.auth.default(scopes=Client.SCOPE)[0]
        session = AuthorizedSession(credentials)
        session.mount("https://", HTTPAdapter(pool_maxsize=CONNECTIONS))
        session.hooks["response"].append(_note_date)
        return Client(project=None, credentials=credentials, _http=session)

    def _translate(self, error: Exception, path: str) -> Exception:
        if isinstance(error, DefaultCredentialsError):
            return self._no_credentials()
        if isinstance(error, RefreshError) and not (error.retryable or isinstance(error.__cause__, TransportError)):
            return self._for_status(401, "the credentials cannot be renewed", path)
        if not isinstance(error, GoogleAPICallError) or not error.code:
            is_input = type(error) is ValueError  # The client checks a bucket's name.
            return self._no_bucket() if is_input else self._no_answer(type(error).__name__)
        if error.code == 404:
            return self._no_bucket() if "bucket does not exist" in str(error) else FileNotFoundError(path)
        # With 410, too, the server has dropped an upload that it had begun.
        return self._for_status(503 if error.code == 410 else int(error.code), type(error).__name__, path)
