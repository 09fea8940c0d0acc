"""Starts a new run from a checkpoint of another."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..core.config import Config, Data
from ..core.config.contract import differences, with_contract
from ..core.config.loading import merge, nest, require_settings, validate
from ..core.errors import BadInputError, BusyError, MilepostError
from ..monitoring.events import Subscriber
from ..monitoring.status import Status
from ..runtime.checkpoint_reader import OpenedCheckpoint, open_checkpoint
from ..runtime.setup.target import anchored, run_of
from ..storage.run import history, layout
from ..storage.run.checkpoints import Reference, SavedState, copy_checkpoint
from ..storage.run.ledger import read_head
from ..storage.run.state import Origin, Plan, RunState
from ..storage.store import Store, digest_of, open_store
from ..storage.store.transfers import overlapped
from ..storage.sweeps import uses_tokens_of_its_sweep
from .training import Path, prepare

if TYPE_CHECKING:
    from ..runtime.setup.retiming import Terms

log = logging.getLogger(__name__)

# A change to these needs the data prepared again, so it is made as an amendment once the branch exists.
_CORPUS_KEYS = ("train", "validation", "deduplicate", "packing")
_KEYS_OF_WHOLE_ROWS = ("seq_len", "seq_len_schedule", "batch_tokens")


def branch(
    checkpoint: Path,
    new_run: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    anneal: int | None = None,
    subscribers: Sequence[Subscriber] = (),
) -> Status:
    """Copies the checkpoint, and any data that is inside its run, so that the branch needs nothing of its parent.

    `anneal` ends the branch after that many steps, over which the rate falls in a straight line to its floor.
    The same call again finishes a branch that was cut short, and leaves a finished one alone.
    """
    from ..runtime.session.claim import finish_start

    reference = Reference.parse(os.fspath(checkpoint))
    reference.require_resumable()
    store = open_store(os.fspath(new_run))
    given = anchored(nest(overrides or {}), None)
    require_settings(given)
    arguments = json.dumps([run_of(reference.run).url, reference.which, given, anneal], default=str)
    command = digest_of(json.loads(arguments))

    made = read_head(store).state
    if made and made.checkpoints and made.origins and made.origins[0].command_sha256 == command:
        if not made.awaits_its_data:
            _require_same_weights(reference, made)
            log.info("This branch is made already.")
            return finish_start(store)
        data_changes = _data_changes(given, layout.data_store(store, made.config), made.plan)
    else:
        data_changes = _copy_parent(os.fspath(checkpoint), store, made, given, anneal, command)

    if any(data_changes.values()):
        outcome = prepare(store.url, data_changes, amend=True, subscribers=subscribers)
        if outcome.cut_short:
            raise BusyError(f"{store.url} was stopped before it had its own data.", "Run the same command to go on.")
    return finish_start(store)


def _require_same_weights(reference: Reference, made: RunState) -> None:
    """The parent may have been rolled back since, and have trained that step anew. It may also be gone."""
    from ..runtime.setup.checks import require_no_checkpoint

    parent = None
    with suppress(MilepostError):
        parent = read_head(run_of(reference.run)).state
    for kept in parent.checkpoints if parent else ():
        if str(kept.step) == reference.which and kept.weights_sha256 != made.origins[0].sha256:
            require_no_checkpoint(made)


def _data_changes(given: dict[str, Any], data: Store, plan: Plan | None) -> dict[str, dict[str, Any]]:
    """Takes the settings that need the data prepared again out of `given`."""
    from ..data.dataset.manifest import read_manifest

    assert plan
    has_whole_rows = read_manifest(data, plan.manifest).rows
    return {
        "data": _taken(given, "data", _CORPUS_KEYS),
        "train": _taken(given, "train", _KEYS_OF_WHOLE_ROWS if has_whole_rows else ()),
    }


def _copy_parent(
    checkpoint: str, store: Store, made: RunState | None, given: dict[str, Any], anneal: int | None, command: str
) -> dict[str, dict[str, Any]]:
    """Commits the branch's first checkpoint. Returns the changes of data that are still to be made."""
    from ..data.dataset.manifest import read_manifest
    from ..runtime.session.claim import commit_initial_checkpoint
    from ..runtime.setup.amendments import require_steps_left
    from ..runtime.setup.effects import effects_of
    from ..runtime.setup.planning import planned
    from ..runtime.setup.retiming import Terms, retimed

    with open_checkpoint(checkpoint, run_of) as opened:
        _, parent, _, parent_state, chosen, manifest = opened
        parent_state.require_trainable(parent.url)
        if parent_state.has_unfinished_start:
            raise parent_state.unfinished_start(parent.url)
        if f"{store.url}/".startswith(f"{parent.url}/"):
            raise BadInputError(f"{store.url} is inside its parent.", "Give the branch a place of its own.")
        data, step, before = opened.data, manifest.step, _terms_after(opened)
        stored, dataset = before.config, read_manifest(data, before.plan.manifest)
        data_changes = _data_changes(given, data, before.plan)
        config = _changed(stored, merge(given, _annealing(before, step, anneal)), store.url, parent.url)
        _check_corpus(config, data_changes["data"])
        _changed(config, {"train": data_changes["train"]}, store.url, parent.url)
        after = Terms(*planned(config, before.plan, step, before.plan.manifest, dataset))
        require_steps_left(before, after, step, dataset)
        config, plan = after.config, retimed(before, after, step)

        def upload(checkpoint_id: str) -> SavedState:
            saved = copy_checkpoint(parent, manifest.saved, store, checkpoint_id)  # first, before it is pruned
            if not config.data.store:
                _copy_data(data, plan, layout.data_store(store, config))
            for file in plan.own_files:
                store.copy(parent, file, file.path)
            return saved

        notes = tuple(map(str, differences(stored, config)))
        origin = Origin(
            kind="branch",
            source=parent.url,
            step=chosen.step,
            sha256=chosen.weights_sha256,
            notes=notes,
            command_sha256=command,
        )
        # Format 2 did not record the command. Such a branch can get its data until it has trained.
        is_made = made and made.checkpoints and made.origins[:1] == (origin.replace(command_sha256=None),)
        if made and is_made and (made.step == step or not any(data_changes.values())):
            return data_changes
        state = RunState(
            config=config,
            plan=plan,
            origins=(origin, *parent_state.origins),
            vitals=manifest.vitals,
            awaits_its_data=any(data_changes.values()),
        )
        if notes:
            # The advice on where to branch from names the parent's checkpoints.
            effects = effects_of(
                before, parent_state.replace(config=config.model_copy(update={"run": parent.url}), plan=plan), step
            )
            log.warning("Branching after step %d: %s%s", step, "; ".join(notes), "".join(f"\n  {it}" for it in effects))
        commit_initial_checkpoint(store, state, step, manifest.machine, upload)
    return data_changes


