"""Takes a new run's first checkpoint from another trainer: its step, its weights and its AdamW state.

The checkpoint is loaded into one of our trainers on the CPU, and saved from there in our format. That it fits the
config is checked before the run is created. The catch is what cannot be carried over, such as the order of the data.
The run's `Origin` has a note on each such thing.
"""

import logging
import pathlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...core.config import Config, Hardware
from ...core.config.contract import flatten, resolve, with_batch
from ...core.config.loading import Settings
from ...core.errors import BadInputError, DivergedError
from ...data import pretrained
from ...data.dataset.manifest import read_manifest
from ...model.interop.foreign import Foreign, read_foreign
from ...model.interop.trainer_state import adopt, has_peak_rates
from ...model.training.hardware import detect
from ...model.training.schedule import lr_multiplier, warmup_length
from ...model.training.state import gathered, state_arrays
from ...model.training.trainer import Trainer
from ...monitoring.status import released_status, status_of
from ...storage.run import layout
from ...storage.run.checkpoints import SavedState
from ...storage.run.ledger import open_run
from ...storage.run.plan import Plan
from ...storage.run.state import Origin, RunState
from ...storage.store import urls
from ..setup.checks import check
from ..setup.planning import planned, require_future
from ..setup.request import Outcome, Request, RunPipeline
from ..setup.target import open_target
from ..trainer.checkpointing import save
from .first_checkpoint import FirstCheckpoint, start_run

log = logging.getLogger(__name__)

_LEARNING_RATES = ("lr", "embedding_lr", "head_lr")


class _CutShortError(Exception):
    """The preparation of the data was stopped, so there is nothing to commit yet."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def start_import(
    checkpoint: str, config: str, overrides: Mapping[str, Any], run_pipeline: RunPipeline, *, trust_code: bool
) -> Outcome:
    """`config` is the config file of the new run."""
    path = pathlib.Path(urls.absolute(checkpoint))
    foreign = read_foreign(path)
    request = Request(target=config, overrides=dict(overrides), trust_code=trust_code)
    source = _Import(path, foreign, request, run_pipeline)
    store = source.target.store
    try:
        head, state = start_run(store, source)
    except _CutShortError as stopped:
        return stopped.outcome
    if source.preparation:
        return source.preparation.replace(status=released_status(store.url, state))
    return Outcome(reason="prepared", status=status_of(store, head, state))


class _Import:
    """The `Source` of an import."""

    def __init__(self, path: pathlib.Path, foreign: Foreign, request: Request, run_pipeline: RunPipeline) -> None:
        self._path = path
        self._foreign = foreign
        self._origin = Origin(kind="import", source=str(path), step=foreign.step, sha256=foreign.sha256)
        self._request = request.replace(origin=self._origin)
        if foreign.model:
            self._request = _with_model_files(self._request, path)
        self._tokenizer_folder = _folder_of_tokenizer(path)
        self._run_pipeline = run_pipeline
        self.target = open_target(request.target, request.overrides, self._defaults({"name": "adamw"}))
        self.preparation: Outcome | None = None
        """How the preparation of the data ended, if this command did that."""

    def is_origin(self, origin: Origin) -> bool:
        own = self._origin
        return (origin.kind, origin.step, origin.sha256) == (own.kind, own.step, own.sha256)

    def confirm_done(self, state: RunState) -> None:
        check(self.target, self._request.replace(origin=None), raise_if_stopped=lambda: None)  # Refuses other settings.
        log.info("This checkpoint is imported already.")

    @contextmanager
    def first_checkpoint(self, existing: RunState | None) -> Iterator[FirstCheckpoint]:
        trainer, their_optimizer = self._load()
        request = self._request.replace(purpose="prepare", defaults=self._defaults(their_optimizer))
        self.preparation = self._run_pipeline(request)
        if self.preparation.cut_short:
            raise _CutShortError(self.preparation)

        def upload(checkpoint_id: str) -> SavedState:
            saved = save(trainer, self.target.store, checkpoint_id, lambda: None)
            assert saved  # Only a rank other than the first gets None.
            return saved

        yield FirstCheckpoint(self._first_state(their_optimizer), self._foreign.step, trainer.machine, upload)

    def prepare_own_data(self, state: RunState) -> None:
        """An import never awaits its data: the checkpoint brings none, so the data is prepared before the commit."""

    def _defaults(self, optimizer: Settings) -> Settings:
        """Returns the settings that the checkpoint supplies. Those in the config file override them."""
        defaults: Settings = {"model": self._foreign.model or {}, "train": {"optimizer": optimizer}}
        if self._tokenizer_folder:
            defaults["tokenizer"] = self._tokenizer_folder
        return defaults

    def _config_with(self, optimizer: Settings) -> Config:
        return open_target(self._request.target, self._request.overrides, self._defaults(optimizer)).config

    def _load(self) -> tuple[Trainer, Settings]:
        """Returns a trainer that holds the checkpoint, and the settings of the checkpoint's optimizer."""
        setup = check(self.target, self._request, raise_if_stopped=lambda: None)
        require_future(setup.config.train.steps, self._foreign.step)
        vocabulary = setup.tokenizer.vocabulary if setup.tokenizer else None
        has_text = not all(file.holds_tokens for file in setup.corpus.files)
        config = _on_this_cpu(setup.config, vocabulary, has_text=has_text)
        trainer = Trainer(config, detect(config, source=setup.network_source), source=setup.network_source)
        their_optimizer = adopt(trainer, self._foreign)
        try:
            for _ in state_arrays(gathered(trainer.model.weights | trainer.optimizer.state)):
                pass  # Reading an array checks that it is finite.
        except DivergedError as error:
            raise BadInputError(f"In {self._path}, {error.cause}", "Import an earlier checkpoint.") from None
        return trainer, their_optimizer

    def _first_state(self, their_optimizer: Settings) -> RunState:
        """Returns the state of the prepared run, moved on to the checkpoint's step."""
        _, prepared = open_run(self.target.store)
        config, plan = self._planned_from_its_step(prepared, self._config_with(their_optimizer))
        notes = _notes_on_data(knows_tokens=self._foreign.tokens is not None)

        if not has_peak_rates(self._foreign):
            share = self._share_of_peak(config, plan, their_optimizer)
            their_optimizer = _at_their_peak(their_optimizer, share)
            # The plan does not depend on the learning rates, so it stands.
            optimizer = self._config_with(their_optimizer).train.optimizer
            config = config.model_copy(update={"train": config.train.model_copy(update={"optimizer": optimizer})})
            if share != 1 and "lr" in their_optimizer:
                notes.append(
                    f"The checkpoint has only its latest learning rate. The config's schedule is at {share:.3g} of its "
                    f"peak there, so that peak is taken to be {their_optimizer['lr']:.3g}."
                )
        notes += _notes_on_settings(config, their_optimizer)
        return prepared.replace(config=config, plan=plan, origins=(self._origin.replace(notes=tuple(notes)),))

    def _planned_from_its_step(self, prepared: RunState, config: Config) -> tuple[Config, Plan]:
        """Lays out the steps so that the one after the checkpoint's reads the first batch."""
        assert prepared.plan
        step = self._foreign.step
        tokens = self._foreign.tokens
        if tokens is None:
            tokens = step * prepared.config.train.step_tokens
        segment = prepared.plan.segments[0].replace(after_step=step, tokens_before=tokens)
        dataset = read_manifest(layout.data_store(self.target.store, config), segment.dataset)
        return planned(config, prepared.plan.replace(segments=(segment,)), step, segment.dataset, dataset)

    def _share_of_peak(self, config: Config, plan: Plan, their_optimizer: Settings) -> float:
        """Returns the checkpoint's learning rate as a share of its peak, going by the config's schedule.

        Where the schedule cannot tell, the user must name the peak, and the share is 1.
        """
        step = self._foreign.step
        share = lr_multiplier(config.train.schedule, max(step, 1), plan.total_steps)
        is_warming_up = step < warmup_length(config.train.schedule, plan.total_steps)
        if is_warming_up or not share or "lr" not in their_optimizer:
            _require_named_rate(self.target.given, step)
            return 1.0
        return share


