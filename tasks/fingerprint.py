"""Stage 3: gives the dataset its identity, and binds the run to it and to its contract."""

import hashlib
import logging
import time

from ..core.records import DatasetSummary, Record
from ..storage.dataset.manifest import read_manifest, summarise
from ..storage.run import layout
from ..storage.run.state import Plan
from ..storage.store import StoredFile
from .control.job import Job
from .control.planning import planned
from .history.events import Prepared
from .pack import Packed
from .stage import stage

log = logging.getLogger(__name__)


class Fingerprinted(Record):
    dataset: DatasetSummary
    reused: bool


@stage("fingerprint")
def fingerprint(job: Job, packed: Packed) -> Fingerprinted:
    state, config, tokenized = job.state, job.setup.config, packed.tokenized
    dataset = read_manifest(job.data, tokenized.manifest)
    summary = summarise(dataset, job.setup.corpus)
    unplanned = Plan(
        corpus=tokenized.corpus,
        tokenizer=dataset.tokenizer,
        tokenizer_sha256=dataset.tokenizer_sha256,
        dataset=summary,
        can_evaluate=any(stream.targets for stream in dataset.validation),
        segments=state.plan.segments if state.plan and _keeps_its_order(job) else (),
        total_steps=0,
        network_source=_store_network_source(job),
    )
    config, plan = planned(config, unplanned, state.step, tokenized.manifest, dataset)
    if changed := (config, plan) != (state.config, state.plan):
        note = "; ".join(map(str, job.setup.changes))
        state = job.booked(preparation=time.time() - tokenized.started).replace(config=config, plan=plan)
        job.writer.append("amend" if note else "plan", state, note)
        if note:
            log.warning("Amended from step %d: %s", state.step + 1, note)
    job.publish(Prepared(summary))
    return Fingerprinted(dataset=summary, reused=packed.reused and not changed)


def _keeps_its_order(job: Job) -> bool:
    """Before the first checkpoint a changed config starts afresh, and an unchanged one keeps skipped batches."""
    stored, wanted = job.state.config, job.setup.config
    if job.state.checkpoints:
        return True
    return stored.data.offset_tokens == wanted.data.offset_tokens and not job.state.starts_midway


def _store_network_source(job: Job) -> StoredFile | None:
    stored = job.state.plan.network_source if job.state.plan and job.setup.config.model.factory else None
    if (source := job.setup.network_source) is None:
        return stored
    file = StoredFile.of(f"{layout.DATA}/networks/{hashlib.sha256(source).hexdigest()}.py", source)
    return file if file == stored else job.store.put(file.path, source)
