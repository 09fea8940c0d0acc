"""Finds which files of a downloaded data set belong to which split, by what it declares or else by their names."""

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
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_KINDS = {word: kind for kind, words in _KEYWORDS.items() for word in words.split("|")}
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(_KINDS)})(?![a-z])")
# The Hub's older shards end in a hash, as in train-00000-of-00004-2a1df75c6bce91ab.
_SHARD_NUMBER = re.compile(r"\d+[-_]of[-_]\d+(-[0-9a-f]{16})?|((?<![a-z])(part|shard|chunk)[-_. ]?)?\d+")
_JOINERS = "-_. "
_ARCHIVE_SUFFIX = re.compile(r"(\.(tar|tgz|zip|gz|gzip|zst|zstd|bz2|xz))+\Z")
_UNDECLARED = "files that the data set does not list"


class _Frame(NamedTuple):
    """What stands around a word in a name, apart from shard numbers."""

    folder: str
    before: str
    after: str


def outside_the_split(
    source: Source, files: Sequence[Found], rules: Rules, *, validates: bool, of_records: bool
) -> dict[str, str]:
    """Gives the reason for each file that is left out. Plain texts have splits only if most names say so."""
    blobs = {file.url: file.blob for file in files if not (file.named or file.hidden)}
    left_out = dict.fromkeys(_other_snapshots(blobs), "files of the Hub's cache")
    root = _root(source.path, [url for url in blobs if url not in left_out])
    paths = {url: url.removeprefix(f"{root}/") for url in blobs if url not in left_out}
    left_out |= dict.fromkeys(_unlisted_arrow_files(blobs), _UNDECLARED)
    if source.split == "all" or not paths:
        return left_out
    subset, _, wanted = (source.split or "").rpartition("/")
    data = [url for url in paths if not is_dataset_note(url, max(rules, Rules.V2))]
    if declared := _declared_splits(blobs.get(f"{root}/README.md"), paths, subset, rules):
        left_out |= {url: _UNDECLARED for url in paths if url not in declared}
        splits = declared
    else:
        splits = _splits_by_name({url: paths[url] for url in data}, wanted, rules)
    present, has_others = set(splits.values()), any(url not in splits and url not in left_out for url in data)
    if wanted:
        if not (chosen := next((split for split in (wanted, _usual(wanted)) if split in present), None)):
            raise _no_split(source.path, f"has no split {source.split!r}", present)
        return left_out | {url: _reason(splits.get(url)) for url in paths if splits.get(url) != chosen}
    kinds = {url: _usual(split) for url, split in splits.items()}
    are_mostly_split = rules >= Rules.V3 and len(splits) > len(data) / 2
    if has_others and not (of_records or (are_mostly_split and "train" in kinds.values())):
        return left_out
    choices = ("validation", "test") if validates else ("train",)
    if chosen := next((kind for kind in choices if kind in kinds.values()), None):
        # Files without a split go with training, as the rest of a folder would.
        others = (url for url in paths if kinds.get(url, "train") != chosen)
        return {url: _reason(splits.get(url)) for url in others} | left_out
    if validates or not (declared or of_records):
        return left_out
    if len(present) > 1 and not has_others:
        raise _no_split(source.path, "has no split for training", present)
    return left_out | {url: _reason(split) for url, split in splits.items() if has_others}


def _root(path: str, urls: Sequence[str]) -> str:
    """An archive or the Hub's cache holds the data set in a folder further down, and its README is there."""
    shared = posixpath.commonprefix(list(urls)).rpartition("/")[0]
    is_folder = any(url.startswith(f"{path}/") for url in urls)
    return shared if f"{shared}/README.md" in urls else path if is_folder else folder_above_glob(path)


def _other_snapshots(blobs: Mapping[str, Blob]) -> Iterator[str]:
    """The Hub's cache holds each file as a blob, and again in every revision that has it. `refs/main` names one."""
    for ref in (url for url in blobs if url.endswith("/refs/main") and blobs[url].size < 99):
        cache = ref.removesuffix("refs/main")
        snapshot = f"{cache}snapshots/{read_head(blobs[ref]).decode('ascii', 'replace').strip()}/"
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


def _usual(split: str) -> str:
    """Takes `train_sft` for `train`, and `dev` for `validation`."""
    return next((kind for kind, words in _KEYWORDS.items() if _has_word(split, words)), split)


