"""Which of the files in a run's folder are the run's own, and which of those it can do without."""

import itertools
import re
from collections.abc import Container, Iterable
from contextlib import suppress

from ...core.errors import MilepostError
from ..store import Store, open_store, urls
from ..store.transfers import overlapped
from . import layout
from .checkpoints import Manifest
from .ledger import raw_head, read_entry
from .retention import best_of, retained_in
from .state import Checkpoint, Plan, RunState

Sizes = dict[str, int]

_SHA256, _UPLOAD = "[0-9a-f]{64}", r"\d{12}-[0-9a-f]{12}"
_TOKENS = re.compile(
    rf"{layout.DATA}/(shards/{_SHA256}\.bin|(corpora|datasets)/{_SHA256}\.json|tokenizers/(trained-)?{_SHA256}\.json"
    rf"|pieces/{_SHA256}/((parts|routes)/)?{_SHA256}\.(bin|json))"
)
_MARKS = re.compile(rf"{layout.DATA}/(leases/(lent|shared|{_SHA256})|\.partial/[0-9a-f]{{32}})")
_OTHERS = re.compile(
    rf"{layout.LEDGER}/{layout.ENTRY_NAME.pattern}|{layout.HEARTBEATS}/{layout.HEARTBEAT_NAME.pattern}"
    rf"|{layout.CHECKPOINTS}/{_UPLOAD}/({layout.CHECKPOINT_FILE_NAME.pattern})|{layout.METRICS}/{_UPLOAD}\.json"
    rf"|{layout.CONTROL}/({layout.PAUSE_NAME.pattern}|schedule\.json)|{layout.ALERTS}/[a-z]+-[\d-]+\.\d+"
    rf"|{layout.DATA}/(networks/{_SHA256}\.py|sources/{_SHA256}\.json|tasks/{_SHA256}\.(json|zip))"
    rf"|{layout.SCORES}/{_UPLOAD}-{_SHA256}\.json|\.partial/[0-9a-f]{{32}}"
    rf"|{layout.TENSORBOARD}/events\.out\.tfevents\.{_UPLOAD}\.(train|validation)|wandb\.json"
)


def own_files(sizes: Sizes, state: RunState, *, lent: bool = False) -> Sizes:
    """Leaves out what Milepost did not write, and tokens that other runs may use. Leases mark those."""
    if lent or state.config.data.store or any(path.startswith(f"{layout.DATA}/leases/") for path in sizes):
        return run_files(sizes)
    return run_files(sizes) | token_files(sizes)


def run_files(sizes: Sizes) -> Sizes:
    """Picks what a run writes besides its tokens."""
    return {path: size for path, size in sizes.items() if _OTHERS.fullmatch(path)}


def token_files(sizes: Sizes) -> Sizes:
    return {path: size for path, size in sizes.items() if _TOKENS.fullmatch(path)}


def sharing_marks(sizes: Sizes) -> Sizes:
    """Picks what runs leave among tokens that they name as their `data.store`."""
    return {path: size for path, size in sizes.items() if _MARKS.fullmatch(path)}


def borrowers(store: Store, own_arms: Container[str] = ()) -> list[str]:
    """Lists the runs nearby that use the tokens of this run or sweep. A mark names nobody, and format 1 left none.

    Nearby means in the same parent folder, or in the `arms` folder of anything there.
    """
    tokens = store.below(layout.DATA).url

    def borrows(other: Store) -> bool:
        with suppress(MilepostError):
            state = raw_head(other).state
            return bool(state and state.config.data.store and layout.data_store(other, state.config).url == tokens)
        return False

    beside = [store]
    with suppress(MilepostError):  # The run may be a whole bucket, or all that we may list.
        beside = _folders_in(open_store(urls.parent(store.url))) or beside
    arms = overlapped(lambda folder: _folders_in(folder.below(layout.ARMS)), beside, at_once=8)
    nearby = [it for it in itertools.chain(beside, *arms) if it.url != store.url and it.url not in own_arms]
    return [it.url for it, does in zip(nearby, overlapped(borrows, nearby, at_once=8), strict=True) if does]


def _folders_in(store: Store) -> list[Store]:
    with suppress(MilepostError):
        return [store.below(name[:-1]) for name in store.names() if name.endswith("/")]
    return []


def pruned(state: RunState, *, for_export: bool) -> RunState:
    """Returns the state with only the checkpoints that its `keep` asks for, or that are worth exporting."""
    kept = retained_in(state)
    state = state.replace(checkpoints=kept, left_histories=(), can_undo=False)
    if not for_export:
        return state
    wanted = [state.latest, best_of(kept) if state.config.keep.best else None]
    if state.vitals and state.vitals.stability.is_high:
        wanted.append(state.last_healthy)
    return state.replace(checkpoints=tuple(each for each in kept if each in wanted), reduced=True)


def spare_files(store: Store, files: Sizes, state: RunState, next_slot: int) -> Sizes:
    """Returns those of the run's `files` that `state` does not need."""
    kept, spare = {checkpoint.id for checkpoint in state.checkpoints}, list[str]()
    uploads = {path.split("/")[1] for path in files if path.startswith(f"{layout.CHECKPOINTS}/")}
    for upload in sorted(uploads - kept):
        read = read_entry(store, slot) if (slot := layout.slot_of(upload)) < next_slot else None
        committed = read.entry.checkpoint and read.entry.checkpoint.id == upload if read else slot < next_slot
        spare += [layout.metrics_path(upload)] * (not committed) + _below(files, layout.checkpoint_folder(upload))
    if state.reduced:
        spare += [path for path in _below(files, layout.CHECKPOINTS) if "/optimizer-" in path]
    if state.plan and state.checkpoints and any(map(_TOKENS.fullmatch, files)):
        spare += _spare_tokens(store, files, state, state.plan)
    return {path: files[path] for path in spare if path in files}


def _spare_tokens(store: Store, files: Sizes, state: RunState, plan: Plan) -> list[str]:
    """A dataset that was prepared and never trained on is spare. A reduced run needs only its validation text."""
    from ..dataset.manifest import read_manifest  # `milepost status` would wait for NumPy.

    data, plans = store.below(layout.DATA), [plan, *_plans_of(store, state.checkpoints)]
    paths = {segment.dataset for each in plans for segment in each.segments}
    needed = set(paths)
    for dataset in (read_manifest(data, path) for path in paths):
        needed |= {shard.path for shard in (dataset.validation_shards if state.reduced else dataset.shards)}
    folders = ("datasets", "shards", *["pieces"] * state.reduced)
    found = [path for folder in folders for path in _below(files, f"{layout.DATA}/{folder}")]
    return [path for path in found if path.removeprefix(f"{layout.DATA}/") not in needed]


def _plans_of(store: Store, checkpoints: Iterable[Checkpoint]) -> list[Plan]:
    return [store.fetch_record(checkpoint.manifest, Manifest).plan for checkpoint in checkpoints]


def _below(files: Sizes, folder: str) -> list[str]:
    return [path for path in files if path.startswith(f"{folder}/")]
