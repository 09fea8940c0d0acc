"""Finds which files of a downloaded data set belong to which split.

A downloaded folder holds its test split beside its training split, and training on both would spoil every score. The
splits are read from the data set's card (its README.md) where that declares them, and otherwise from the names of files
and folders. The catch is that a name such as `train-journeys.txt` is no split, so a word counts only where it is a
whole name, or where a sibling has another split's word in its place.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fsspec.utils import glob_translate
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ...core.config import Source
from ...core.errors import BadInputError
from .files import Blob
from .formats import is_dataset_note
from .listing import Found, folder_above_glob
from .rules import Rules
from .streams import read_head

_CARD_BYTES = 16 << 20
"""This much of a README.md or state.json is read, which is enough for a list of many thousands of files."""
_MAX_REF_BYTES = 99
"""A `refs/main` of the Hub's cache is shorter, since it holds only the hash of a commit."""
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
_SPLIT_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_SPLIT_OF_WORD = {word: kind for kind, words in _SPLIT_KEYWORDS.items() for word in words.split("|")}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(_SPLIT_OF_WORD)})(?![a-z])")
# The Hub's older shards end in a hash, as in train-00000-of-00004-2a1df75c6bce91ab.
_SHARD_NUMBER = re.compile(r"\d+[-_]of[-_]\d+(-[0-9a-f]{16})?|((?<![a-z])(part|shard|chunk)[-_. ]?)?\d+")
_JOINERS = "-_. "
_ARCHIVE_SUFFIX = re.compile(r"(\.(tar|tgz|zip|gz|gzip|zst|zstd|bz2|xz))+\Z")
_UNDECLARED = "files that the data set does not list"


class _NameContext(NamedTuple):
    """What stands around a split's word in a name, apart from shard numbers. Sibling splits have the same."""

    folder: str
    before: str
    after: str


def files_outside_split(
    source: Source, files: Sequence[Found], rules: Rules, *, validates: bool, of_records: bool
) -> dict[str, str]:
    """Returns the reason for each file that is left out. `of_records` is false for a folder of plain texts."""
    blobs = {file.url: file.blob for file in files if not (file.named or file.hidden)}
    left_out = dict.fromkeys(_other_snapshots(blobs), "files of the Hub's cache")
    current = [url for url in blobs if url not in left_out]
    root = _dataset_root(source.path, current)
    paths = {url: url.removeprefix(f"{root}/") for url in current}
    left_out |= dict.fromkeys(_unlisted_arrow_files(blobs), _UNDECLARED)
    if source.split == "all" or not paths:
        return left_out

    # Find the split of each file.
    subset, _, wanted = (source.split or "").rpartition("/")
    data = [url for url in paths if not is_dataset_note(url, max(rules, Rules.V2))]
    declared = _declared_splits(blobs.get(f"{root}/README.md"), paths, subset, rules)
    if declared:
        left_out |= {url: _UNDECLARED for url in paths if url not in declared}
        splits = declared
    else:
        splits = _splits_by_name({url: paths[url] for url in data}, wanted, rules)
    present = set(splits.values())

    # The source may name the split that it wants.
    if wanted:
        chosen = wanted if wanted in present else _standard_split(wanted)
        if chosen not in present:
            raise _no_split(source.path, f"has no split {source.split!r}", present)
        return left_out | {url: _reason(splits.get(url)) for url in paths if splits.get(url) != chosen}

    # Plain texts have splits only if most of their names say so.
    kinds = {url: _standard_split(split) for url, split in splits.items()}
    has_unsplit_files = any(url not in splits and url not in left_out for url in data)
    are_mostly_split = rules >= Rules.V3 and len(splits) > len(data) / 2
    if has_unsplit_files and not (of_records or (are_mostly_split and "train" in kinds.values())):
        return left_out

    preferred = ("validation", "test") if validates else ("train",)
    for kind in preferred:
        if kind in kinds.values():
            # Files without a split go with training, as the rest of a folder would.
            others = (url for url in paths if kinds.get(url, "train") != kind)
            return {url: _reason(splits.get(url)) for url in others} | left_out

    # No split suits this use.
    if validates or not (declared or of_records):
        return left_out
    if has_unsplit_files:
        return left_out | {url: _reason(split) for url, split in splits.items()}
    if len(present) > 1:
        raise _no_split(source.path, "has no split for training", present)
    return left_out


