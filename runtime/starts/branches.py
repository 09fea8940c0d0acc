"""Takes a new run's first checkpoint from another run.

A branch gets a copy of the checkpoint, and of any data that is inside its parent, so that it needs nothing of the
parent afterwards. It goes on as the parent did from that step, but for the settings that the user changes. The catch
is a change that needs the data prepared again. That is made as an amendment once the branch exists, and until then
the branch refuses to train.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ...core.config import Config, Data
from ...core.config.contract import differences, with_contract
from ...core.config.export import places_in
from ...core.config.loading import Settings, merge, nest, require_settings, validate
from ...core.config.recipe import LIMIT_KEYS
from ...core.errors import BadInputError, BusyError, MilepostError
from ...data.corpus.inventory import Corpus, list_sources, survey
from ...data.corpus.parts import select_some
from ...data.dataset.manifest import read_manifest
from ...data.dataset.pieces import Pieces
from ...model.training.schedule import lr_multiplier
from ...monitoring.status import Status, status_of
from ...storage.run import history, layout
from ...storage.run.checkpoints import Reference, SavedState, copy_checkpoint
from ...storage.run.ledger import read_head
from ...storage.run.plan import Plan
from ...storage.run.state import Origin, RunState
from ...storage.stages import as_one_run
from ...storage.store import Store, digest_of, open_store
from ...storage.store.transfers import overlapped
from ...storage.sweeps import uses_tokens_of_its_sweep
from ..checkpoint_reader import OpenedCheckpoint, open_checkpoint
from ..setup.amendments import require_steps_left
from ..setup.checks import require_no_checkpoint
from ..setup.effects import effects_of
from ..setup.exports import note_own_targets
from ..setup.planning import planned, upgraded
from ..setup.request import Request, RunPipeline
from ..setup.retiming import Terms, retimed
from ..setup.shortening import require_usable
from ..setup.target import anchored, run_of
from .first_checkpoint import FirstCheckpoint, start_run

log = logging.getLogger(__name__)

# A change to these keys of `data` needs the data prepared again. The schedule names sources, so it goes with them.
_CORPUS_KEYS = ("train", "weight_schedule", "validation", "deduplicate", "decontaminate", "packing")
# So does a change to these keys of `train`, if the documents are packed into rows of a fixed length.
_KEYS_OF_WHOLE_ROWS = ("seq_len", "seq_len_schedule", "batch_tokens")
# A share of the peak learning rate that is this small is zero but for rounding.
_ZERO_RATE = 1e-12


def start_branch(
    checkpoint: str, new_run: str, overrides: Mapping[str, Any], anneal: int | None, run_pipeline: RunPipeline
) -> Status:
    source = _Branch(checkpoint, new_run, overrides, anneal, run_pipeline)
    head, state = start_run(source.store, source)
    return status_of(source.store, head, state)


class _Branch:
    """The `Source` of a branch."""

    def __init__(
        self, checkpoint: str, new_run: str, overrides: Mapping[str, Any], anneal: int | None, run_pipeline: RunPipeline
    ) -> None:
        self._checkpoint = checkpoint
        self._reference = Reference.parse(checkpoint)
        self._reference.require_resumable()
        self.store = open_store(new_run)
        self._given = anchored(nest(overrides), None)
        require_settings(self._given)
        self._data_changes: Settings | None = None
        self._anneal = anneal
        self._run_pipeline = run_pipeline
        arguments = [run_of(self._reference.run).url, self._reference.which, self._given, anneal]
        self._command_sha256 = digest_of(json.loads(json.dumps(arguments, default=str)))

    def is_origin(self, origin: Origin) -> bool:
        return origin.command_sha256 == self._command_sha256

    def confirm_done(self, state: RunState) -> None:
        """The parent may have been rolled back since, and have trained that step anew. It may also be gone."""
        parent = None
        with suppress(MilepostError):
            parent = read_head(as_one_run(run_of(self._reference.run))).state
        if parent:
            for kept in parent.checkpoints:
                if str(kept.step) == self._reference.which and kept.weights_sha256 != state.origins[0].sha256:
                    require_no_checkpoint(state)
        log.info("This branch is made already.")

    @contextmanager
    def first_checkpoint(self, existing: RunState | None) -> Iterator[FirstCheckpoint]:
        with open_checkpoint(self._checkpoint, run_of) as parent:
            _require_branchable(parent, self.store)
            before = _terms_after(parent)
            state = self._first_state(parent, before)
            step = parent.manifest.step
            is_committed = existing is not None and _is_branch_of_format_2(existing, state, step)
            if not is_committed:
                _announce_changes(parent, before, state)
            upload = partial(_copy_parent, parent, self.store, state)
            yield FirstCheckpoint(state, step, parent.manifest.machine, upload, is_committed)

    def prepare_own_data(self, state: RunState) -> None:
        if self._data_changes is None:  # An earlier command has committed the checkpoint.
            assert state.plan
            dataset = read_manifest(layout.data_store(self.store, state.config), state.plan.manifest)
            _, self._data_changes = _split_off_data_changes(self._given, has_whole_rows=bool(dataset.rows))
        if not (any(self._data_changes.values()) or (state.plan and state.plan.dataset.samples)):
            return
        request = Request(target=self.store.url, overrides=self._data_changes, purpose="prepare", amend=True)
        if self._run_pipeline(request).cut_short:
            raise BusyError(
                f"{self.store.url} was stopped before it had its own data.", "Run the same command to go on."
            )

    def _first_state(self, parent: OpenedCheckpoint, before: Terms) -> RunState:
        """Applies the changes that need no new data. It checks the others too, so that a bad one creates no run."""
        step = parent.manifest.step
        dataset = read_manifest(parent.data, before.plan.manifest)
        changes, data_changes = _split_off_data_changes(self._given, has_whole_rows=bool(dataset.rows))
        self._data_changes = data_changes
        changes = merge(changes, _annealing(before, step, self._anneal))
        changes.setdefault("export", None)  # The parent's targets are for the parent's model.
        changes = merge({"train": dict.fromkeys(LIMIT_KEYS)}, changes)  # So are its deadline and its money.
        note_own_targets(self.store.url, places_in(changes["export"]))
        config = _changed(before.config, changes, self.store.url, parent.store.url)
        require_usable(config.train.limits, config, known=[])
        _check_corpus(config, data_changes["data"])
        _changed(config, {"train": data_changes["train"]}, self.store.url, parent.store.url)

        after = Terms(*planned(config, before.plan.replace(shortening=None), step, before.plan.manifest, dataset))
        require_steps_left(before, after, step, dataset)
        plan = retimed(before, after, step)
        origin = Origin(
            kind="branch",
            source=parent.store.url,
            step=parent.checkpoint.step,
            sha256=parent.checkpoint.weights_sha256,
            notes=tuple(str(change) for change in differences(before.config, after.config)),
            command_sha256=self._command_sha256,
        )
        return RunState(
            config=after.config,
            plan=plan,
            origins=(origin, *parent.run.origins),
            vitals=parent.manifest.vitals,
            awaits_its_data=any(data_changes.values()) or bool(plan.dataset.samples),  # It may need more parts.
        )


def _require_branchable(parent: OpenedCheckpoint, store: Store) -> None:
    parent.run.require_trainable(parent.store.url)
    if parent.run.has_unfinished_start:
        raise parent.run.unfinished_start(parent.store.url)
    if f"{store.url}/".startswith(f"{parent.store.url}/"):
        raise BadInputError(f"{store.url} is inside its parent.", "Give the branch a place of its own.")


def _is_branch_of_format_2(existing: RunState, wanted: RunState, step: int) -> bool:
    """Format 2 did not record the command, so its branches are known by the rest of their origin.

    Such a branch can get its own data until it has trained.
    """
    origin = wanted.origins[0].replace(command_sha256=None)
    if not existing.checkpoints or existing.origins[:1] != (origin,):
        return False
    return existing.step == step or not wanted.awaits_its_data


def _announce_changes(parent: OpenedCheckpoint, before: Terms, state: RunState) -> None:
    changes = state.origins[0].notes
    if not changes:
        return
    step = parent.manifest.step
    # The effects are worked out for the parent, since the advice on where to branch from names its checkpoints.
    config = state.config.model_copy(update={"run": parent.store.url})
    effects = effects_of(before, parent.run.replace(config=config, plan=state.plan), step)
    log.warning("Branching after step %d: %s%s", step, "; ".join(changes), "".join(f"\n  {it}" for it in effects))


def _split_off_data_changes(given: Settings, *, has_whole_rows: bool) -> tuple[Settings, Settings]:
    """Returns the settings that apply at once, and those that need the data prepared again."""
    keys_by_section = {"data": _CORPUS_KEYS, "train": _KEYS_OF_WHOLE_ROWS if has_whole_rows else ()}
    at_once = dict(given)
    later: Settings = {"data": {}, "train": {}}
    for section, keys in keys_by_section.items():
        settings = given.get(section)
        if isinstance(settings, dict):
            at_once[section] = {key: value for key, value in settings.items() if key not in keys}
            later[section] = {key: settings[key] for key in keys if key in settings}
    return at_once, later


def _terms_after(opened: OpenedCheckpoint) -> Terms:
    """Returns the config and plan that the parent went on with from there, and every batch that it skipped since."""
    state = history.state_after(opened.store, opened.head, opened.checkpoint)
    if not state:
        state = RunState(config=opened.manifest.config, plan=opened.manifest.plan)
    plan = upgraded(state, opened.data).plan
    present = upgraded(opened.run, opened.data).plan
    assert plan
    assert present
    skips = tuple(dict.fromkeys((*plan.skips, *present.skips)))
    return Terms(with_contract(opened.run.config, state.config), plan.replace(skips=skips))


def _annealing(before: Terms, step: int, steps: int | None) -> Settings:
    """Returns the settings that end the run `steps` after `step`, with the learning rate falling until then."""
    if steps is None:
        return {}
    if steps < 1:
        raise BadInputError(f"Cannot anneal in {steps} steps.", "Give a positive number.")
    now = lr_multiplier(before.config.train.schedule, step + 1, before.plan.total_steps, before.plan.timeline)
    if now < _ZERO_RATE:
        raise BadInputError(
            f"At step {step} the learning rate has already fallen to zero, so annealing would change nothing.",
            "Name an earlier checkpoint, as in RUN@STEP, or train for longer with --set train.steps=N and no --anneal.",
        )
    anneal = {"after_step": step, "from_ratio": now}
    return {"train": {"steps": step + steps, "schedule": {"anneal": anneal}}}


def _changed(stored: Config, given: Settings, run: str, parent: str) -> Config:
    """Returns the config of the branch at `run`. Refuses a change that the checkpoint could not go on with."""
    fixed: list[str] = [key for key in ("run", "tokenizer", "init_from") if key in given]
    if "store" in given.get("data", {}):
        fixed.append("data.store")
    if fixed:
        raise _cannot_change(fixed)
    settings: Settings = merge(stored.model_dump(mode="json"), given, resolved=True) | {"run": run}
    if f"{stored.data.store}/".startswith(f"{parent}/") or uses_tokens_of_its_sweep(open_store(parent), stored):
        settings["data"]["store"] = None  # Those tokens would be deleted with the parent, so the branch gets a copy.
    config = validate(settings, "The branch's config")
    fixed = [change.key for change in differences(stored, config) if not change.amendable]
    if fixed:
        raise _cannot_change(fixed)
    return config


def _cannot_change(keys: list[str]) -> BadInputError:
    return BadInputError(f"A branch cannot change {', '.join(keys)}.", "Start a new run with `init_from` instead.")


def _check_corpus(config: Config, new_corpus: Settings) -> None:
    """Refuses new sources that cannot be read. The parent's own need not be here, since their tokens are copied."""
    if not new_corpus:
        return
    data = validate(merge(config.model_dump(mode="json"), {"data": new_corpus}), "--set").data
    known = {source.path for part in config.data.all_parts for source in part}
    added = [source for part in data.all_parts for source in part if source.path not in known]
    if added:
        unweighted = tuple(source.model_copy(update={"weight": None}) for source in added)
        survey(list_sources(Data(train=unweighted)), choose=select_some)


