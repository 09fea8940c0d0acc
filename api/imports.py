"""Starts a run from another trainer's checkpoint."""

import logging
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.config import Config, Hardware, TrainedTokenizer
from ..core.config.contract import flatten, resolve, with_batch
from ..core.errors import BadInputError, DivergedError
from ..data import pretrained
from ..monitoring.events import Subscriber
from ..runtime.setup.request import Outcome, Request
from ..runtime.setup.target import open_target
from ..storage.run import layout
from ..storage.run.ledger import open_run
from ..storage.run.state import Origin, RunState
from ..storage.store import urls
from .training import Path, run_request

log = logging.getLogger(__name__)


def import_checkpoint(
    source: Path,
    config: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
    subscribers: Sequence[Subscriber] = (),
) -> Outcome:
    """Makes the config's run, at the checkpoint's step and with its weights and AdamW state.

    What could not be carried over is in `outcome.status.lineage[0].notes`.
    """
    from ..data.dataset.manifest import read_manifest
    from ..model.interop.adoption import adopt, has_peak_rates
    from ..model.interop.foreign import read_foreign
    from ..model.training.hardware import detect
    from ..model.training.schedule import lr_multiplier, warmup_length
    from ..model.training.state import gathered, state_arrays
    from ..model.training.trainer import Trainer
    from ..runtime.session.claim import commit_initial_checkpoint, finish_start
    from ..runtime.setup.checks import check
    from ..runtime.setup.planning import planned, require_future
    from ..runtime.trainer.checkpointing import save

    # Everything is read and fitted first, so that a bad checkpoint creates no run.
    foreign = read_foreign(path := pathlib.Path(urls.absolute(os.fspath(source))))
    origin = Origin(kind="import", source=str(path), step=foreign.step, sha256=foreign.sha256)
    defaults: dict[str, Any] = {"model": foreign.model or {}, "train": {"optimizer": {"name": "adamw"}}}
    if own_tokenizer := _folder_of_tokenizer(path):
        defaults["tokenizer"] = own_tokenizer
    request = Request.of({"target": config, "overrides": overrides}, origin=origin, trust_code=trust_code)
    for folder in map(str, (path, path / "model")):
        if foreign.model and (published := pretrained.read_json(folder, "config.json")):
            request = request.replace(imported=pretrained.model_files(folder, published))
    target = open_target(request.target, request.overrides, defaults)
    if _is_imported(target.head.state, origin):
        check(target, request.replace(origin=None), raise_if_stopped=lambda: None)  # It refuses other settings.
        log.info("This checkpoint is imported already.")
        return Outcome(reason="prepared", status=finish_start(target.store))
    setup = check(target, request, raise_if_stopped=lambda: None)
    require_future(setup.config.train.steps, foreign.step)
    text = not all(file.holds_tokens for file in setup.corpus.files)
    here = _on_this_cpu(setup.config, setup.tokenizer.vocabulary if setup.tokenizer else None, has_text=text)
    trainer = Trainer(here, detect(here, source=setup.network_source), source=setup.network_source)
    defaults["train"]["optimizer"] = theirs = adopt(trainer, foreign)
    try:
        for _ in state_arrays(gathered(trainer.model.weights | trainer.optimizer.state)):
            pass
    except DivergedError as error:
        raise BadInputError(f"In {path}, {error.cause}", "Import an earlier checkpoint.") from None

    request = request.replace(purpose="prepare", defaults=defaults)
    outcome = run_request(request, subscribers)
    if outcome.cut_short:
        return outcome

    state = open_run(target.store)[1]
    assert state.plan
    wanted = open_target(request.target, request.overrides, defaults).config
    tokens = foreign.step * state.config.train.step_tokens if foreign.tokens is None else foreign.tokens
    first = state.plan.segments[0].replace(after_step=foreign.step, tokens_before=tokens)
    dataset = read_manifest(layout.data_store(target.store, wanted), first.dataset)
    plan = state.plan.replace(segments=(first,))
    resolved, plan = planned(wanted, plan, foreign.step, first.dataset, dataset)

    notes = _notes_on_data(knows_tokens=foreign.tokens is not None)
    if not has_peak_rates(foreign):
        share = lr_multiplier(resolved.train.schedule, max(foreign.step, 1), plan.total_steps)
        is_warming_up = foreign.step < warmup_length(resolved.train.schedule, plan.total_steps)
        if is_warming_up or not share or "lr" not in theirs:
            _require_named_rate(target.given, foreign.step)
            share = 1.0
        defaults["train"]["optimizer"] = theirs = _at_their_peak(theirs, share)
        wanted = open_target(request.target, request.overrides, defaults).config
        resolved, plan = planned(wanted, plan, foreign.step, first.dataset, dataset)
        if share != 1 and "lr" in theirs:
            notes.append(
                f"The checkpoint has only its latest learning rate. The config's schedule is at {share:.3g} of its "
                f"peak there, so that peak is taken to be {theirs['lr']:.3g}."
            )
    origin = origin.replace(notes=(*notes, *_notes_on_settings(wanted, theirs)))

    def upload(checkpoint_id: str) -> Any:
        return save(trainer, target.store, checkpoint_id, lambda: None)

    state = state.replace(config=resolved, plan=plan, origins=(origin,))
    status = commit_initial_checkpoint(target.store, state, foreign.step, trainer.machine, upload)
    return outcome.replace(status=status)


