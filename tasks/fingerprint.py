"""Stage 3: gives the dataset its identity, and binds the run to it and to its contract."""

import hashlib
import logging
import time

from ..core.errors import BadInputError
from ..core.records import DatasetSummary, Record
from ..data.dataset.manifest import Dataset, read_manifest, summarise
from ..data.dataset.unigram import unigram_loss
from ..monitoring.events import Prepared
from ..runtime.session.session import Session
from ..runtime.setup.amendments import amended
from ..runtime.setup.checks import Setup
from ..runtime.setup.conversations import with_seq_len
from ..runtime.setup.effects import costly_length_changes
from ..runtime.setup.planning import planned, upgraded
from ..runtime.setup.scored_tasks import store_tasks
from ..storage.run import layout
from ..storage.run.health_summary import afresh
from ..storage.run.state import Plan
from ..storage.store import StoredFile, seal
from .pack import Packed
from .stage import stage

log = logging.getLogger(__name__)

# After a change to one of these, the same weights have another training loss, or a noisier one.
_KEYS_THAT_MOVE_THE_LOSS = ("data", "model", "train.seq_len", "train.batch_tokens", "train.ffn_dropout")


class Fingerprinted(Record):
    dataset: DatasetSummary
    reused: bool


@stage("fingerprint")
def fingerprint(session: Session, setup: Setup, packed: Packed) -> Fingerprinted:
    tokenized = packed.tokenized
    config = with_seq_len(setup.config, tokenized.seq_len)
    dataset = read_manifest(session.data, tokenized.manifest)
    summary = summarise(dataset, tokenized.passed_over, config.train.seq_len)
    state = upgraded(session.state, session.data)
    found = Plan(
        corpus=tokenized.corpus,
        tokenizer=dataset.tokenizer,
        tokenizer_sha256=dataset.tokenizer_sha256,
        dataset=summary,
        can_evaluate=False,
        segments=(),
        total_steps=0,
        network_source=_store_network_source(session, setup),
        source_files=_store_source_files(session, setup),
        skips=state.plan.skips if state.plan else (),
    )
    effects: list[str] = []
    if state.checkpoints:
        state, effects = amended(session.store, state, config, tokenized.manifest, dataset)
        assert state.plan
        plan = state.plan.replace(corpus=found.corpus, dataset=summary, network_source=found.network_source)
    else:
        config, plan = planned(config, found, 0, tokenized.manifest, dataset)
        state = state.replace(config=config)
        for warning in costly_length_changes(config, plan.segments, plan.total_steps):
            log.warning("%s", warning)
    note = "; ".join(map(str, setup.changes))
    if note:
        log.warning("Amending from step %d: %s%s", state.step + 1, note, "".join(f"\n  {it}" for it in effects))
    if note and state.step < plan.total_steps:
        same_data = not any(change.key.startswith(_KEYS_THAT_MOVE_THE_LOSS) for change in setup.changes)
        state = state.replace(vitals=afresh(state.vitals, state.step, same_data=same_data))
    if not session.state.plan:
        state = state.replace(unclean_stops=0)  # Those machines made progress, though not as commits.
    if setup.tasks and not (plan.tokenizer and plan.can_evaluate):
        lacking = "validation text" if plan.tokenizer else "tokenizer"
        raise BadInputError(f"evaluate.tasks cannot be scored, since the run has no {lacking}.", "Give it one.")
    tasks = store_tasks(session.store, setup.tasks, config.evaluate.task_shots)
    plan = plan.replace(unigram_loss=_unigram_loss(session, plan, dataset), tasks=tasks)
    if changed := (state := state.replace(plan=plan)) != session.state:
        session.record("amend" if note else "plan", state, note, preparation=time.time() - tokenized.started)
    session.publish(Prepared(summary))
    return Fingerprinted(dataset=summary, reused=packed.reused and not changed)


def _unigram_loss(session: Session, plan: Plan, dataset: Dataset) -> float | None:
    stored, segment = session.state.plan, plan.segments[-1]
    if stored and (stored.manifest, stored.segments[-1].weights) == (plan.manifest, segment.weights):
        return stored.unigram_loss
    return unigram_loss(session.data, dataset.train, segment.weights)


def _store_network_source(session: Session, setup: Setup) -> StoredFile | None:
    model, plan = setup.config.model, session.state.plan
    has_code = model.factory or (model.transformers and model.transformers == session.state.config.model.transformers)
    stored = plan.network_source if plan and has_code else None
    if (source := setup.network_source) is None:
        return stored
    file = StoredFile.of(f"{layout.DATA}/networks/{hashlib.sha256(source).hexdigest()}.py", source)
    return file if file == stored else session.store.put(file.path, source)


def _store_source_files(session: Session, setup: Setup) -> StoredFile | None:
    state = session.state
    stored = state.plan.source_files if state.plan else None
    if setup.source_files is None:
        return stored if state.checkpoints or state.config.tokenizer == setup.config.tokenizer else None
    sealed = seal(setup.source_files)
    file = StoredFile.of(f"{layout.DATA}/sources/{hashlib.sha256(sealed).hexdigest()}.json", sealed)
    return file if file == stored else session.store.put(file.path, sealed) if setup.source_files.files else None