def _copy_parent(parent: OpenedCheckpoint, store: Store, state: RunState, checkpoint_id: str) -> SavedState:
    assert state.plan
    # The checkpoint is copied first, since a parent that is training may soon prune it.
    saved = copy_checkpoint(parent.store, parent.manifest.saved, store, checkpoint_id)
    if not state.config.data.store:
        _copy_data(parent.data, state.plan, layout.data_store(store, state.config))
    for file in state.plan.own_files:
        store.copy(parent.store, file, file.path)
    return saved


def _copy_data(source: Store, plan: Plan, target: Store) -> None:
    datasets = {segment.dataset: read_manifest(source, segment.dataset) for segment in plan.segments}
    files = [plan.corpus]
    if plan.tokenizer:
        files.append(plan.tokenizer)
    for dataset in datasets.values():
        files += dataset.shards
    for _ in overlapped(lambda file: target.copy(source, file, file.path), files, at_once=4):
        pass
    for path, dataset in datasets.items():
        target.publish(path, dataset)

    # With the tokens of each input file, the branch can change its mixture on a machine that lacks the corpus.
    corpus = source.fetch_record(plan.corpus, Corpus)
    input_files = corpus.files
    for part in (*corpus.retired, *corpus.earlier_validation.values()):
        input_files += part
    Pieces(source, plan.tokenizer_sha256).refresh().copy_to(target, input_files)
