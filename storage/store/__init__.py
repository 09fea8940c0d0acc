"""A folder or a bucket behind one interface."""

from .sealed import FORMAT_VERSION, digest_of, seal, unseal
from .store import Store, StoredFile, open_store

__all__ = ["FORMAT_VERSION", "Store", "StoredFile", "digest_of", "open_store", "seal", "unseal"]
