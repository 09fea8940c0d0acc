"""Decides which files `prune` and `delete` may remove from a run's folder.

The folder may also hold a user's own files, and its tokens may be in use by other runs. So a file counts as the run's
only if its whole path matches a name that Milepost writes. The catch is that a new kind of file must be added to the
patterns here, or it is never deleted.
"""

import itertools
import re
from collections.abc import Container, Iterable
from contextlib import suppress

from ...core.errors import MilepostError
from ...storage.run import layout
from ...storage.run.checkpoints import Manifest
from ...storage.run.ledger import read_entry, read_unchecked_head
from ...storage.run.plan import Plan
from ...storage.run.retention import best_of, retained_in
from ...storage.run.state import Checkpoint, RunState
from ...storage.store import Store, open_store, urls
from ...storage.store.transfers import SMALL_FILES_AT_ONCE, overlapped

Sizes = dict[str, int]
"""File sizes in bytes, by path within the run."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_SHA256 = "[0-9a-f]{64}"
_CHECKPOINT_ID = r"\d{12}-[0-9a-f]{12}"
_PARTIAL_WRITE = r"\.partial/[0-9a-f]{32}"

_TOKEN_FILE = _any_of(
    rf"{layout.DATA}/shards/{_SHA256}\.bin",
    rf"{layout.DATA}/(corpora|datasets)/{_SHA256}\.json",
    rf"{layout.DATA}/tokenizers/(trained-)?{_SHA256}\.json",
    rf"{layout.DATA}/pieces/{_SHA256}/((parts|routes|signatures)/)?{_SHA256}\.(bin|json)",
)
_SHARING_MARK = _any_of(
    rf"{layout.DATA}/leases/(lent|shared|{_SHA256})",
    rf"{layout.DATA}/{_PARTIAL_WRITE}",
)
_RUN_FILE = _any_of(
    rf"{layout.LEDGER}/{layout.ENTRY_NAME.pattern}",
    rf"{layout.HEARTBEATS}/{layout.HEARTBEAT_NAME.pattern}",
    rf"{layout.CHECKPOINTS}/{_CHECKPOINT_ID}/({layout.CHECKPOINT_FILE_NAME.pattern})",
    rf"{layout.METRICS}/{_CHECKPOINT_ID}\.json",
    rf"{layout.ROLLUPS}/{layout.ROLLUP_NAME.pattern}",
    rf"{layout.CONTROL}/({layout.PAUSE_NAME.pattern}|schedule\.json)",
    rf"{layout.ALERTS}/[a-z]+-[\d-]+\.\d+",
    rf"{layout.DATA}/networks/{_SHA256}\.py",
    rf"{layout.DATA}/sources/{_SHA256}\.json",
    rf"{layout.DATA}/tasks/{_SHA256}\.(json|zip)",
    rf"{layout.SCORES}/{_CHECKPOINT_ID}-{_SHA256}\.json",
    rf"{layout.TENSORBOARD}/events\.out\.tfevents\.{_CHECKPOINT_ID}\.(train|validation)",
    r"wandb\.json",
    _PARTIAL_WRITE,
)


def own_files(sizes: Sizes, state: RunState, *, lent: bool = False) -> Sizes:
    """Picks the files that are this run's alone. Tokens that other runs may use are left out."""
    has_leases = any(path.startswith(f"{layout.DATA}/leases/") for path in sizes)  # Runs that share tokens leave these.
    if lent or state.config.data.store or has_leases:
        return run_files(sizes)
    return run_files(sizes) | token_files(sizes)


def run_files(sizes: Sizes) -> Sizes:
    """Picks what a run writes besides its tokens."""
    return {path: size for path, size in sizes.items() if _RUN_FILE.fullmatch(path)}


def token_files(sizes: Sizes) -> Sizes:
    return {path: size for path, size in sizes.items() if _TOKEN_FILE.fullmatch(path)}


def sharing_marks(sizes: Sizes) -> Sizes:
    """Picks the files that other runs leave beside the tokens when their `data.store` points here."""
    return {path: size for path, size in sizes.items() if _SHARING_MARK.fullmatch(path)}


