"""Recognises a file's format from its name and its first bytes."""

import posixpath
import re
from collections.abc import Sequence
from typing import Literal

from ...core.config.data import Format
from .compression import COMPRESSED_SUFFIXES
from .files import TOKEN_FORMATS
from .rules import Rules
from .streams import text_encoding
from .token_files import LLMC_DTYPES

TEXT_FORMATS = ("text", "json", "jsonl", "csv", "tsv")

FolderKind = Literal["dataset", "code", "texts"]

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
_CODE = re.compile(r"\.(c|cc|cpp|cs|go|h|hs|java|js|kt|lua|php|py|rb|rs|scala|swift|ts|[jt]sx|hpp|jl|ml|pl|r|sh|zig)")
_MOST_SCRIPTS, _MOST_HELPERS = 10, 2
_RECORD = re.compile(r'\s*\{.*"(text|messages|conversations|instruction)"\s*:')
_DATASET_NOTES = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|_success")
_BOOKKEEPING = re.compile(r".*\.lock|.*\.incomplete_info|croissant\.json|(sha256|md5)sums(\.txt)?|citation\.\w+")


def _name(url: str) -> str:
    """Without a web address's query, or the archive that a chained URL goes on to name."""
    path = re.split(r"\?|::", url)[0] if "://" in url else url
    return posixpath.basename(path).lower()


def suffix_of(url: str) -> str:
    stem, suffix = posixpath.splitext(_name(url))
    return posixpath.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


def _is_code(url: str) -> bool:
    return bool(_CODE.fullmatch(suffix_of(url)))


def folder_kind(files: Sequence[tuple[str, int]], format: Format | None, rules: Rules) -> FolderKind:
    """Goes by each file's URL and size. A dataset may come with a few scripts, and a repository with fixtures."""
    records = [size for url, size in files if holds_records(url) and format != "text"]
    scripts = sum(_is_code(url) for url, _ in files)
    if sum(records) > sum(size for _, size in files) / 2 and scripts <= max(_MOST_SCRIPTS, len(records)):
        return "dataset"
    # A script or two that fetched some texts do not make those a repository.
    code_bytes, all_bytes = sum(size for url, size in files if _is_code(url)), sum(size for _, size in files)
    only_helpers = scripts <= _MOST_HELPERS and 2 * scripts < len(files) and 10 * code_bytes < all_bytes
    return "texts" if not scripts or (only_helpers and rules >= Rules.V2) else "code"


def holds_records(url: str) -> bool:
    return suffix_of(url) in _BY_SUFFIX


def is_named_as_text(url: str) -> bool:
    return holds_records(url) or _is_code(url) or suffix_of(url) in (".txt", ".md", ".rst", ".html")


def is_dataset_note(url: str, rules: Rules) -> bool:
    """The files that describe or load a downloaded dataset, and are no part of it."""
    name = _name(url)
    if rules >= Rules.V2 and _BOOKKEEPING.fullmatch(name):
        return True
    return bool(_DATASET_NOTES.fullmatch(name)) or _is_code(url)


def recognise(url: str, head: bytes, encoding: str | None, *, among_code: bool) -> Format | None:
    """Returns None for a binary file of no known format. Among source code, JSON and CSV files are just more text."""
    named = _BY_SUFFIX.get(suffix_of(url))
    by_magic = next((name for magic, name in _BY_MAGIC.items() if head.startswith(magic)), None)
    if found := by_magic or (named if named in ("parquet", "arrow", *TOKEN_FORMATS) else None):
        return None if among_code else found
    if not (encoding := text_encoding(head, encoding)):
        return None
    if named and not among_code:
        return "jsonl" if named == "json" else named  # one reader serves both
    return "jsonl" if _RECORD.match(head.decode(encoding, "ignore")) and not among_code else "text"
