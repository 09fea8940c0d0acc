"""A hash of the source code that decides what a step computes.

A version number misses edits to a clone, so each commit records this hash. With `hardware.strict_code`, a run refuses
to go on under another. Any edit to these files changes it, even one to a comment. The files are found by the patterns
below, which must follow them if they move.
"""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path

_SOURCES = {
    "milepost.model": ("network/**/*.py", "training/**/*.py"),
    "milepost.data": ("dataset/**/*.py",),
    "milepost.core": ("order/**/*.py",),
}


@cache
def code_sha256() -> str:
    digest = hashlib.sha256()
    for package, patterns in _SOURCES.items():
        root = Path(str(files(package)))
        paths = [path for pattern in patterns for path in root.glob(pattern)]
        assert paths, f"{package} has no {patterns}"
        for path in sorted(paths):
            digest.update(path.read_bytes())
    return digest.hexdigest()
