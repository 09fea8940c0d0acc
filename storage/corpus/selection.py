"""Decides which of a source's files are data, and how each is read."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ...core.config import Reading, Source
from ...core.config.data import Format
from ...core.errors import BadInputError
from ..store import urls
from ..store.transfers import overlapped
from . import formats
from .files import Blob, CorpusFile, some_names
from .listing import Found, find_files
from .streams import HEAD_BYTES, is_utf8, read_head, text_encoding

log = logging.getLogger(__name__)

_CODE_CHECK_BYTES = 4 << 20
_REMOTE_AT_ONCE = 16


def select(source: Source, found: list[Found], blob: Callable[[Found], Blob]) -> tuple[list[CorpusFile], Counter[str]]:
    """The files to read, and how many were passed over for each reason."""
    by_url = {file.url: file for file in found}
    companions = {source.mask} | {_index_url(url) for url in by_url if formats.suffix_of(url) == ".bin"}
    wanted = [file for file in found if file.url not in companions or file.named]
    kind = formats.folder_kind([(file.url, file.size) for file in wanted if not file.hidden], source.format)

    def beside(url: str) -> Blob | None:
        return next((blob(file) for file in find_files(url) if file.named), None)

    @cache
    def reading(format: Format) -> Reading:
        return Reading(**source.model_dump(include=set(Reading.model_fields)) | {"format": format})

    def classify(file: Found) -> CorpusFile | str:
        if file.hidden:
            return "hidden files"
        if kind == "dataset" and not file.named and formats.is_dataset_note(file.url):
            return "notes on a dataset"
        # Code is checked further than its head: an old repository often has one accent in Latin-1, far down.
        checks_utf8 = kind == "code" and not (file.named or source.encoding or source.bad_records == "skip")
        head = read_head(file.url, _CODE_CHECK_BYTES if checks_utf8 else HEAD_BYTES)
        if not (format := _format(source, file, head[:HEAD_BYTES], kind)):
            return "binary files"
        if checks_utf8 and format == "text" and text_encoding(head, None) == "utf-8-sig" and not is_utf8(head):
            return "files that are not UTF-8"
        index = beside(_index_url(file.url)) if format in ("bin", "megatron") else None
        if format == "bin" and kind == "texts" and not (file.named or index or source.dtype or source.format):
            return "binary files"
        if format == "text" and not source.separator and b"\n<|endoftext|>" in head[:HEAD_BYTES] and kind != "code":
            unsplit.append(urls.basename(file.url))
        return CorpusFile(blob=blob(file), reading=reading(format), index=index)

    unsplit: list[str] = []
    results = list(
        map(classify, wanted) if urls.is_local(source.path) else overlapped(classify, wanted, _REMOTE_AT_ONCE)
    )
    files = [result for result in results if isinstance(result, CorpusFile)]
    passed_over = Counter(result for result in results if isinstance(result, str))
    for reason in passed_over:
        names = [urls.basename(file.url) for file, result in zip(wanted, results, strict=True) if result is reason]
        log.info("Passing over %s in %s: %s.", reason, source.path, some_names(names))
    if unsplit:
        log.warning(
            "%s will be read as one document. To split it, set `separator: <|endoftext|>`.", some_names(unsplit)
        )
    if not files:
        raise BadInputError(f"{source.path} holds no file that Milepost reads.", "docs/data.md lists the formats.")
    if source.mask:
        if len(files) > 1 or not files[0].holds_tokens:
            raise BadInputError(
                f"The mask {source.mask} needs a source that is one file of tokens.",
                "Give each such file a source of its own.",
            )
        if not (mask := beside(source.mask)):
            raise BadInputError(f"No mask is at {source.mask}.", "Correct the path.")
        files = [replace(files[0], mask=mask)]
    return files, passed_over


def _index_url(url: str) -> str:
    return url[:-4] + (".IDX" if url.endswith(".BIN") else ".idx")


def _format(source: Source, file: Found, head: bytes, kind: formats.FolderKind) -> Format | None:
    """Returns None for a stray binary file."""
    format = source.format or formats.recognise(file.url, head, source.encoding, among_code=kind == "code")
    if source.dtype and file.named and format in (None, "text"):
        return "bin"
    if format and (format not in formats.TEXT_FORMATS or text_encoding(head, source.encoding)):
        return format
    # A shard full of zeros is a failed download, and no stray.
    if file.named or (kind == "dataset" and formats.holds_records(file.url)):
        raise BadInputError(
            f"{file.url} is a binary file in no format that Milepost reads.",
            "Unpack it or convert it to text; docs/data.md lists the formats. For raw tokens, set `dtype`.",
        )
    return None
