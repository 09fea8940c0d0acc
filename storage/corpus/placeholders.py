"""Recognises what a tool leaves in place of content that it has not fetched."""

import os
import re
from collections.abc import Collection

from ...core.errors import BadInputError
from ..store import urls
from .formats import holds_records
from .listing import Found

_LFS = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n")
_ANNEX = re.compile(rb"(\.\./)*(\.git)?/annex/objects/\S+\s*\Z")
_UNFINISHED = re.compile(r".+\.(crdownload|incomplete|aria2)|.+\.\w{2,7}\.part")


def remedy_by_content(head: bytes) -> str | None:
    return "Run `git lfs pull`" if _LFS.match(head) else "Run `git annex get`" if _ANNEX.match(head) else None


def remedy_by_name(file: Found, found: Collection[str]) -> str | None:
    name = urls.basename(file.url)
    if name.startswith(".") and name.endswith(".icloud"):
        return "Download it from iCloud"
    if file.hidden:
        target = os.readlink(file.url) if os.path.islink(file.url) and not os.path.exists(file.url) else ""
        if "annex/objects/" in target:
            return "Run `git annex get`"
        return "Download it again, or copy what the link leads to" if target and holds_records(file.url) else None
    if name.endswith(".dvc") and not any(f"{url}/".startswith(f"{file.url[:-4]}/") for url in found):
        return "Run `dvc pull`"
    return "Let the download finish" if _UNFINISHED.fullmatch(name) and not file.named else None


def not_fetched(url: str, remedy: str) -> BadInputError:
    return BadInputError(
        f"{url} only stands in for content that is not here.", f"{remedy}, or name the files that you want with a glob."
    )
