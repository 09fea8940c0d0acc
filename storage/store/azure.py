"""A store in a container of Azure Blob Storage.

It uses Azure's own client, which is in the `azure` extra. Every blob goes up in one request, so a kill leaves no
uncommitted blocks behind. Accounts with a hierarchical namespace have real folders, which appear as marked blobs.
"""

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
_FOLDER_MARK = "hdi_isfolder"  # The metadata key of a blob that is a folder.
_OPTIONS: dict[str, Any] = {
    "retry_total": 0,
    "connection_timeout": READ_SECONDS,  # The client also sends under this limit, so a short one would end uploads.
    "read_timeout": READ_SECONDS,
    "max_single_put_size": _LARGEST_REQUEST_BYTES,
    "max_single_get_size": _LARGEST_REQUEST_BYTES,
    "connection_data_block_size": 1 << 20,
}


class AzureContainer(Bucket):
    variable_prefixes = ("AZURE_",)
    endpoint_variable = "AZURE_STORAGE_CONNECTION_STRING"
    credentials_remedy = (
        "Check AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY, "
        "AZURE_STORAGE_SAS_TOKEN or the machine's identity."
    )

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        byte_range = {}
        if start or end:
            byte_range["offset"] = start or 0
        if end:
            byte_range["length"] = end - byte_range["offset"]
        with self._client(path) as client:
            download = self._blob(client, path).download_blob(**byte_range)
            return bytes(download.readall())

    def write(self, path: str, data: bytes) -> None:
        with self._client(path) as client:
            self._blob(client, path).upload_blob(data, overwrite=True)

    def create(self, path: str, data: bytes) -> None:
        with self._client(path) as client:
            self._blob(client, path).upload_blob(data, overwrite=False)

    def names(self, folder: str) -> list[str]:
        prefix = self._folder_key(folder)
        with self._client(folder) as client:
            container = client.get_container_client(self._bucket)
            keys = [item.name for item in container.walk_blobs(prefix or None)]
        return [key.removeprefix(prefix) for key in keys if key != prefix]

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = self._folder_key(folder)
        with self._client(folder) as client:
            blobs = client.get_container_client(self._bucket).list_blobs(prefix or None, ["metadata"])
            sizes = {blob.name: blob.size for blob in blobs if _FOLDER_MARK not in (blob.metadata or {})}
        return self._files_below(folder, sizes)

    def delete(self, path: str) -> None:
        # FileExistsError stands for a folder that is not empty.
        with suppress(FileNotFoundError, FileExistsError), self._client(path) as client:
            blob = self._blob(client, path.removesuffix("/"))
            # Without the mark, a blob that has a folder's name is a file, and must stay.
            if not path.endswith("/") or blob.get_blob_properties().metadata.get(_FOLDER_MARK):
                blob.delete_blob()

    def age(self, path: str) -> float:
        replies: list[Any] = []
        with self._client(path) as client:
            properties = self._blob(client, path).get_blob_properties(raw_response_hook=replies.append)
        now = parsedate_to_datetime(replies[-1].http_response.headers["Date"])
        return float((now - properties.last_modified).total_seconds())

    def retention(self, path: str) -> Retention | None:
        remedy = "Switch it off under Data protection, in the storage account's settings."
        with self._client(path) as client:
            # Only the management API shows versioning and its lifecycle rules, but a blob's version id gives it away.
            if self._blob(client, path).get_blob_properties().version_id:
                return Retention("versioning", None, remedy)
            policy = client.get_service_properties()["delete_retention_policy"]
        if policy and policy.enabled:
            return Retention("soft delete", policy.days, remedy)
        return None

    def _blob(self, client: Any, path: str) -> Any:
        return client.get_blob_client(self._bucket, self._prefix + path)

    def _connect(self) -> Any:
        """Reads the same variables as adlfs does for a corpus, so that one set of credentials serves both."""
        connection_string = os.environ.get(self.endpoint_variable)
        if connection_string:
            return BlobServiceClient.from_connection_string(connection_string, **_OPTIONS)
        account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
        if not account:
            raise BadInputError(f"Nothing says which storage account has {self._url}.", self.credentials_remedy)
        secret = os.environ.get("AZURE_STORAGE_ACCOUNT_KEY") or os.environ.get("AZURE_STORAGE_SAS_TOKEN")
        credential = secret or DefaultAzureCredential()
        return BlobServiceClient(f"https://{account}.blob.core.windows.net", credential, **_OPTIONS)

    def _translate(self, error: Exception, path: str) -> Exception:
        """Passes on none of the client's own text, since it may hold a SAS token."""
        if isinstance(error, BadInputError):
            return error
        if isinstance(error, ValueError):
            return BadInputError(f"The name or the credentials of {self._url} are malformed.", self.credentials_remedy)
        if not isinstance(error, HttpResponseError) or not error.status_code:
            if isinstance(error, ClientAuthenticationError):
                return self._no_credentials_error()
            return self._transient_error(type(error).__name__)
        error_code = getattr(error, "error_code", None)  # An enum, a string or None.
        code = getattr(error_code, "value", error_code) or type(error).__name__
        if code in ("ContainerNotFound", "InvalidResourceName"):
            return self._no_bucket_error("container")
        if code == "BlobNotFound":
            return FileNotFoundError(path)
        if code in ("BlobAlreadyExists", "DirectoryIsNotEmpty"):
            return FileExistsError(path)
        return self._error_for_status(error.status_code, code, path)
