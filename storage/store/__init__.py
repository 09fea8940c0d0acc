"""The store: a local folder or a cloud bucket behind one interface.

`open_store` takes a path or a URL and returns a `Store`, which adds retries and hashes to a small back end for each
kind of storage. Everything that a run needs in order to continue on another machine goes through it.
"""

from .records import FORMAT_VERSION, digest_of, seal, unseal
from .store import Store, StoredFile, open_store

__all__ = ["FORMAT_VERSION", "Store", "StoredFile", "digest_of", "open_store", "seal", "unseal"]
