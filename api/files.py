"""Writes a single file among the user's own."""

from ..storage.store import open_store, urls
from ..storage.store.folder import PARTIAL


def write_file(url: str, data: bytes) -> None:
    """Writes the file whole or not at all, in a folder or a bucket."""
    folder = open_store(urls.parent(url))
    folder.write(urls.basename(url), data)
    if urls.is_local(url):
        folder.delete(f"{PARTIAL}/")
