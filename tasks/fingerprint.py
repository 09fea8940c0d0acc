"""Stage 3: gives the dataset its identity, and binds the run to it and to its contract."""

import hashlib
import logging
import time

from ..core.records import DatasetSummary, Record
from ..storage.dataset.manifest import read_manifest, summarise
from ..storage.run import layout
from ..storage.run.state import Plan
from ..storage.store import StoredFile
from .pack import Packed
from .session.session import Job
from .setup.amending import amended
from .setup.planning import planned, upgraded
from .stage import stage
from .tracking.events import Prepared

log = logging.getLogger(__name__)


class Fingerprinted(Record):
    dataset: DatasetSummary
    reused: bool


@stage("fingerprint")
def fingerprint(job: Job, packed: Packed) -> Fingerprinted:
    config, tokenized = job.setup.config, packed.tokenized
    dataset = read_manifest(job.data, tokenized.manifest)
    summary = summarise(dataset, job.setup.corpus)
    state = upgraded(job.state, job.data)
    found = Plan(
        corpus=tokenized.corpus,
        tokenizer=dataset.tokenizer,
        tokenizer_sha256=dataset.tokenizer_sha256,
        dataset=summary,
        can_evaluate=False,
        segments=(),
        total_steps=0,
        network_source=_store_network_source(job),
        skips=state.plan.skips if state.plan else (),
    )
    effects: list[str] = []
    if state.checkpoints:
        state, effects = amended(job.store, state, config, tokenized.manifest, dataset)
        assert state.plan
        plan = state.plan.replace(corpus=found.corpus, dataset=summary, network_source=found.network_source)
    else:
        config, plan = planned(config, found, 0, tokenized.manifest, dataset)
        state = state.replace(config=config)
    note = "; ".join(map(str, job.setup.changes))
    if note:
        log.warning("Amending from step %d: %s%s", state.step + 1, note, "".join(f"\n  {it}" for it in effects))
    if changed := (state := state.replace(plan=plan)) != job.state:
        time_spent = job.booked(preparation=time.time() - tokenized.started).time
        job.writer.append("amend" if note else "plan", state.replace(time=time_spent), note)
    job.publish(Prepared(summary))
    return Fingerprinted(dataset=summary, reused=packed.reused and not changed)


def _store_network_source(job: Job) -> StoredFile | None:
    stored = job.state.plan.network_source if job.state.plan and job.setup.config.model.factory else None
    if (source := job.setup.network_source) is None:
        return stored
    file = StoredFile.of(f"{layout.DATA}/networks/{hashlib.sha256(source).hexdigest()}.py", source)
    return file if file == stored else job.store.put(file.path, source)
