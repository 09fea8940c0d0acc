"""Finds the runs under a folder or prefix, with a few requests for each."""

import logging
import os
from collections.abc import Iterator

from ...core.errors import MilepostError, UnreachableError
from ..store import Store, urls
from ..store.folder import PARTIAL
from ..store.transfers import overlapped
from . import layout
from .ledger import newest_head
from .status import Status, damaged_status, status_of

log = logging.getLogger(__name__)

_AT_ONCE = 8


def statuses_under(root: Store) -> Iterator[Status]:
    """Goes down a level at a time. It enters neither a run's own folders nor a store of tokens."""
    level, seen = [root], set[str]()
    while level:
        below = []
        # A link may lead back up, or to a run that is listed already.
        places = {os.path.realpath(it.url) if urls.is_local(it.url) else it.url: it for it in reversed(level)}
        level = [store for place, store in places.items() if place not in seen]
        seen.update(places)
        for store, (status, folders) in zip(level, overlapped(_visit, level, _AT_ONCE), strict=True):
            yield from filter(None, [status])
            below += [store.below(folder) for folder in folders]
        level = below


def _visit(store: Store) -> tuple[Status | None, set[str]]:
    """Returns the status of the run that is here, if any, and the folders that may hold others."""
    folders: set[str] = set()
    try:
        folders = {name[:-1] for name in store.names() if name.endswith("/")} - {PARTIAL}
        if layout.LEDGER not in folders or not (head := newest_head(store)).next_slot:
            return None, folders - layout.DATA_FOLDERS if {"corpora", "pieces"} <= folders else folders
        if not head.state:
            status = damaged_status(store.url, "No entry of its ledger is readable. Restore it from a copy.")
        else:
            status = status_of(store, head, head.state, folders)
    except UnreachableError:
        raise
    except MilepostError as error:
        if not folders:
            log.warning("%s Runs in it are not listed.", error.cause)
            return None, folders
        status = damaged_status(store.url, str(error))
    return status, folders - layout.FOLDERS
