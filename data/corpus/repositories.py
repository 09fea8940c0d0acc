"""Finds what a repository holds that must not be trained on: what its .gitignore names, keys and credentials.

A model can repeat a secret that it was trained on, and build output would outweigh the code. So ignore files are
applied as Git applies them, and credentials are recognised by name and by content. The catch is that a folder of data
often has a .gitignore that names all of that data, and there it must not count.
"""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache

from pathspec import GitIgnoreSpec

from ...storage.store import urls
from . import formats
from .files import Blob
from .listing import IGNORE_FILE, Found, folder_above_glob
from .streams import open_text

_IGNORE_FILE_CHARACTERS = 1 << 20
"""No real ignore file is longer. The rest of one that is goes unread."""

_CREDENTIALS_NAME = re.compile(
    r"(.*[._-])?credentials(\.(json|ya?ml|toml|ini|cfg|conf|xml|properties))?"
    r"|(.*[._-])?secrets?\.(json|ya?ml|toml|ini|cfg|conf|properties)"
    r"|client_secret.*\.json|kaggle\.json|master\.key|.*(_credentials|accesskeys)\.csv|rootkey\.csv"
    r"|.+\.(env|tfvars|tfstate|tfstate\.backup|kubeconfig)|kubeconfig|_?netrc|htpasswd|pgpass\.conf"
)
# Each matches the secret itself, so code that only handles keys is still read. One pattern for all would be far slower.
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
    ignored = _ignored_urls(ignore_files, visible)
    if _is_source_code(visible, ignored):
        return ignored
    # A folder of data often has a .gitignore only to keep that data out of Git. So it counts only in a clone.
    clones = tuple({_clone_folder(file.url) for file in found if "/.git/" in f"{file.url}/"})
    in_clones = {folder: blob for folder, blob in ignore_files.items() if f"{folder}/".startswith(clones)}
    return _ignored_urls(in_clones, visible)


def _clone_folder(git_url: str) -> str:
    """Returns the folder that holds `.git`, with a slash. `git_url` is `.git` itself, or a file inside it."""
    return git_url.partition("/.git/")[0].removesuffix("/.git") + "/"


def _is_source_code(files: Sequence[Found], ignored: set[str]) -> bool:
    """Tells a repository of code from a script or two beside the data that they fetched."""
    scripts = sum(1 for file in files if file.url not in ignored and formats.is_code(file.url))
    if scripts > formats.MAX_HELPER_SCRIPTS:
        return True
    left_out = (file for file in files if file.url in ignored)
    data_bytes = sum(file.blob.size for file in left_out if formats.is_named_as_data(file.url))
    return scripts > 0 and data_bytes < sum(file.blob.size for file in files) / 2


def _ignore_files(path: str, found: Sequence[Found]) -> Iterator[Blob]:
    for file in found:
        if urls.basename(file.url) == IGNORE_FILE and file.blob.size:
            yield file.blob
    is_local_glob = urls.is_local(path) and not os.path.exists(path)
    if not is_local_glob:
        return
    # A glob does not list hidden files, so each folder that it passes through is asked.
    top = folder_above_glob(path)
    parents = {urls.parent(file.url) for file in found}
    for folder in {folder for parent in parents for folder in _folders_down_to(parent)}:
        url = f"{folder}/{IGNORE_FILE}"
        if len(folder) >= len(top) and os.path.isfile(url):
            yield Blob(url, os.path.getsize(url), stamp="")


def _folders_down_to(folder: str) -> list[str]:
    """Lists the folder and those above it, outermost first."""
    names = folder.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names) + 1)]


def _ignored_urls(ignore_files: dict[str, Blob], files: Sequence[Found]) -> set[str]:
    """As in Git, the innermost file that matches a path decides, and nothing comes back from an ignored folder."""
    specs = {folder: _patterns(blob) for folder, blob in ignore_files.items()}

    def matches(url: str, *, is_folder: bool) -> bool:
        ending = "/" if is_folder else ""
        for folder in reversed(_folders_down_to(posixpath.dirname(url))):
            if folder in specs:
                verdict = specs[folder].check_file(url.removeprefix(f"{folder}/") + ending).include
                if verdict is not None:
                    return verdict
        return False

    @cache
    def is_ignored_folder(folder: str) -> bool:
        return any(matches(above, is_folder=True) for above in _folders_down_to(folder))

    return {
        file.url for file in files if is_ignored_folder(urls.parent(file.url)) or matches(file.url, is_folder=False)
    }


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
