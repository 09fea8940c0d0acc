"""The fingerprint of the source that decides what a step computes."""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path

_SOURCES = {"milepost.model": ("network/**/*.py", "training/**/*.py"), "milepost.storage": ("dataset/**/*.py",)}


@cache
def code_sha256() -> str:
    digest = hashlib.sha256()
    for package, patterns in _SOURCES.items():
        for path in sorted(path for pattern in patterns for path in Path(str(files(package))).glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