def _splits_by_name(paths: Mapping[str, str], wanted: str, rules: Rules) -> dict[str, str]:
    """The outermost folder that names a split decides, and then the file's own name."""
    if rules >= Rules.V3:
        words = _clearly_named(paths)
        splits = {url: wanted if word == wanted.lower() else _KINDS[word] for url, word in words.items()}
        # Else the split that is asked for has a name of its own, or has no sibling here.
        if not wanted or {wanted, _KINDS.get(wanted.lower())} & set(splits.values()):
            return splits
    return {url: split for url, path in paths.items() if (split := _split_mentioned_in(path, wanted))}


def _clearly_named(paths: Mapping[str, str]) -> dict[str, str]:
    """A word names a split if it is a whole name, or if a sibling's name differs in just that word."""
    siblings: defaultdict[_Frame, set[str]] = defaultdict(set)
    for path in paths.values():
        for frame, word in _split_words(path):
            siblings[frame].add(_KINDS[word])
    splits = {}
    for url, path in paths.items():
        for frame, word in _split_words(path):
            if not (frame.before or frame.after) or len(siblings[frame]) > 1:
                splits[url] = word
                break
    return splits


def _split_words(path: str) -> Iterator[tuple[_Frame, str]]:
    """Yields each word of the path that may name a split, outermost first."""
    if not _SPLIT_WORD.search(path := path.lower()):
        return
    *folders, file = path.split("/")
    stems = [_ARCHIVE_SUFFIX.sub("", folder) for folder in folders] + [_stem(file)]
    for depth, stem in enumerate(stems):
        for word in _SPLIT_WORD.finditer(stem):
            before, after = (_SHARD_NUMBER.sub("", text) for text in (stem[: word.start()], stem[word.end() :]))
            yield _Frame("/".join(folders[:depth]), before.strip(_JOINERS), after.strip(_JOINERS)), word[0]


def _stem(name: str) -> str:
    """In `news.train` the suffix is the split."""
    stem, suffix = posixpath.splitext(name := _ARCHIVE_SUFFIX.sub("", name))
    return name if suffix[1:] in _KINDS else stem


def _split_mentioned_in(path: str, wanted: str) -> str | None:
    for part in path.split("/"):
        if wanted and _has_word(part, re.escape(wanted.lower())):
            return wanted
        if (kind := _usual(part)) in _KEYWORDS:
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
                listed = {file["filename"] for file in json.loads(read_head(blobs[url], _CARD_BYTES))["_data_files"]}
            except (ValueError, KeyError, TypeError):
                continue
            beside = (other for other in blobs if posixpath.dirname(other) == folder and other.endswith(".arrow"))
            yield from (other for other in beside if posixpath.basename(other) not in listed)


def _declared_splits(card: Blob | None, paths: Mapping[str, str], subset: str, rules: Rules) -> dict[str, str]:
    """Reads `configs` at the top of the Hub's README.md. A copy may hold only some of the files that it lists."""
    header = card and _FRONT_MATTER.match(read_head(card, _CARD_BYTES).decode("utf-8-sig", "replace"))
    place = card.url if card else "The source"
    try:
        about = YAML(typ="safe").load(header[1]) if header else None
        configs = (about.get("configs") or ()) if isinstance(about, dict) else ()
        found = {str(config["config_name"]): dict(_files_of(config, paths, rules)) for config in configs}
        defaults = [str(config["config_name"]) for config in configs if config.get("default")]
    except (YAMLError, KeyError, TypeError, AttributeError):
        raise BadInputError(
            f"The list of files at the top of {place} cannot be read.",
            "Correct it, name the files with a glob, or take every file with `split: all`.",
        ) from None
    here = {name: files for name, files in found.items() if files}
    names = [subset] if subset else [*defaults, "default", *(here if len(here) == 1 else ())]
    if (name := next((name for name in names if name in here), None)) or not (here or subset):
        return here[name] if name else {}
    raise BadInputError(
        f"{place} has {f'no subset {subset!r}' if subset else 'several subsets'}. It has: {', '.join(here) or 'none'}.",
        "Choose one on this source, as in `split: SUBSET/train`, or take every file with `split: all`.",
    )


def _files_of(config: Mapping[str, Any], paths: Mapping[str, str], rules: Rules) -> Iterator[tuple[str, str]]:
    folder, entries = config.get("data_dir") or "", config.get("data_files")
    if not entries:
        inside = {url: path for url, path in paths.items() if folder and path.startswith(f"{folder.rstrip('/')}/")}
        splits = _splits_by_name({url: path.removeprefix(folder) for url, path in inside.items()}, "", rules)
        yield from ((url, splits.get(url, "train")) for url in inside)
    for entry in [entries] if isinstance(entries, str) else entries or ():
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = re.compile(glob_translate(posixpath.normpath(posixpath.join(folder, pattern)))).match
            yield from ((url, str(split)) for url, path in paths.items() if matches(path))