def _taken(given: dict[str, Any], section: str, keys: tuple[str, ...]) -> dict[str, Any]:
    settings = given[section] if isinstance(given.get(section), dict) else {}
    return {key: settings.pop(key) for key in keys if key in settings}


def _terms_after(opened: OpenedCheckpoint) -> "Terms":
    """Returns what the parent went on under from there, with every batch that it has skipped since."""
    from ..runtime.setup.planning import upgraded
    from ..runtime.setup.retiming import Terms

    _, parent, head, run, checkpoint, manifest = opened
    state = history.state_after(parent, head, checkpoint) or RunState(config=manifest.config, plan=manifest.plan)
    plan, present = upgraded(state, opened.data).plan, upgraded(run, opened.data).plan
    assert plan
    assert present
    skips = tuple(dict.fromkeys((*plan.skips, *present.skips)))
    return Terms(with_contract(run.config, state.config), plan.replace(skips=skips))


def _annealing(before: "Terms", step: int, steps: int | None) -> dict[str, Any]:
    from ..model.training.schedule import lr_multiplier

    if steps is None:
        return {}
    if steps < 1:
        raise BadInputError(f"Cannot anneal in {steps} steps.", "Give a positive number.")
    now = lr_multiplier(before.config.train.schedule, step + 1, before.plan.total_steps, before.plan.timeline)
    if now < 1e-12:
        raise BadInputError(
            f"At step {step} the learning rate has already fallen to zero, so annealing would change nothing.",
            "Name an earlier checkpoint, as in RUN@STEP, or train for longer with --set train.steps=N and no --anneal.",
        )
    anneal = {"after_step": step, "from_ratio": now}
    return {"train": {"steps": step + steps, "schedule": {"anneal": anneal}}}


def _changed(stored: Config, given: dict[str, Any], run: str, parent: str) -> Config:
    if fixed := [key for key in ("run", "tokenizer", "init_from") if key in given] + ["data.store"] * (
        "store" in given.get("data", {})
    ):
        raise _cannot_change(fixed)
    settings: dict[str, Any] = merge(stored.model_dump(mode="json"), given, resolved=True) | {"run": run}
    if f"{stored.data.store}/".startswith(f"{parent}/") or uses_tokens_of_its_sweep(open_store(parent), stored):
        settings["data"]["store"] = None
    config = validate(settings, "The branch's config")
    if fixed := [change.key for change in differences(stored, config) if not change.amendable]:
        raise _cannot_change(fixed)
    return config


def _cannot_change(keys: list[str]) -> BadInputError:
    return BadInputError(f"A branch cannot change {', '.join(keys)}.", "Start a new run with `init_from` instead.")


def _check_corpus(config: Config, new_corpus: dict[str, Any]) -> None:
    """The parent's own sources need not be here, since their tokens are copied."""
    from ..data.corpus.inventory import list_sources, survey

    if new_corpus:
        data = validate(merge(config.model_dump(mode="json"), {"data": new_corpus}), "--set").data
        known = {source.path for part in config.data.all_parts for source in part}
        if new := [source for part in data.all_parts for source in part if source.path not in known]:
            survey(list_sources(Data(train=tuple(source.model_copy(update={"weight": None}) for source in new))))


def _copy_data(source: Store, plan: Plan, target: Store) -> None:
    from ..data.corpus.inventory import Corpus
    from ..data.dataset.manifest import read_manifest
    from ..data.dataset.pieces import Pieces

    files = [plan.corpus, *filter(None, [plan.tokenizer])]
    datasets = {segment.dataset: read_manifest(source, segment.dataset) for segment in plan.segments}
    files += [shard for dataset in datasets.values() for shard in dataset.shards]
    for _ in overlapped(lambda file: target.copy(source, file, file.path), files, at_once=4):
        pass
    for path, dataset in datasets.items():
        target.publish(path, dataset)
    # With the pieces, the branch can change its mixture on a machine that lacks the corpus.
    corpus = source.fetch_record(plan.corpus, Corpus)
    all_files = sum((*corpus.retired, *corpus.earlier_validation.values()), corpus.files)
    Pieces(source, plan.tokenizer_sha256).refresh().copy_to(target, all_files)