def _with_model_files(request: Request, checkpoint: pathlib.Path) -> Request:
    """Adds the Hugging Face settings that are saved with the checkpoint, which exports hand on."""
    for folder in (str(checkpoint), str(checkpoint / "model")):
        published = pretrained.read_json(folder, "config.json")
        if published:
            request = request.replace(imported=pretrained.model_files(folder, published))
    return request


def _folder_of_tokenizer(checkpoint: pathlib.Path) -> str | None:
    for folder in (checkpoint / "model", checkpoint, checkpoint / "tokenizer"):
        if pretrained.has_tokenizer(str(folder)):
            return str(folder)
    return None


def _require_named_rate(given: Mapping[str, Any], step: int) -> None:
    if dict(flatten(given)).get("train.optimizer.lr") is None:
        raise BadInputError(
            f"The checkpoint has its learning rate at step {step:,}, but not the peak. The peak cannot be worked out "
            "from a rate of zero, or from a step inside the warm-up.",
            "Give the peak, and import again: --set train.optimizer.name=adamw --set train.optimizer.lr=PEAK",
        )


def _at_their_peak(settings: dict[str, Any], share: float) -> dict[str, Any]:
    """The rates in `settings` are this share of their peaks."""
    return settings | {key: settings[key] / share for key in _LEARNING_RATES if key in settings}


def _on_this_cpu(config: Config, vocabulary: int | None, *, has_text: bool) -> Config:
    """Returns a config for a trainer that only holds the checkpoint, and never takes a step."""
    if config.train.optimizer.name != "adamw" or config.init_from:
        raise BadInputError(
            "An import carries over weights and AdamW's moments.", "Leave out `init_from`, and use `name: adamw`."
        )
    if config.tokenizer_settings.vocab_size and has_text:
        raise BadInputError(
            "The checkpoint comes with no tokenizer.", "Set `tokenizer` to the one it was trained with."
        )
    vocabulary = vocabulary or config.model.vocab_size
    if not vocabulary:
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
