"""Recognises a file's format from its name and its first bytes."""

import posixpath
import re

from ...core.config.data import Format
from .streams import text_encoding
from .token_files import LLMC_DTYPES

TOKEN_FORMATS = ("bin", "npy", "llmc", "megatron")

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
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
_CODE = re.compile(r"\.(c|cc|cpp|cs|go|h|hs|java|js|kt|lua|php|py|rb|rs|scala|swift|ts)")
_DATASET_NOTES = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|_success")


def suffix_of(url: str) -> str:
    stem, suffix = posixpath.splitext(url.lower())
    return posixpath.splitext(stem)[1] if suffix in _COMPRESSED else suffix


def is_code(url: str) -> bool:
    return bool(_CODE.fullmatch(suffix_of(url)))


def holds_records(url: str) -> bool:
    return suffix_of(url) in _BY_SUFFIX


def is_dataset_note(url: str) -> bool:
    """The files that describe a downloaded dataset, and are no part of it."""
    return bool(_DATASET_NOTES.fullmatch(posixpath.basename(url).lower()))


def recognise(url: str, head: bytes, encoding: str | None, *, among_code: bool) -> Format | None:
    """None for a binary file of no known format. Among source code, JSON and CSV files are just more text."""
    named = _BY_SUFFIX.get(suffix_of(url))
    by_magic = next((name for magic, name in _BY_MAGIC.items() if head.startswith(magic)), None)
    if found := by_magic or (named if named in ("parquet", "arrow", *TOKEN_FORMATS) else None):
        return None if among_code else found
    if not (encoding := text_encoding(head, encoding)):
        return None
    if named and not among_code:
        return "jsonl" if named == "json" else named  # one reader serves both
    is_record = re.match(r'\s*\{.*"(text|messages|conversations)"\s*:', head.decode(encoding, "ignore"))
    return "jsonl" if is_record and not among_code else "text"
