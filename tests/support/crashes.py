"""Notes every content that a folder has around the operations of a store, which is all that a kill can leave."""

import itertools
import threading
from contextlib import ExitStack, contextmanager, suppress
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


class Killed(BaseException):
    """No handler for errors catches this."""


@contextmanager
def killed_at(number):
    """The process dies before its change to a folder of this number, counted from 0, and makes no later one.

    Gives a list that holds True afterwards if it came to that.
    """
    changes, struck = itertools.count(), []

    def mortal(operation):
        def call(*arguments):
            if next(changes) >= number:
                struck[:] = [True]
                raise Killed
            return operation(*arguments)

        return call

    with ExitStack() as stack:
        for name in ("write", "create", "delete"):
            stack.enter_context(patch.object(Folder, name, mortal(getattr(Folder, name))))
        stack.enter_context(suppress(Killed))
        yield struck


def after_a_kill():
    """The killed holder had the id of this very process, which must now count as gone."""
    return patch("milepost.storage.run.control.process_exists", return_value=False)
