"""A disk of a fixed size, without a mount."""

import errno
from contextlib import contextmanager
from unittest.mock import patch

from milepost.storage.store import folder


def bytes_in(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


@contextmanager
def disk_with_room(root, room=0):
    """A write fails with ENOSPC if `root` would hold more than `room` bytes beyond what it holds now."""
    capacity, write = bytes_in(root) + room, folder._write_new

    def write_if_it_fits(path, data):
        if bytes_in(root) + len(data) > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    with patch.object(folder, "_write_new", write_if_it_fits):
        yield
