"""Decides which of a source's files are data, and how each is read."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ...core.config import Reading, Source
from ...core.config.data import Format
from ...core.errors import BadInputError
from ..store import urls
from ..store.transfers import overlapped
from . import formats
from .fields import field_by_shape
from .files import Blob, CorpusFile, some_names
from .listing import Found, find_files
from .placeholders import not_fetched, remedy_by_content, remedy_by_name
from .reading import field_names
from .splits import outside_the_split
from .streams import HEAD_BYTES, is_utf8, read_head, text_encoding

log = logging.getLogger(__name__)

_CODE_CHECK_BYTES = 4 << 20
_REMOTE_AT_ONCE = 16


class Use(NamedTuple):
    """What a source is read for."""

    guarded: bool
    """A run of format 1 was made without regard to splits, placeholders or a record's shape, and goes on so."""
    validates: bool = False
    held_out: frozenset[str] = frozenset()
    """These files are validation text."""


def select(
    source: Source, found: list[Found], blob: Callable[[Found], Blob], use: Use
) -> tuple[list[CorpusFile], Counter[str]]:
    """The files to read, and how many were passed over for each reason."""
    by_url = {file.url: file for file in found}
    companions = {source.mask} | {_index_url(url) for url in by_url if formats.suffix_of(url) == ".bin"}
    wanted = [file for file in found if file.url not in companions or file.named]
    sizes = [(file.url, file.size) for file in wanted if not file.hidden]
    kind = formats.folder_kind(sizes, source.format, guarded=use.guarded)
    left_out = _left_out(source, wanted, kind, use)
    refuses_placeholders = use.guarded and kind != "code"

    def beside(url: str) -> Blob | None:
        return next((blob(file) for file in find_files(url) if file.named), None)

    @cache
    def reading(format: Format, text_field: str | None = source.text_field) -> Reading:
        given = source.model_dump(include=set(Reading.model_fields))
        return Reading(**given | {"format": format, "text_field": text_field})

    def classify(file: Found) -> CorpusFile | str:
        if refuses_placeholders and file.url not in left_out and (remedy := remedy_by_name(file, by_url)):
            raise not_fetched(file.url, remedy)
        if file.hidden:
            return "hidden files"
        if kind == "dataset" and not file.named and formats.is_dataset_note(file.url):
            return "notes on a dataset"
        if file.url in left_out:
            return left_out[file.url]
        # Code is checked further than its head: an old repository often has one accent in Latin-1, far down.
        checks_utf8 = kind == "code" and not (file.named or source.encoding or source.bad_records == "skip")
        head = read_head(file.url, _CODE_CHECK_BYTES if checks_utf8 else HEAD_BYTES)
        if use.guarded and (remedy := remedy_by_content(head)):
            if refuses_placeholders or file.named:
                raise not_fetched(file.url, remedy)
            return "files that were not fetched"
        is_data = use.guarded and kind == "code" and formats.is_json_lines_of_text(file.url, head[:HEAD_BYTES])
        if not (format := _format(source, file, head[:HEAD_BYTES], "texts" if is_data else kind)):
            return "binary files"
        if checks_utf8 and format == "text" and text_encoding(head, None) == "utf-8-sig" and not is_utf8(head):
            return "files that are not UTF-8"
        index = beside(_index_url(file.url)) if format in ("bin", "megatron") else None
        if format == "bin" and kind == "texts" and not (file.named or index or source.dtype or source.format):
            return "binary files"
        if format == "text" and not source.separator and b"\n<|endoftext|>" in head[:HEAD_BYTES] and kind != "code":
            unsplit.append(urls.basename(file.url))
        text_field = source.text_field
        if use.guarded and not (text_field or source.text_column):
            text_field = field_by_shape(file.url, field_names(file.url, reading(format)))
        return CorpusFile(blob=blob(file), reading=reading(format, text_field), index=index)

    unsplit: list[str] = []
    results = list(
        map(classify, wanted) if urls.is_local(source.path) else overlapped(classify, wanted, _REMOTE_AT_ONCE)
    )
    files = [result for result in results if isinstance(result, CorpusFile)]
    passed_over = Counter(result for result in results if isinstance(result, str))
    for reason in passed_over:
        names = [urls.basename(file.url) for file, result in zip(wanted, results, strict=True) if result == reason]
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


def _left_out(source: Source, files: list[Found], kind: formats.FolderKind, use: Use) -> dict[str, str]:
    """A repository's `test` folder is no split. A file that is given by its own name is always read."""
    left_out = {}
    if source.split or (use.guarded and kind != "code"):
        left_out = outside_the_split(source, files, validates=use.validates, of_records=kind == "dataset")
    rest = [file for file in files if not (file.hidden or file.url in left_out or formats.is_dataset_note(file.url))]
    # Where both name the same files, that was asked for.
    if use.guarded and any(file.url not in use.held_out for file in rest):
        held_out = (file.url for file in files if file.url in use.held_out and not file.named)
        left_out |= dict.fromkeys(held_out, "files that data.validation names")
    return left_out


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
