"""Finds damage in a run, by reading every file that it needs and checking its hash.

It takes no claim and writes nothing, so the run may be training meanwhile. The catch is that such a run deletes old
checkpoints, so a missing file counts as damage only if the ledger still lists its checkpoint afterwards.
"""

from collections.abc import Iterator

from pydantic import Field

from ..core.errors import DamagedError
from ..core.records import Record
from ..storage.run import history, layout, ledger
from ..storage.run.checkpoints import Manifest
from ..storage.run.plan import Plan
from ..storage.run.state import Checkpoint, RunState
from ..storage.stages import Stages, read_stage_runs, staleness
from ..storage.store import Store, StoredFile
from ..storage.store.transfers import overlapped


class Verification(Record):
    files: int
    bytes: int
    damaged: list[str]
    """A line for each file that is missing or fails its hash."""
    intact_steps: list[int]
    """Training can resume from the checkpoints of these steps. With stages, they are the last stage's."""
    intact_steps_by_stage: dict[str, list[int]] = Field(default_factory=dict)


class _Audit:
    """Counts the files that are checked, and collects what is wrong with them."""

    def __init__(self) -> None:
        self.files = 0
        self.bytes = 0
        self.damaged: list[str] = []

    def check(self, store: Store, files: list[StoredFile]) -> None:
        def problem(file: StoredFile) -> str | None:
            try:
                store.fetch(file)
            except DamagedError as error:
                return error.cause
            return None

        self.damaged += [cause for cause in overlapped(problem, files, at_once=4) if cause]
        self.files += len(files)
        self.bytes += sum(file.size for file in files)


def verify_run(store: Store) -> Verification:
    audit = _Audit()
    head, state = ledger.open_run(store)
    store.retry_seconds = state.config.chunk.outage_minutes * 60
    try:
        chunks = history.lineage(store, head, _checked_entries(store, head, audit))
    except DamagedError:
        chunks = list(state.checkpoints)  # The audit has the damaged entries already.
    audit.check(store, [chunk.metrics for chunk in chunks])
    audit.check(store, [recovery.metrics for recovery in state.recoveries])
    intact = [checkpoint.step for checkpoint in state.checkpoints if _check_checkpoint(store, state, checkpoint, audit)]
    if state.plan:
        audit.check(store, state.plan.own_files)
        _check_data(layout.data_store(store, state.config), state.plan, audit, reduced=state.reduced)
    return Verification(files=audit.files, bytes=audit.bytes, damaged=audit.damaged, intact_steps=intact)


def verify_stages(store: Store, definition: Stages) -> Verification:
    """Also checks that each stage began from the weights that its source has."""
    runs = read_stage_runs(store, definition.stages)
    found = {name: verify_run(run.store) for name, run in runs.items() if run.state}
    damaged = [line for stage in found.values() for line in stage.damaged]
    if stale := staleness(store, runs):
        damaged.append(f"{stale.cause} {stale.remedy}")
    by_stage = {name: stage.intact_steps for name, stage in found.items()}
    return Verification(
        files=1 + sum(stage.files for stage in found.values()),  # The definition has passed its hash too.
        bytes=sum(stage.bytes for stage in found.values()),
        damaged=damaged,
        intact_steps=by_stage.get(definition.stages[-1].name, []),
        intact_steps_by_stage=by_stage,
    )


def _checked_entries(store: Store, head: ledger.Head, audit: _Audit) -> Iterator[ledger.Read | None]:
    """Yields the entries of the ledger, and notes each that is damaged or does not follow the one before."""
    hashes: dict[int | None, str] = {}
    for slot, read in enumerate(ledger.entries(store, head)):
        audit.files += 1
        url = f"{store.url}/{layout.entry_path(slot)}"
        if read is None:
            audit.damaged.append(f"{url} is damaged: it fails its own hash.")
        else:
            hashes[slot] = read.sha256
            if hashes.get(read.entry.previous_slot, read.entry.previous_sha256) != read.entry.previous_sha256:
                audit.damaged.append(f"{url} follows another entry than the one before it: two histories are mixed.")
        yield read


def _check_checkpoint(store: Store, state: RunState, checkpoint: Checkpoint, audit: _Audit) -> bool:
    """Returns whether the checkpoint is intact."""
    own = _Audit()
    try:
        saved = store.fetch_record(checkpoint.manifest, Manifest).saved
        own.check(store, list(saved.files_to_export if state.reduced else saved.files))
    except DamagedError as error:
        own.damaged.append(error.cause)
    # A live run may have pruned it meanwhile, which is no damage.
    if own.damaged and checkpoint.id not in {kept.id for kept in ledger.open_run(store)[1].checkpoints}:
        return False
    audit.files += own.files + 1  # The one more is its manifest.
    audit.bytes += own.bytes
    audit.damaged += own.damaged
    return not own.damaged


def _check_data(data: Store, plan: Plan, audit: _Audit, *, reduced: bool) -> None:
    from ..data.dataset.manifest import read_manifest

    audit.check(data, [plan.corpus, plan.tokenizer] if plan.tokenizer else [plan.corpus])
    for path in dict.fromkeys(segment.dataset for segment in plan.segments):
        try:
            dataset = read_manifest(data, path)
            audit.check(data, dataset.validation_shards if reduced else dataset.shards)
        except DamagedError as error:
            audit.damaged.append(error.cause)
