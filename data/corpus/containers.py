"""Decides what to do with files that are not the data themselves: containers, and placeholders.

A zip or tar archive is read as a folder. Other containers, such as 7z, SQLite or PDF, cannot be read. Git LFS,
git-annex, DVC, iCloud and browsers leave placeholders for content that they have not fetched. Skipping either kind
could train on a small part of the data without a warning, so one that is likely to be the data is refused, with a
remedy. `among_code` says that the source is a repository of code, where that is rarely so.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator

from ...core.errors import BadInputError
from ...storage.store import urls
from ...storage.store.transfers import overlapped
from . import formats
from .archives import is_archive, members_of, require_within_limits
from .files import Blob
from .formats import has_data_suffix
from .listing import Found, is_hidden
from .streams import read_head

_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n")
_ANNEX_POINTER = re.compile(rb"(\.\./)*(\.git)?/annex/objects/\S+\s*\Z")
_UNFINISHED_DOWNLOAD = re.compile(r".+\.(crdownload|incomplete|aria2)|.+\.\w{2,7}\.part")


def placeholder_remedy_by_content(head: bytes) -> str | None:
    if _LFS_POINTER.match(head):
        return "Run `git lfs pull`"
    if _ANNEX_POINTER.match(head):
        return "Run `git annex get`"
    return None


def placeholder_remedy_by_name(file: Found, found: Collection[str]) -> str | None:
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
    if has_data_suffix(path):
        return "Download it again, or copy what the link leads to"
    return None


def not_fetched_error(url: str, remedy: str) -> BadInputError:
    return BadInputError(
        f"{url} only stands in for content that is not here.", f"{remedy}, or name the files that you want with a glob."
    )


MAX_DEPTH = 2
"""An archive may hold archives, as OpenWebText's does."""
_REMOTE_ARCHIVES_AT_ONCE = 8
"""Remote archives are fetched in threads, since most of their time is spent waiting for the server."""

# These formats are zip files inside, and their members are not their text.
_ZIPPED_DOCUMENTS = (".docx", ".epub", ".odp", ".odt", ".pptx", ".pages", ".key")
_ZIPPED_DATA = (".xlsx", ".ods", ".numbers", ".npz")
_ZIPPED_PROGRAMS = (".jar", ".whl", ".egg", ".apk", ".pt", ".pth", ".ckpt", ".bin", ".keras")
_ZIPPED_FORMATS = (*_ZIPPED_DOCUMENTS, *_ZIPPED_DATA, *_ZIPPED_PROGRAMS)

_DATA_CONTAINERS = {
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "compressed with LZ4": rb"\x04\x22\x4d\x18",
    "compressed with `compress`": rb"\x1f\x9d",
    "an ar archive": rb"!<arch>\n",
    "a cpio archive": rb"07070[127][0-9A-Fa-f]{70}",
    "a WARC archive": rb"WARC/[01]\.\d+\r?\n",
    "a MediaWiki dump": rb"(<\?xml[^>]*>\s*)?<mediawiki\b",
    "a Git bundle": rb"# v\d git bundle\n",
    "an SQLite database": rb"SQLite format 3\0",
    "an Avro file": rb"Obj\x01",
    "an ORC file": rb"ORC[\x00-\x1f]",
    "an HDF5 file": rb"\x89HDF\r\n",
}
_DOCUMENT_CONTAINERS = {
    "a PDF document": rb"%PDF-",
    "an RTF document": rb"\{\\rtf1",
    "an Office document": rb"\xd0\xcf\x11\xe0\xa1\xb1",
}
_CONTAINERS = _DATA_CONTAINERS | _DOCUMENT_CONTAINERS
_ANY_CONTAINER = re.compile(b"|".join(_CONTAINERS.values()))


def with_archives_opened(found: list[Found], *, among_code: bool) -> list[Found]:
    """Replaces each archive by its members."""

    def expand(file: Found) -> list[Found]:
        try:
            return _expand(file, outermost=file.blob, depth_left=MAX_DEPTH, member_sizes=[])
        except BadInputError:
            if among_code and not file.named:  # A repository's own test archives may be broken on purpose.
                return [file]
            raise

    if not any(map(_may_be_archive, found)):
        return found
    expanded: Iterable[list[Found]]
    if urls.is_local(found[0].url):
        expanded = map(expand, found)
    else:
        expanded = overlapped(expand, found, at_once=_REMOTE_ARCHIVES_AT_ONCE)
    return [member for members in expanded for member in members]


def _may_be_archive(file: Found) -> bool:
    """Goes by the name alone, so that most files need not be opened."""
    if file.hidden or formats.suffix_of(file.url) in _ZIPPED_FORMATS:
        return False
    return file.named or not (formats.has_known_suffix(file.url) or placeholder_remedy_by_name(file, ()))


def _expand(file: Found, outermost: Blob, depth_left: int, member_sizes: list[int]) -> list[Found]:
    """`member_sizes` grows with each nested archive, so that all of them share the limits of the outermost."""
    if not (_may_be_archive(file) and is_archive(read_head(file.blob))):
        return [file]
    if depth_left == 0:
        raise BadInputError(
            f"{file.url} lies more than {MAX_DEPTH} archives deep, which is the limit.", "Unpack the outer one first."
        )
    member_sizes.extend(member.size for member in members_of(file.blob).values())
    require_within_limits(outermost, sum(member_sizes), len(member_sizes))
    files = []
    for member in _members(file.blob):
        files += _expand(member, outermost, depth_left - 1, member_sizes)
    return files


def _members(archive: Blob) -> Iterator[Found]:
    stamp = f"{archive.size}-{archive.stamp}" if archive.stamp else ""
    for name, member in sorted(members_of(archive).items()):
        hidden = member.number is None or any(map(is_hidden, name.split("/")))
        blob = Blob(f"{archive.url}/{name}", member.size, stamp, archive=archive)
        yield Found(blob, named=False, hidden=hidden)


def container_skip_reason(file: Found, head: bytes, *, among_code: bool) -> str | None:
    """Returns the reason to skip a stray container, or None if it is none. One that may be the data is refused."""
    suffix = formats.suffix_of(file.url)
    remedy = "Unpack or convert it; docs/reference/data.md lists the formats"
    if _ANY_CONTAINER.match(head):
        kind = next(kind for kind, magic in _CONTAINERS.items() if re.match(magic, head))
        is_data = kind in _DATA_CONTAINERS
    elif not is_archive(head):
        return None
    elif suffix in _ZIPPED_FORMATS:
        kind = f"a zipped {suffix} file"
        is_data = suffix in _ZIPPED_DATA
    else:
        kind = "an archive under another name"
        is_data = True
        remedy = "End its name with .zip or .tar"
    if file.named or (is_data and not among_code):
        raise BadInputError(
            f"{file.url} is {kind}, which Milepost does not read.",
            f"{remedy}. To leave it out, name the other files with a glob.",
        )
    return "binary files"