def _folder_of_tokenizer(checkpoint: pathlib.Path) -> str | None:
    folders = (checkpoint / "model", checkpoint, checkpoint / "tokenizer")
    return next(filter(pretrained.has_tokenizer, map(str, folders)), None)


def _is_imported(state: RunState | None, origin: Origin) -> bool:
    if not (state and state.checkpoints and state.origins):
        return False
    stored = state.origins[0]
    return (stored.kind, stored.step, stored.sha256) == (origin.kind, origin.step, origin.sha256)


def _require_named_rate(given: Mapping[str, Any], step: int) -> None:
    if dict(flatten(given)).get("train.optimizer.lr") is None:
        raise BadInputError(
            f"The checkpoint has its learning rate at step {step:,}, but not the peak. The peak cannot be worked out "
            "from a rate of zero, or from a step inside the warm-up.",
            "Give the peak, and import again: --set train.optimizer.name=adamw --set train.optimizer.lr=PEAK",
        )


def _at_their_peak(settings: dict[str, Any], share: float) -> dict[str, Any]:
    """The rates in `settings` are this share of their peaks."""
    return settings | {key: settings[key] / share for key in ("lr", "embedding_lr", "head_lr") if key in settings}


def _on_this_cpu(config: Config, vocabulary: int | None, *, has_text: bool) -> Config:
    if config.train.optimizer.name != "adamw" or config.init_from:
        raise BadInputError(
            "An import carries over weights and AdamW's moments.", "Leave out `init_from`, and use `name: adamw`."
        )
    if isinstance(config.tokenizer, TrainedTokenizer) and has_text:
        raise BadInputError(
            "The checkpoint comes with no tokenizer.", "Set `tokenizer` to the one it was trained with."
        )
    if not (vocabulary := vocabulary or config.model.vocab_size):
        raise BadInputError("The size of the vocabulary is unknown.", "Set model.vocab_size.")
    resolved = resolve(with_batch(config), vocabulary=vocabulary, total_steps=1)
    return resolved.model_copy(update={"hardware": Hardware(device="cpu", compile=False)})


def _notes_on_data(*, knows_tokens: bool) -> list[str]:
    notes = [
        "Another trainer's data order cannot be reproduced. The data is read from the start of Milepost's own order.",
        "The schedule, clipping and random numbers are the config's; the checkpoint's are not carried over.",
    ]
    if not knows_tokens:
        notes.append("The checkpoint does not count tokens, so they are taken as steps times train.batch_tokens.")
    return notes


def _notes_on_settings(config: Config, theirs: Mapping[str, Any]) -> list[str]:
    ours = config.train.optimizer.model_dump(mode="json")
    ours["decay"] = sorted(ours["decay"])
    return [
        f"train.optimizer.{key} is {ours[key]} in the config, and was {theirs[key]} in the checkpoint."
        for key in theirs
        if ours[key] != theirs[key]
    ]