def borrowers(store: Store, own_arms: Container[str] = ()) -> list[str]:
    """Lists the URLs of the nearby runs that use the tokens of this run or sweep.

    It has to search, because a sharing mark does not say which run left it, and format 1 left none. Nearby means in
    the same parent folder, or in the `arms` folder of anything there.
    """
    tokens_url = store.below(layout.DATA).url

    def borrows(other: Store) -> bool:
        try:
            state = read_unchecked_head(other).state
            if not state or not state.config.data.store:
                return False
            return layout.data_store(other, state.config).url == tokens_url
        except MilepostError:
            return False

    nearby = [other for other in _nearby_folders(store) if other.url != store.url and other.url not in own_arms]
    answers = overlapped(borrows, nearby, SMALL_FILES_AT_ONCE)
    return [other.url for other, is_borrower in zip(nearby, answers, strict=True) if is_borrower]


def _nearby_folders(store: Store) -> list[Store]:
    siblings = [store]
    with suppress(MilepostError):  # The run may be a whole bucket, or the only place that we may list.
        parent = open_store(urls.parent(store.url))
        siblings = _subfolders(parent) or [store]
    arms = overlapped(lambda sibling: _subfolders(sibling.below(layout.ARMS)), siblings, SMALL_FILES_AT_ONCE)
    return list(itertools.chain(siblings, *arms))


def _subfolders(store: Store) -> list[Store]:
    try:
        names = store.names()
    except MilepostError:
        return []
    return [store.below(name.removesuffix("/")) for name in names if name.endswith("/")]


def pruned(state: RunState, *, for_export: bool) -> RunState:
    """Returns the state with only the checkpoints that `keep` asks for.

    With `for_export`, only those worth exporting stay: the latest, the best, and the last healthy one if the loss is
    high now.
    """
    kept = retained_in(state)
    state = state.replace(checkpoints=kept, left_histories=(), can_undo=False)
    if not for_export:
        return state
    wanted = [state.latest]
    if state.config.keep.best:
        wanted.append(best_of(kept))
    if state.vitals and state.vitals.stability.is_high:
        wanted.append(state.last_healthy)
    return state.replace(checkpoints=tuple(checkpoint for checkpoint in kept if checkpoint in wanted), reduced=True)


def spare_files(store: Store, files: Sizes, state: RunState, next_slot: int) -> Sizes:
    """Returns those of the run's `files` that `state` does not need."""
    kept = {checkpoint.id for checkpoint in state.checkpoints}
    uploads = {path.split("/")[1] for path in below(files, layout.CHECKPOINTS)}
    spare = []
    for upload in sorted(uploads - kept):
        if not _may_be_committed(store, upload, next_slot):  # Committed metrics outlive their checkpoint.
            spare.append(layout.metrics_path(upload))
        spare += below(files, layout.checkpoint_folder(upload))
    if state.reduced:
        spare += [path for path in below(files, layout.CHECKPOINTS) if "/optimizer-" in path]
    if state.plan and state.checkpoints and token_files(files):
        spare += _spare_tokens(store, files, state, state.plan)
    return {path: files[path] for path in spare if path in files}


def _may_be_committed(store: Store, upload: str, next_slot: int) -> bool:
    slot = layout.slot_of(upload)
    if slot >= next_slot:
        return False
    read = read_entry(store, slot)
    if read is None:  # The entry is damaged, so nobody can tell.
        return True
    return read.entry.checkpoint is not None and read.entry.checkpoint.id == upload


def _spare_tokens(store: Store, files: Sizes, state: RunState, plan: Plan) -> list[str]:
    """Lists the datasets and shards that no plan uses. A run pruned for export needs only its validation shards."""
    from ...data.dataset.manifest import read_manifest  # Imported late, or `milepost status` would wait for NumPy.

    plans = [plan, *_plans_of(store, state.checkpoints)]
    dataset_paths = {segment.dataset for each in plans for segment in each.segments}
    needed = set(dataset_paths)
    for path in dataset_paths:
        dataset = read_manifest(store.below(layout.DATA), path)
        shards = dataset.validation_shards if state.reduced else dataset.shards
        needed.update(shard.path for shard in shards)

    candidates = below(files, f"{layout.DATA}/datasets") + below(files, f"{layout.DATA}/shards")
    if state.reduced:
        candidates += below(files, f"{layout.DATA}/pieces")
    return [path for path in candidates if path.removeprefix(f"{layout.DATA}/") not in needed]


def _plans_of(store: Store, checkpoints: Iterable[Checkpoint]) -> list[Plan]:
    return [store.fetch_record(checkpoint.manifest, Manifest).plan for checkpoint in checkpoints]


def below(paths: Iterable[str], folder: str) -> list[str]:
    return [path for path in paths if path.startswith(f"{folder}/")]
