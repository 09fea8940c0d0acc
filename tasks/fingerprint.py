"""Stage 3: gives the dataset its identity, and binds the run to it and to its contract."""

import logging
import time

from ..core.config.contract import resolve
from ..core.errors import BadInputError
from ..core.records import DatasetSummary, Record
from ..storage.corpus.inventory import Corpus
from ..storage.dataset.manifest import read_manifest, summarise
from ..storage.dataset.order import continued, total_steps
from ..storage.run.state import Plan
from .control.job import Job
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
    summary = summarise(dataset, job.data.fetch_record(tokenized.corpus, Corpus))
    earlier = state.plan.segments if state.plan and _keeps_its_order(job) else ()
    segments = continued(earlier, state.step, config, tokenized.manifest, [part.tokens for part in dataset.train])
    plan = Plan(
        corpus=tokenized.corpus,
        tokenizer=dataset.tokenizer,
        tokenizer_sha256=dataset.tokenizer_sha256,
        dataset=summary,
        can_evaluate=any(stream.targets for stream in dataset.validation),
        segments=segments,
        total_steps=total_steps(config, segments),
    )
    if plan.total_steps < state.step:
        raise BadInputError(
            f"The run would end at step {plan.total_steps}, and is at step {state.step} already.",
            "Make it longer, or go back first with `milepost rollback`.",
        )
    config = resolve(config, vocabulary=dataset.vocabulary, total_steps=plan.total_steps)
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
    return bool(job.state.checkpoints) or job.state.config.data.offset_tokens == job.setup.config.data.offset_tokens