def _dataset_root(path: str, urls: Sequence[str]) -> str:
    """An archive or the Hub's cache holds the data set in a folder further down, and its README is there."""
    common_folder = posixpath.commonprefix(list(urls)).rpartition("/")[0]
    if f"{common_folder}/README.md" in urls:
        return common_folder
    if any(url.startswith(f"{path}/") for url in urls):
        return path
    return folder_above_glob(path)


def _other_snapshots(blobs: Mapping[str, Blob]) -> Iterator[str]:
    """The Hub's cache holds each file as a blob, and again in every revision that has it. `refs/main` names one."""
    refs = [url for url, blob in blobs.items() if url.endswith("/refs/main") and blob.size < _MAX_REF_BYTES]
    for ref in refs:
        cache = ref.removesuffix("refs/main")
        commit = read_head(blobs[ref]).decode("ascii", "replace").strip()
        snapshot = f"{cache}snapshots/{commit}/"
        if any(url.startswith(snapshot) for url in blobs):
            yield from (url for url in blobs if url.startswith(cache) and not url.startswith(snapshot))


def _reason(split: str | None) -> str:
    return f"files of the {split} split" if split else "files of no split"


def _no_split(path: str, problem: str, present: set[str]) -> BadInputError:
    return BadInputError(
        f"{path} {problem}. It has: {', '.join(sorted(present)) or 'none'}.",
        "Choose one with `split` on this source, or take every file with `split: all`.",
    )


