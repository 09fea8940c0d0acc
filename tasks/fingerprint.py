"""Task 3: gives the dataset its identity, and binds the run to it.

The result is the run's plan: its resolved config, the rows of every step and the number of steps. A run without a
checkpoint gets a new plan. One that has trained keeps its past, and any amendment applies from its next step. The plan
goes into the ledger only if it has changed.
"""

import hashlib
import logging
import time

from ..core.config import Config
from ..core.errors import BadInputError
from ..core.order.mixture import describe_shares, schedule_warnings, shares_from
from ..core.records import DatasetSummary, Record
from ..data.corpus.inventory import Corpus
from ..data.dataset.batches import unigram_loss
from ..data.dataset.manifest import Dataset, read_manifest, summarise
from ..data.dataset.pieces import Pieces
from ..data.tokenizer.tokenizer import Tokenizer
from ..monitoring.events import Prepared
from ..runtime.session.recorder import Recorder
from ..runtime.setup.amendments import amended, judged_afresh
from ..runtime.setup.checks import Setup
from ..runtime.setup.conversations import has_turn_markers, with_seq_len
from ..runtime.setup.effects import costly_length_changes
from ..runtime.setup.planning import planned, upgraded
from ..runtime.setup.scored_tasks import store_tasks
from ..storage.run import layout
from ..storage.run.plan import Plan
from ..storage.run.state import RunState
from ..storage.store import Store, StoredFile, seal
from .pack import Packed
from .task import pipeline_task

log = logging.getLogger(__name__)


class Fingerprinted(Record):
    dataset: DatasetSummary
    reused: bool


@pipeline_task("fingerprint")
def fingerprint(setup: Setup, packed: Packed, run: Store, recorder: Recorder) -> Fingerprinted:
    tokenized = packed.tokenized
    config = with_seq_len(setup.config, tokenized.seq_len)
    data = layout.data_store(run, config)
    dataset = read_manifest(data, tokenized.manifest)
    summary = summarise(dataset, tokenized.passed_over, config.train.seq_len).replace(samples=tokenized.samples)

    stored = recorder.state
    state = upgraded(stored, data)
    inputs = Plan(
        corpus=tokenized.corpus,
        tokenizer=dataset.tokenizer,
        tokenizer_sha256=dataset.tokenizer_sha256,
        dataset=summary,
        can_evaluate=False,
        segments=(),
        total_steps=0,
        network_source=_store_network_source(setup, stored, run),
        source_files=_store_source_files(setup, stored, run),
        skips=state.plan.skips if state.plan else (),
        stage_sha256=setup.stage_sha256,
    )
    note = "; ".join(map(str, setup.changes))
    if state.checkpoints:
        state, effects = amended(run, state, config, tokenized.manifest, dataset)
        assert state.plan
        plan = state.plan.replace(corpus=inputs.corpus, dataset=summary, network_source=inputs.network_source)
        if note:
            log.warning("Amending from step %d: %s%s", state.step + 1, note, "".join(f"\n  {it}" for it in effects))
        if note and state.step < plan.total_steps:
            state = judged_afresh(state, (change.key for change in setup.changes))
    else:
        config, plan = planned(config, inputs, 0, tokenized.manifest, dataset)
        state = state.replace(config=config)
        _announce(config, plan)
    if not stored.plan:
        state = state.replace(unclean_stops=0)  # Machines that were killed while preparing did make progress.

    plan = _with_tasks(plan, setup, config, run)
    plan = plan.replace(unigram_loss=_unigram_loss(config, plan, stored, data, dataset))
    plan = plan.replace(has_turn_markers=_has_turn_markers(plan, stored.plan, setup, data))
    state = state.replace(plan=plan)
    has_changed = state != stored
    if has_changed:
        recorder.record("amend" if note else "plan", state, note, preparation=time.time() - tokenized.started)
    recorder.publish(Prepared(summary))
    return Fingerprinted(dataset=summary, reused=packed.reused and not has_changed)


def _announce(config: Config, plan: Plan) -> None:
    """Tells a new run what its schedules of the mixture and of the rows' length come to."""
    if config.data.weight_schedule:
        for first_step, shares in shares_from(config.data, plan.segments, 0, plan.total_steps).items():
            log.info("%s", describe_shares(first_step, shares))
    for warning in schedule_warnings(config.data, plan.segments, 0, plan.total_steps):
        log.warning("%s", warning)
    for warning in costly_length_changes(config, plan.segments, plan.total_steps):
        log.warning("%s", warning)


def _with_tasks(plan: Plan, setup: Setup, config: Config, run: Store) -> Plan:
    if setup.tasks and not (plan.tokenizer and plan.can_evaluate):
        lacking = "validation text" if plan.tokenizer else "tokenizer"
        raise BadInputError(f"evaluate.tasks cannot be scored, since the run has no {lacking}.", "Give it one.")
    return plan.replace(tasks=store_tasks(run, setup.tasks, config.evaluate.task_shots))


def _unigram_loss(config: Config, plan: Plan, stored: RunState, data: Store, dataset: Dataset) -> float | None:
    """Takes the highest of the mixtures' losses, so that none of them is taken for a run that only guesses."""
    mixtures = config.data.mixtures
    if stored.plan and stored.plan.manifest == plan.manifest and stored.config.data.mixtures == mixtures:
        return stored.plan.unigram_loss
    losses = [unigram_loss(data, dataset.train, weights) for weights in dict.fromkeys(mixtures)]
    return max((loss for loss in losses if loss is not None), default=None)


def _has_turn_markers(plan: Plan, stored: Plan | None, setup: Setup, data: Store) -> bool | None:
    """A run that only reserves a template may read other special tokens from its text, and is still no chat model."""
    if stored and stored.manifest == plan.manifest:
        return stored.has_turn_markers
    if not any(source.special_tokens for source in setup.config.data.train):
        return None
    tokenizer = Tokenizer.fetch(data, plan.tokenizer)
    if not (tokenizer and tokenizer.record.has_added_template):
        return None
    corpus = data.fetch_record(plan.corpus, Corpus)
    return has_turn_markers(corpus, Pieces(data, plan.tokenizer_sha256).refresh(), tokenizer)


def _store_network_source(setup: Setup, state: RunState, run: Store) -> StoredFile | None:
    """Keeps the code of `model.factory`, or of a published model, in the run."""
    model = setup.config.model
    has_code = model.factory or (model.transformers and model.transformers == state.config.model.transformers)
    stored = state.plan.network_source if state.plan and has_code else None
    if setup.network_source is None:
        return stored
    return _put_unless_stored(run, "networks/{}.py", setup.network_source, stored)


def _store_source_files(setup: Setup, state: RunState, run: Store) -> StoredFile | None:
    """Keeps the settings that came with the model and the tokenizer in the run, for its exports."""
    stored = state.plan.source_files if state.plan else None
    if setup.source_files is None:
        still_applies = state.checkpoints or state.config.tokenizer == setup.config.tokenizer
        return stored if still_applies else None
    if not setup.source_files.files:
        return None
    return _put_unless_stored(run, "sources/{}.json", seal(setup.source_files), stored)


def _put_unless_stored(run: Store, name: str, content: bytes, stored: StoredFile | None) -> StoredFile:
    """`name` has a gap for the hash of the content."""
    file = StoredFile.of(f"{layout.DATA}/{name.format(hashlib.sha256(content).hexdigest())}", content)
    return file if file == stored else run.put(file.path, content)
