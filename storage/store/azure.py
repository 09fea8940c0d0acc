"""A store in a container of Azure Blob Storage. Every blob goes up in one request."""

import os
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobServiceClient

from ...core.errors import BadInputError
from .backend import Retention
from .buckets import READ_SECONDS, Bucket

_LARGEST_REQUEST_BYTES = 5000 << 20  # This is the service's own limit.
_OPTIONS: dict[str, Any] = {
    "retry_total": 0,
    "connection_timeout": READ_SECONDS,  # The client also sends under this limit, so a short one would end uploads.
    "read_timeout": READ_SECONDS,
    "max_single_put_size": _LARGEST_REQUEST_BYTES,
    "max_single_get_size": _LARGEST_REQUEST_BYTES,
    "connection_data_block_size": 1 << 20,
}


class AzureContainer(Bucket):
    variables, endpoint = ("AZURE_",), "AZURE_STORAGE_CONNECTION_STRING"
    on_credentials = (
        "Check AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY, "
        "AZURE_STORAGE_SAS_TOKEN or the machine's identity."
    )

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        part = {"offset": start or 0, "length": end and end - (start or 0)} if start or end else {}
        with self._asking(path) as client:
            return bytes(self._blob(client, path).download_blob(**part).readall())

    def write(self, path: str, data: bytes) -> None:
        with self._asking(path) as client:
            self._blob(client, path).upload_blob(data, overwrite=True)

    def create(self, path: str, data: bytes) -> None:
        with self._asking(path) as client:
            self._blob(client, path).upload_blob(data, overwrite=False)

    def names(self, folder: str) -> list[str]:
        prefix = self._folder_key(folder)
        with self._asking(folder) as client:
            found = [item.name for item in client.get_container_client(self._bucket).walk_blobs(prefix or None)]
        return [key.removeprefix(prefix) for key in found if key != prefix]

    def sizes(self, folder: str) -> dict[str, int]:
        with self._asking(folder) as client:
            blobs = client.get_container_client(self._bucket).list_blobs(self._folder_key(folder) or None, ["metadata"])
            return self._files_below(
                folder, {it.name: it.size for it in blobs if "hdi_isfolder" not in (it.metadata or {})}
            )

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError, FileExistsError), self._asking(path) as client:
            blob = self._blob(client, path.removesuffix("/"))
            # Only an account with a hierarchical namespace has folders, as blobs with this mark.
            if not path.endswith("/") or blob.get_blob_properties().metadata.get("hdi_isfolder"):
                blob.delete_blob()

    def age(self, path: str) -> float:
        replies: list[Any] = []
        with self._asking(path) as client:
            written = self._blob(client, path).get_blob_properties(raw_response_hook=replies.append).last_modified
        return float((parsedate_to_datetime(replies[-1].http_response.headers["Date"]) - written).total_seconds())

    def retention(self, path: str) -> Retention | None:
        remedy = "Switch it off under Data protection, in the storage account's settings."
        with self._asking(path) as client:
            # Only Azure's management API shows this setting, and its lifecycle rules. A blob's version gives it away.
            if self._blob(client, path).get_blob_properties().version_id:
                return Retention("versioning", None, remedy)
            policy = client.get_service_properties()["delete_retention_policy"]
        return Retention("soft delete", policy.days, remedy) if policy and policy.enabled else None

    def _blob(self, client: Any, path: str) -> Any:
        return client.get_blob_client(self._bucket, self._prefix + path)

    def _connect(self) -> Any:
        """These are the variables that adlfs reads for a corpus."""
        if text := os.environ.get(self.endpoint):
            return BlobServiceClient.from_connection_string(text, **_OPTIONS)
        if not (account := os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
            raise BadInputError(f"Nothing says which storage account has {self._url}.", self.on_credentials)
        secret = os.environ.get("AZURE_STORAGE_ACCOUNT_KEY") or os.environ.get("AZURE_STORAGE_SAS_TOKEN")
        return BlobServiceClient(
            f"https://{account}.blob.core.windows.net", secret or DefaultAzureCredential(), **_OPTIONS
        )

    def _translate(self, error: Exception, path: str) -> Exception:
        """No text of the client's is passed on, since it may hold a SAS token."""
        if isinstance(error, BadInputError):
            return error
        if isinstance(error, ValueError):
            return BadInputError(f"The name or the credentials of {self._url} are malformed.", self.on_credentials)
        if not isinstance(error, HttpResponseError) or not error.status_code:
            unsigned = isinstance(error, ClientAuthenticationError)
            return self._no_credentials() if unsigned else self._no_answer(type(error).__name__)
        code = getattr(given := getattr(error, "error_code", None), "value", given) or type(error).__name__
        if code in ("ContainerNotFound", "InvalidResourceName"):
            return self._no_bucket("container")
        if code == "BlobNotFound":
            return FileNotFoundError(path)
        if code in ("BlobAlreadyExists", "DirectoryIsNotEmpty"):
            return FileExistsError(path)
        return self._for_status(error.status_code, code, path)