def _has_word(text: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", text.lower()))


def _standard_split(split: str) -> str:
    """Returns `train` for `train_sft`, and `validation` for `dev`. A name with no such word stays as it is."""
    return next((kind for kind, words in _SPLIT_KEYWORDS.items() if _has_word(split, words)), split)


def _splits_by_name(paths: Mapping[str, str], wanted: str, rules: Rules) -> dict[str, str]:
    """The outermost folder that names a split decides, and then the file's own name."""
    if rules >= Rules.V3:
        words = _clearly_named(paths)
        splits = {url: wanted if word == wanted.lower() else _SPLIT_OF_WORD[word] for url, word in words.items()}
        if not wanted or wanted in splits.values() or _SPLIT_OF_WORD.get(wanted.lower()) in splits.values():
            return splits
        # The split that is asked for has a name of its own, or has no sibling here, so any mention of it counts.
    splits = {}
    for url, path in paths.items():
        if split := _split_mentioned_in(path, wanted):
            splits[url] = split
    return splits


def _clearly_named(paths: Mapping[str, str]) -> dict[str, str]:
    """A word names a split if it is a whole name, or if a sibling's name differs in just that word."""
    siblings: defaultdict[_NameContext, set[str]] = defaultdict(set)
    for path in paths.values():
        for context, word in _split_words(path):
            siblings[context].add(_SPLIT_OF_WORD[word])
    splits = {}
    for url, path in paths.items():
        for context, word in _split_words(path):
            is_whole_name = not (context.before or context.after)
            if is_whole_name or len(siblings[context]) > 1:
                splits[url] = word
                break
    return splits


def _split_words(path: str) -> Iterator[tuple[_NameContext, str]]:
    """Yields each word of the path that may name a split, outermost first."""
    path = path.lower()
    if not _SPLIT_WORD.search(path):
        return
    *folders, file = path.split("/")
    stems = [_ARCHIVE_SUFFIX.sub("", folder) for folder in folders] + [_name_without_suffix(file)]
    for depth, stem in enumerate(stems):
        for word in _SPLIT_WORD.finditer(stem):
            before = _SHARD_NUMBER.sub("", stem[: word.start()]).strip(_JOINERS)
            after = _SHARD_NUMBER.sub("", stem[word.end() :]).strip(_JOINERS)
            yield _NameContext("/".join(folders[:depth]), before, after), word[0]


def _name_without_suffix(name: str) -> str:
    """In `news.train` the suffix is the split, so it stays."""
    name = _ARCHIVE_SUFFIX.sub("", name)
    stem, suffix = posixpath.splitext(name)
    return name if suffix[1:] in _SPLIT_OF_WORD else stem


def _split_mentioned_in(path: str, wanted: str) -> str | None:
    for part in path.split("/"):
        if wanted and _has_word(part, re.escape(wanted.lower())):
            return wanted
        kind = _standard_split(part)
        if kind in _SPLIT_KEYWORDS:
            return kind
    return None


def _unlisted_arrow_files(blobs: Mapping[str, Blob]) -> Iterator[str]:
    """`save_to_disk` lists its files in state.json, and `map` leaves caches of the same rows beside a data set."""
    for url in blobs:
        folder, name = posixpath.split(url)
        if re.fullmatch(r"cache-.*\.arrow", name) and f"{folder}/dataset_info.json" in blobs:
            yield url
        elif name == "state.json":
            try:
                state = json.loads(read_head(blobs[url], _CARD_BYTES))
                listed = {file["filename"] for file in state["_data_files"]}
            except (ValueError, KeyError, TypeError):
                continue
            beside = (other for other in blobs if posixpath.dirname(other) == folder and other.endswith(".arrow"))
            yield from (other for other in beside if posixpath.basename(other) not in listed)


def _declared_splits(card: Blob | None, paths: Mapping[str, str], subset: str, rules: Rules) -> dict[str, str]:
    """Reads `configs` at the top of the Hub's README.md. A copy may hold only some of the files that it lists."""
    header = None
    if card:
        header = _FRONT_MATTER.match(read_head(card, _CARD_BYTES).decode("utf-8-sig", "replace"))
    place = card.url if card else "The source"
    try:
        metadata = YAML(typ="safe").load(header[1]) if header else None
        configs = (metadata.get("configs") or ()) if isinstance(metadata, dict) else ()
        subsets = {str(config["config_name"]): dict(_files_of_subset(config, paths, rules)) for config in configs}
        defaults = [str(config["config_name"]) for config in configs if config.get("default")]
    except (YAMLError, KeyError, TypeError, AttributeError):
        raise BadInputError(
            f"The list of files at the top of {place} cannot be read.",
            "Correct it, name the files with a glob, or take every file with `split: all`.",
        ) from None

    present = {name: files for name, files in subsets.items() if files}
    if subset:
        candidates = [subset]
    else:
        candidates = [*defaults, "default"]
        if len(present) == 1:
            candidates.extend(present)
    chosen = next((name for name in candidates if name in present), None)
    if chosen:
        return present[chosen]
    if not present and not subset:
        return {}
    problem = f"no subset {subset!r}" if subset else "several subsets"
    raise BadInputError(
        f"{place} has {problem}. It has: {', '.join(present) or 'none'}.",
        "Choose one on this source, as in `split: SUBSET/train`, or take every file with `split: all`.",
    )


def _files_of_subset(config: Mapping[str, Any], paths: Mapping[str, str], rules: Rules) -> Iterator[tuple[str, str]]:
    """Yields the URL and the split of each file that one entry of a card's `configs` names."""
    folder = config.get("data_dir") or ""
    entries = config.get("data_files")
    if not entries:
        inside = {url: path for url, path in paths.items() if folder and path.startswith(f"{folder.rstrip('/')}/")}
        splits = _splits_by_name({url: path.removeprefix(folder) for url, path in inside.items()}, "", rules)
        for url in inside:
            yield url, splits.get(url, "train")
        return
    for entry in _one_or_many(entries):
        if isinstance(entry, dict):
            split = str(entry["split"])
            patterns = entry["path"]
        else:
            split = "train"
            patterns = entry
        for pattern in _one_or_many(patterns):
            regex = re.compile(glob_translate(posixpath.normpath(posixpath.join(folder, pattern))))
            for url, path in paths.items():
                if regex.match(path):
                    yield url, split


def _one_or_many(value: Any) -> Any:
    """A card may give one string in place of a list."""
    return [value] if isinstance(value, str) else value
