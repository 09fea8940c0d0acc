"""Lays a config out in steps on a dataset: the batch size, the rows of each step, and the number of steps.

Defaults that depend on the data are resolved here, and stored, so that they cannot move later. A plan is made of
segments, each a stretch of steps with one way of drawing batches. Only the steps to come are ever laid out anew.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...core.config import Config
from ...core.config.contract import resolve, with_batch
from ...core.errors import BadInputError
from ...core.order.segments import Segments, StreamHashes, total_steps
from ...core.order.skips import Skips
from ...data.corpus.rules import Rules
from ...data.dataset.continuation import continued, numbered_streams
from ...data.dataset.manifest import Dataset
from ...storage.run import formats
from ...storage.run.plan import Plan
from ...storage.run.state import RunState
from ...storage.store import Store


class ResolvedPlan(NamedTuple):
    config: Config
    """The config with its defaults resolved."""
    segments: Segments
    total_steps: int


def resolve_plan(
    config: Config,
    earlier: Segments,
    step: int,
    manifest: str,
    part_tokens: Sequence[int],
    words: int | None,
    vocabulary: int,
    streams: Sequence[StreamHashes] = (),
    skips: Skips = (),
    by_length: Mapping[int, Sequence[int]] = {},
    *,
    rules: Rules,
) -> ResolvedPlan:
    """Lays out the steps after `step` from a dataset's sizes alone. Those up to it keep their `earlier` segments."""
    config = with_batch(config, sum(part_tokens), words)
    segments = continued(earlier, step, config, manifest, part_tokens, streams, skips, by_length, rules, words)
    total = total_steps(config, segments, step, words)
    return ResolvedPlan(resolve(config, vocabulary=vocabulary, total_steps=total), segments, total)


def planned(config: Config, plan: Plan, step: int, manifest: str, dataset: Dataset) -> tuple[Config, Plan]:
    """Returns the config with its defaults resolved, and `plan` with the steps after `step` laid out anew.

    A plan that is shortened stays so.
    """
    shortening = plan.shortening
    if shortening:
        unshortened = plan.replace(shortening=None)
        config, asked = planned(config, unshortened, step, manifest, dataset)
        _, short = planned(shortening.applied_to(config), unshortened, step, manifest, dataset)
        if short.total_steps >= asked.total_steps:  # Skipped batches have brought the end of the last epoch nearer.
            return config, asked
        return config, short.replace(shortening=shortening.replace(asked_steps=asked.total_steps))
    part_tokens = dataset.part_tokens(config.train.seq_len)
    words = dataset.at(config.train.seq_len).train_words
    by_length = {seq_len: dataset.part_tokens(seq_len) for seq_len in dataset.rows}
    config, segments, total = resolve_plan(
        config,
        plan.segments,
        step,
        manifest,
        part_tokens,
        words,
        dataset.vocabulary,
        dataset.streams,
        plan.skips,
        by_length,
        rules=dataset.rules,
    )
    require_future(total, step)
    return config, plan.replace(
        segments=segments,
        total_steps=total,
        words_per_token=words and words / sum(part_tokens),
        can_evaluate=all(_has_validation_targets(dataset.at(seq_len)) for seq_len in config.train.seq_lens),
        validation_text=dataset.validation_text(config.evaluate.tokens),
    )


def _has_validation_targets(dataset: Dataset) -> bool:
    return any(stream.targets for stream in dataset.validation)


def require_future(total_steps: int | None, step: int) -> None:
    if total_steps is not None and total_steps < step:
        raise BadInputError(
            f"The run would end at step {total_steps}, and is at step {step} already.",
            "Make it longer, or start from an earlier checkpoint.",
        )


def upgraded(state: RunState, data: Store) -> RunState:
    """Completes a plan from an earlier release. This reads the run's datasets for `formats`, which cannot."""
    plan = state.plan
    if not plan or not formats.lacks_streams(state):
        return state
    part_counts = {segment.dataset: len(segment.weights) for segment in plan.segments}
    datasets = {path: data.read_record(path, Dataset) for path in part_counts}
    streams = {
        path: dataset.streams if dataset else numbered_streams(path, part_counts[path])
        for path, dataset in datasets.items()
    }
    current = datasets[plan.manifest]
    validation_text = current.validation_text(state.config.evaluate.tokens) if current else None
    return formats.upgrade_plan(state, streams, validation_text)
