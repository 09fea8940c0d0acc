"""Notes every content that a folder has around the operations of a store, which is all that a kill can leave."""

import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from milepost.storage.store.folder import Folder

OPERATIONS = ("read", "write", "create", "names", "delete", "age")


@contextmanager
def noting_contents(root):
    contents, lock = {}, threading.RLock()

    def note():
        files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        contents.setdefault(frozenset(files), files)

    def watched(operation):
        def call(*arguments):
            with lock:
                note()
                try:
                    return operation(*arguments)
                finally:
                    note()

        return call

    with ExitStack() as stack:
        for name in OPERATIONS:
            stack.enter_context(patch.object(Folder, name, watched(getattr(Folder, name))))
        yield contents
