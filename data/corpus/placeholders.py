"""Recognises what a tool leaves in place of content that it has not fetched.

Git LFS, git-annex, DVC, iCloud and browsers all leave such placeholders. Reading or skipping them would train on a part
of the data without a warning. So each function here returns what the user can do to get the content, or None if the
file is no placeholder.
"""

import os
import re
from collections.abc import Collection

from ...core.errors import BadInputError
from ...storage.store import urls
from .formats import holds_records
from .listing import Found

_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n")
_ANNEX_POINTER = re.compile(rb"(\.\./)*(\.git)?/annex/objects/\S+\s*\Z")
_UNFINISHED_DOWNLOAD = re.compile(r".+\.(crdownload|incomplete|aria2)|.+\.\w{2,7}\.part")


def remedy_by_content(head: bytes) -> str | None:
    if _LFS_POINTER.match(head):
        return "Run `git lfs pull`"
    if _ANNEX_POINTER.match(head):
        return "Run `git annex get`"
    return None


def remedy_by_name(file: Found, found: Collection[str]) -> str | None:
    """`found` has the URLs of all the source's files."""
    name = urls.basename(file.url)
    if name.startswith(".") and name.endswith(".icloud"):
        return "Download it from iCloud"
    if file.hidden:
        return _remedy_for_broken_link(file.url)
    if name.endswith(".dvc"):
        tracked = file.url[: -len(".dvc")]  # a file or a folder
        if not any(f"{url}/".startswith(f"{tracked}/") for url in found):
            return "Run `dvc pull`"
    if _UNFINISHED_DOWNLOAD.fullmatch(name) and not file.named:
        return "Let the download finish"
    return None


def _remedy_for_broken_link(path: str) -> str | None:
    if not os.path.islink(path) or os.path.exists(path):
        return None
    if "annex/objects/" in os.readlink(path):
        return "Run `git annex get`"
    if holds_records(path):
        return "Download it again, or copy what the link leads to"
    return None


def not_fetched(url: str, remedy: str) -> BadInputError:
    return BadInputError(
        f"{url} only stands in for content that is not here.", f"{remedy}, or name the files that you want with a glob."
    )
