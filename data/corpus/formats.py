"""Recognises a file's format, from its name and its first bytes, and what kind of folder it lies in.

The folder matters because one file can mean two things. In a data set, a JSON file holds records and a README is no
data. In a repository of code, both are text to train on.

A stored run must go on reading the same files in the same way, so a new rule asks for the version of the rules
that brings it. The tables of suffixes and magic bytes hold for every version. To add a suffix, make the functions that
read the table take `rules`, above all `recognise` and `has_data_suffix`, and leave the suffix out under older versions.
"""

import json
import posixpath
import re
from collections.abc import Sequence
from typing import Literal

from ...core.config.data import Format
from .compression import COMPRESSED_SUFFIXES
from .files import TOKEN_FORMATS
from .rules import Rules
from .text_files import OPENING_TAG
from .token_files import LLMC_DTYPES

TEXT_FORMATS = ("text", "json", "jsonl", "csv", "tsv", "notebook", "wikiextractor")
TABLE_FORMATS = ("parquet", "arrow")
"""pyarrow reads these. They are binary, messages count their rows, and an absent field is a null."""
RECORD_FORMATS = ("json", "jsonl", "csv", "tsv", *TABLE_FORMATS)
DOCUMENT_SUFFIXES = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".mobi", ".pages")

FolderKind = Literal["dataset", "code", "texts"]

# An entry here applies to stored runs too. See the note above before you add one.
_BY_SUFFIX: dict[str, Format] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "npy",
    ".bin": "bin",
}
_BY_MAGIC: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\x93NUMPY": "npy",
    **dict.fromkeys(LLMC_DTYPES, "llmc"),
}
_CODE_SUFFIX = re.compile(
    r"\.(c|cc|cpp|cs|go|h|hs|java|js|kt|lua|php|py|rb|rs|scala|swift|ts|[jt]sx|hpp|jl|ml|pl|r|sh|zig)"
)
_MAX_SCRIPTS_IN_A_DATASET = 10
"""A data set may come with this many scripts that built or load it, or with one for each of its files."""
MAX_HELPER_SCRIPTS = 2
"""A script or two that fetched some texts do not make those texts a repository."""
_NOTEBOOK_SUFFIX = ".ipynb"
_PROSE_SUFFIXES = (".txt", ".md", ".rst", ".html")
# Such a file may spell `<|endoftext|>` as a part of its own content.
_MARKUP_SUFFIXES = (
    ".md",
    ".rst",
    ".html",
    ".tex",
    ".xml",
    ".yaml",
    ".yml",
    ".toml",
    ".jinja",
    ".j2",
    ".diff",
    ".patch",
)
_RECORD_START = re.compile(r'\s*\{.*"(text|messages|conversations|instruction)"\s*:')
_DATASET_NOTES = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|_success")
_BOOKKEEPING = re.compile(r".*\.lock|.*\.incomplete_info|croissant\.json|(sha256|md5)sums(\.txt)?|citation\.\w+")


def _file_name(url: str) -> str:
    """Returns it in lower case, without a web address's query or the archive that a chained URL goes on to name."""
    path = re.split(r"\?|::", url)[0] if "://" in url else url
    return posixpath.basename(path).lower()


def suffix_of(url: str) -> str:
    """Looks past the suffix of a compression, so that of `a.jsonl.gz` is `.jsonl`."""
    stem, suffix = posixpath.splitext(_file_name(url))
    return posixpath.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


def is_code(url: str) -> bool:
    return bool(_CODE_SUFFIX.fullmatch(suffix_of(url)))


def _is_script(url: str, rules: Rules) -> bool:
    return is_code(url) or (rules >= Rules.V3 and suffix_of(url) == _NOTEBOOK_SUFFIX)


def folder_kind(files: Sequence[tuple[str, int]], format: Format | None, rules: Rules) -> FolderKind:
    """Goes by each file's URL and size. A dataset may come with a few scripts, and a repository with fixtures."""
    all_bytes = sum(size for _, size in files)
    record_sizes = [size for url, size in files if has_data_suffix(url) and format != "text"]
    script_sizes = [size for url, size in files if _is_script(url, rules)]
    scripts = len(script_sizes)
    if sum(record_sizes) > all_bytes / 2 and scripts <= max(_MAX_SCRIPTS_IN_A_DATASET, len(record_sizes)):
        return "dataset"
    if scripts == 0:
        return "texts"
    # Helper scripts are fewer than half of the files, and less than a tenth of the bytes.
    only_helpers = scripts <= MAX_HELPER_SCRIPTS and 2 * scripts < len(files) and 10 * sum(script_sizes) < all_bytes
    return "texts" if only_helpers and rules >= Rules.V2 else "code"


def has_data_suffix(url: str) -> bool:
    return suffix_of(url) in _BY_SUFFIX


def has_known_suffix(url: str) -> bool:
    return has_data_suffix(url) or is_code(url) or suffix_of(url) in _PROSE_SUFFIXES


def is_named_as_plain_text(url: str) -> bool:
    return is_code(url) or suffix_of(url) in _PROSE_SUFFIXES or _BY_SUFFIX.get(suffix_of(url)) in TEXT_FORMATS


def is_named_as_data(url: str) -> bool:
    return (
        has_data_suffix(url)
        or suffix_of(url) == ".txt"
        or _file_name(url).endswith((*COMPRESSED_SUFFIXES, ".zip", ".tar"))
    )


def may_join_documents(url: str) -> bool:
    """Says whether `<|endoftext|>` in a text file of this name can stand between documents."""
    return not (is_code(url) or has_data_suffix(url) or suffix_of(url) in _MARKUP_SUFFIXES)


def is_dataset_note(url: str, rules: Rules) -> bool:
    """Recognises the files that describe or load a downloaded dataset, and are no part of it."""
    name = _file_name(url)
    if rules >= Rules.V2 and _BOOKKEEPING.fullmatch(name):
        return True
    return bool(_DATASET_NOTES.fullmatch(name)) or _is_script(url, rules)


def recognise(url: str, head: bytes, encoding: str | None, *, among_code: bool) -> Format | None:
    """Returns None for a binary file of no known format. Among source code, JSON and CSV files are just more text.

    `encoding` is None if the file is not text.
    """
    by_suffix = _BY_SUFFIX.get(suffix_of(url))
    binary_format = next((name for magic, name in _BY_MAGIC.items() if head.startswith(magic)), None)
    if not binary_format and by_suffix in (*TABLE_FORMATS, *TOKEN_FORMATS):
        binary_format = by_suffix
    if binary_format:
        return None if among_code else binary_format
    if not encoding:
        return None
    if by_suffix and not among_code:
        return "jsonl" if by_suffix == "json" else by_suffix  # One reader serves both.
    if _RECORD_START.match(head.decode(encoding, "ignore")) and not among_code:
        return "jsonl"
    return "text"


def format_of_text(url: str, head: str, *, among_code: bool) -> Format:
    """Tells the files that only look like plain text from those that are."""
    if suffix_of(url) == _NOTEBOOK_SUFFIX:
        return "notebook"
    if OPENING_TAG.match(head):
        return "wikiextractor"
    return "jsonl" if not among_code and _has_an_object_per_line(head) else "text"


def _has_an_object_per_line(head: str) -> bool:
    """Dumps often come without a suffix, as Reddit's do."""
    lines = [line for line in head.split("\n")[:-1] if line.strip()]  # The head may end inside the last.
    try:
        return bool(lines) and all(isinstance(json.loads(line), dict) for line in lines)
    except (ValueError, RecursionError):
        return False
