"""Starts a new run from a checkpoint of another."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.config import Config, Data
from ..core.config.contract import differences, with_contract
from ..core.config.loading import merge, nest, require_settings, validate
from ..core.errors import BadInputError
from ..storage.run import history, layout
from ..storage.run.checkpoints import Saved, copy_checkpoint
from ..storage.run.reader import OpenedCheckpoint, open_checkpoint
from ..storage.run.references import Reference
from ..storage.run.state import Origin, Plan, RunState
from ..storage.run.status import Status
from ..storage.store import Store, open_store
from ..storage.store.transfers import overlapped
from ..tasks.setup.target import anchored, run_of
from ..tasks.tracking.events import Subscriber
from .training import Path, prepare

if TYPE_CHECKING:
    from ..tasks.setup.retiming import Terms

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
    """
    from ..storage.dataset.manifest import read_manifest
    from ..tasks.session.claim import commit_initial_checkpoint
    from ..tasks.setup.amending import require_steps_left
    from ..tasks.setup.effects import effects_of
    from ..tasks.setup.planning import planned
    from ..tasks.setup.retiming import Terms, retimed

    Reference.parse(os.fspath(checkpoint)).require_resumable()
    store = open_store(os.fspath(new_run))
    given = anchored(nest(overrides or {}), None)
    require_settings(given)
    new_corpus = _taken(given, "data", _CORPUS_KEYS)

    with open_checkpoint(os.fspath(checkpoint), run_of) as opened:
        _, parent, _, parent_state, chosen, manifest = opened
        parent_state.require_trainable(parent.url)
        if f"{store.url}/".startswith(f"{parent.url}/"):
            raise BadInputError(f"{store.url} is inside its parent.", "Give the branch a place of its own.")
        data, step, before = opened.data, manifest.step, _terms_after(opened)
        stored, dataset = before.config, read_manifest(data, before.plan.manifest)
        new_rows = _taken(given, "train", _KEYS_OF_WHOLE_ROWS if dataset.rows else ())
        config = _changed(stored, merge(given, _annealing(before, step, anneal)), store.url, parent.url)
        _check_corpus(config, new_corpus)
        _changed(config, {"train": new_rows}, store.url, parent.url)
        after = Terms(*planned(config, before.plan, step, before.plan.manifest, dataset))
        require_steps_left(before, after, step, dataset)
        config, plan = after.config, retimed(before, after, step)

        def upload(checkpoint_id: str) -> Saved:
            saved = copy_checkpoint(parent, manifest.saved, store, checkpoint_id)  # first, before it is pruned
            if not config.data.store:
                _copy_data(data, plan, layout.data_store(store, config))
            for file in plan.own_files:
                store.copy(parent, file, file.path)
            return saved

        notes = tuple(map(str, differences(stored, config)))
        origin = Origin(kind="branch", source=parent.url, step=chosen.step, sha256=chosen.weights_sha256, notes=notes)
        state = RunState(config=config, plan=plan, origins=(origin, *parent_state.origins), vitals=manifest.vitals)
        if notes:
            # The advice on where to branch from names the parent's checkpoints.
            effects = effects_of(
                before, parent_state.replace(config=config.model_copy(update={"run": parent.url}), plan=plan), step
            )
            log.warning("Branching after step %d: %s%s", step, "; ".join(notes), "".join(f"\n  {it}" for it in effects))
        status = commit_initial_checkpoint(store, state, step, manifest.machine, upload)
    if not (new_corpus or new_rows):
        return status
    outcome = prepare(store.url, {"data": new_corpus, "train": new_rows}, amend=True, subscribers=subscribers)
    if outcome.cut_short or not outcome.status:
        raise BadInputError(
            f"{store.url} is made, but was stopped while it still had its parent's corpus.",
            f"Give the same --set again, with: milepost prepare {store.url} --amend",
        )
    return outcome.status


def _taken(given: dict[str, Any], section: str, keys: tuple[str, ...]) -> dict[str, Any]:
    settings = given[section] if isinstance(given.get(section), dict) else {}
    return {key: settings.pop(key) for key in keys if key in settings}


def _terms_after(opened: OpenedCheckpoint) -> "Terms":
    """Returns what the parent went on under from there, with every batch that it has skipped since."""
    from ..tasks.setup.planning import upgraded
    from ..tasks.setup.retiming import Terms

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
    if f"{stored.data.store}/".startswith(f"{parent}/"):
        settings["data"]["store"] = None
    config = validate(settings, "The branch's config")
    if fixed := [change.key for change in differences(stored, config) if not change.amendable]:
        raise _cannot_change(fixed)
    return config


def _cannot_change(keys: list[str]) -> BadInputError:
    return BadInputError(f"A branch cannot change {', '.join(keys)}.", "Start a new run with `init_from` instead.")


def _check_corpus(config: Config, new_corpus: dict[str, Any]) -> None:
    """The parent's own sources need not be here, since their tokens are copied."""
    from ..storage.corpus.inventory import list_sources, survey

    if new_corpus:
        data = validate(merge(config.model_dump(mode="json"), {"data": new_corpus}), "--set").data
        known = {source.path for part in config.data.all_parts for source in part}
        if new := [source for part in data.all_parts for source in part if source.path not in known]:
            survey(list_sources(Data(train=tuple(source.model_copy(update={"weight": None}) for source in new))))


def _copy_data(source: Store, plan: Plan, target: Store) -> None:
    from ..storage.corpus.inventory import Corpus
    from ..storage.dataset.manifest import read_manifest
    from ..storage.dataset.pieces import Pieces

    files = [plan.corpus, *filter(None, [plan.tokenizer])]
    datasets = {segment.dataset: read_manifest(source, segment.dataset) for segment in plan.segments}
    files += [shard for dataset in datasets.values() for shard in dataset.shards]
    for _ in overlapped(lambda file: target.copy(source, file, file.path), files, at_once=4):
        pass
    for path, dataset in datasets.items():
        target.publish(path, dataset)
    # With the pieces, the branch can change its mixture on a machine that lacks the corpus.
    corpus = source.fetch_record(plan.corpus, Corpus)
    Pieces(source, plan.tokenizer_sha256).refresh().copy_to(target, sum(corpus.retired, corpus.files))
