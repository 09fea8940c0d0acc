"""What a repository holds that is not to be trained on: what its .gitignore names, keys and credentials."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache

from pathspec import GitIgnoreSpec

from ..store import urls
from . import formats
from .files import Blob
from .listing import IGNORE_FILE, Found, folder_above_glob
from .streams import open_text

_IGNORE_FILE_CHARACTERS = 1 << 20

_CREDENTIALS_NAME = re.compile(
    r"(.*[._-])?credentials(\.(json|ya?ml|toml|ini|cfg|conf|xml|properties))?"
    r"|(.*[._-])?secrets?\.(json|ya?ml|toml|ini|cfg|conf|properties)"
    r"|client_secret.*\.json|kaggle\.json|master\.key|.*(_credentials|accesskeys)\.csv|rootkey\.csv"
    r"|.+\.(env|tfvars|tfstate|tfstate\.backup|kubeconfig)|kubeconfig|_?netrc|htpasswd|pgpass\.conf"
)
# Each needs the secret itself, so code that only handles keys is still read. One pattern for all would be far slower.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        rb"PRIVATE KEY( BLOCK)?-----(?s:.{0,200}?)[A-Za-z0-9+/]{60}",
        rb"PuTTY-User-Key-File-\d: \S+\s+Encryption:",
        rb"AGE-SECRET-KEY-1[0-9A-Z]{58}",
        rb"client-key-data: *[A-Za-z0-9+/]{60}",
        rb"aws_secret_access_key[\"']? *[=:] *[\"']?[A-Za-z0-9+/]{40}",
        rb"AWS_SECRET_ACCESS_KEY[\"']? *[=:] *[\"']?[A-Za-z0-9+/]{40}",
    )
]


def is_named_as_credentials(url: str) -> bool:
    return bool(_CREDENTIALS_NAME.fullmatch(urls.basename(url).lower()))


def holds_secret(content: bytes) -> bool:
    return any(pattern.search(content) for pattern in _SECRETS)


def ignored_by_git(path: str, found: Sequence[Found]) -> set[str]:
    """Returns the URLs that a repository's ignore files name. `path` is the source that `found` was listed from."""
    ignore_files = {urls.parent(blob.url): blob for blob in _ignore_files(path, found)}
    if not ignore_files:
        return set()
    visible = [file for file in found if not (file.hidden or file.named)]
    ignored = _matched(ignore_files, visible)
    if _is_source_code(visible, ignored):
        return ignored
    # A folder of data often has a .gitignore only to keep that data out of Git. So it counts only in a clone.
    clones = tuple({file.url.partition("/.git/")[0].removesuffix("/.git") + "/" for file in found if _is_git(file)})
    return _matched({folder: it for folder, it in ignore_files.items() if f"{folder}/".startswith(clones)}, visible)


def _is_git(file: Found) -> bool:
    return "/.git/" in f"{file.url}/"


def _is_source_code(files: Sequence[Found], ignored: set[str]) -> bool:
    """A script or two beside the data that they fetched are not."""
    scripts = sum(formats.is_code(file.url) for file in files if file.url not in ignored)
    if scripts > formats.MOST_HELPERS:
        return True
    left_out = (file for file in files if file.url in ignored)
    data_bytes = sum(file.blob.size for file in left_out if formats.is_named_as_data(file.url))
    return scripts > 0 and data_bytes < sum(file.blob.size for file in files) / 2


def _ignore_files(path: str, found: Sequence[Found]) -> Iterator[Blob]:
    yield from (file.blob for file in found if urls.basename(file.url) == IGNORE_FILE and file.blob.size)
    if urls.is_local(path) and not os.path.exists(path):  # A glob does not list hidden files.
        top = folder_above_glob(path)
        folders = {folder for parent in {urls.parent(file.url) for file in found} for folder in _down_to(parent)}
        for url in (f"{folder}/{IGNORE_FILE}" for folder in folders if len(folder) >= len(top)):
            if os.path.isfile(url):
                yield Blob(url, os.path.getsize(url), stamp="")


def _down_to(folder: str) -> list[str]:
    """Lists the folder and those above it, outermost first."""
    names = folder.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names) + 1)]


def _matched(ignore_files: dict[str, Blob], files: Sequence[Found]) -> set[str]:
    """As in Git, the innermost file that speaks of a path decides, and nothing comes back from an ignored folder."""
    specs = {folder: _patterns(blob) for folder, blob in ignore_files.items()}

    def is_named(url: str, ending: str) -> bool:
        for folder in reversed(_down_to(posixpath.dirname(url))):
            if folder in specs:
                verdict = specs[folder].check_file(url.removeprefix(f"{folder}/") + ending).include
                if verdict is not None:
                    return verdict
        return False

    @cache
    def is_in_ignored(folder: str) -> bool:
        return any(is_named(above, "/") for above in _down_to(folder))

    return {file.url for file in files if is_in_ignored(urls.parent(file.url)) or is_named(file.url, "")}


def _patterns(blob: Blob) -> GitIgnoreSpec:
    with open_text(blob, None) as stream:
        lines = stream.read(_IGNORE_FILE_CHARACTERS).split("\n")
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


def _is_pattern(line: str) -> bool:
    """Git passes over a line that is no pattern, such as a Windows path that ends in a backslash."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
