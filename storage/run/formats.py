"""Turns what earlier releases stored into today's records, so that no other code asks for a format.

A stored file is never rewritten. It is upgraded in memory each time it is read, and what its release did without
saying so becomes an explicit value. An old run therefore goes on with the batches and the recipe that it would have
had, whatever the defaults are now. Its next ledger entry is written in today's format.

Most upgrades need only the file's own JSON, and run as it is read. Two need other files, so they run only where their
result is used, which keeps `status` quick: the health summary and the plan of format 1.

Some facts cannot be recovered. They stay None, which today's records define as unknown: `Checkpoint.has_average`,
`Machine.activation_checkpointing`, `Origin.command_sha256` and `Plan.unigram_loss`.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...core.config import Chunk
from ...core.errors import DamagedError
from ...core.order.segments import Segments, StreamHashes
from ...core.order.skips import Skip, Skips, skips_ahead, skips_between
from ...core.records import StepRow
from .health_summary import (
    DIVERGED_RISE,
    WINDOW_STEPS,
    HealthSummary,
    Losses,
    Stability,
    afresh,
    after_chunk,
    after_evaluation,
)
from .state import Checkpoint, Entry, RunState

Json = dict[str, Any]

REPLAYED_ENTRIES = 64
"""A run of format 1 has its health summary rebuilt from this many of its latest entries, to keep `status` quick."""

# Format 1 had neither setting. It cut rows anywhere, and put no BOS token before a document.
_FORMAT_1_DATA = {"packing": "stream", "bos": False}
# Format 1 had no `auto` for chunks, and these were its defaults.
_FORMAT_1_CHUNK = {"steps": 500, "minutes": 10.0}


def upgrade_entry(stored: Json) -> Json:
    """Upgrades the JSON of a ledger entry."""
    if not _is_before_format_3(stored):
        return stored
    state = _upgrade_config_and_health(stored["state"])
    # Formats 1 and 2 stored `keep.best: 0` by default, so there it was nobody's choice.
    keep = state["config"]["keep"]
    keep["best"] = keep["best"] or 1
    return stored | {"state": state}


def upgrade_manifest(stored: Any) -> Any:
    """Upgrades the JSON of a checkpoint's manifest."""
    if not _is_before_format_3(stored):
        return stored
    return _upgrade_config_and_health(stored)


def upgrade_corpus(stored: Any, files_from_list: Callable[[list[Json]], object]) -> Any:
    """Upgrades the JSON of a corpus. `files_from_list` makes today's list of files from a plain one."""
    if not _is_before_format_3(stored):
        return stored
    # These are the values of `Rules`. Format 2 had a flag for the second version, and format 1 had nothing.
    corpus = stored | {"rules": 2 if stored.get("guarded") else 1}
    # Format 1 did not compress its lists of files.
    for side in ("train", "validation"):
        corpus[side] = [files_from_list(part) if isinstance(part, list) else part for part in corpus[side]]
    return corpus


def _is_before_format_3(stored: Any) -> bool:
    """A record that is being built in memory has no version, and needs no upgrade."""
    return isinstance(stored, dict) and "format_version" in stored and stored["format_version"] < 3


def _upgrade_config_and_health(holder: Json) -> Json:
    """Upgrades the two fields that a run's state and a checkpoint's manifest share."""
    config = holder["config"]
    upgraded = holder | {"config": config | {"data": _FORMAT_1_DATA | config["data"]}}
    if holder.get("vitals"):
        upgraded["vitals"] = with_stability(holder["vitals"])
    return upgraded


def with_stability(summary: Json) -> Json:
    """Fills in `stability` in the JSON of a health summary of format 2, which stored only `losses`.

    Those show where a rise began, which is enough to keep the checkpoint before it.
    """
    if "stability" in summary:
        return summary
    losses = Losses.model_validate(summary["losses"])
    if losses.first is None or losses.recent is None:
        return summary
    level = losses.first if losses.best is None else min(losses.first, losses.best)
    is_high = losses.recent > level + DIVERGED_RISE
    if losses.above_since:
        healthy_step = losses.above_since - 1
    elif is_high:
        healthy_step = summary["since_step"]
    else:
        healthy_step = summary["since_step"] + max(0, losses.count - WINDOW_STEPS)
    return summary | {"stability": Stability(level=level, healthy_step=healthy_step, is_high=is_high)}


def chunk_defaults(stored: Chunk) -> Json:
    """Returns the values that a run with these chunks takes for `steps` and `minutes`, if its config leaves them out.

    A run with no `auto` in either, as every run of format 1 is, keeps both defaults of that format. Any other run keeps
    only one that it still has.
    """
    if "auto" not in (stored.steps, stored.minutes):
        return dict(_FORMAT_1_CHUNK)
    return {key: value for key, value in _FORMAT_1_CHUNK.items() if getattr(stored, key) == value}


def lacks_health_summary(state: RunState) -> bool:
    """Says whether the run has trained without keeping a health summary, as in format 1."""
    return bool(state.checkpoints) and not state.vitals


def replay_health_summary(
    entries: Iterable[Entry], read_rows: Callable[[Checkpoint], Sequence[StepRow]]
) -> HealthSummary:
    """Builds the summary that these ledger entries would have carried. A chunk with damaged metrics is left out."""
    summary = None
    for entry in entries:
        state = entry.state
        if entry.kind == "amend":
            summary = afresh(summary, state.step)
        elif summary is None or entry.kind == "rollback":
            summary = afresh(None, state.step)

        checkpoint = entry.checkpoint
        if not checkpoint:
            continue
        if entry.kind == "commit" and state.machine:
            with suppress(DamagedError):
                summary = after_chunk(summary, read_rows(checkpoint), state.machine, state.scale)
        elif checkpoint.evaluation and checkpoint.step == state.step:
            summary = after_evaluation(summary, checkpoint.step, checkpoint.evaluation, checkpoint.validation_text)
    return summary or HealthSummary()


def lacks_streams(state: RunState) -> bool:
    """Says whether the run's plan is of format 1, which `upgrade_plan` completes."""
    return state.plan is not None and not state.plan.segments[0].streams


def upgrade_plan(
    state: RunState, streams: Mapping[str, tuple[StreamHashes, ...]], validation_text: str | None
) -> RunState:
    """Adds the streams, skips and validation text that format 1 did not record. No batch and no rate changes.

    `streams` has those of each of the run's datasets, by the path of its manifest.
    """
    assert state.plan
    segments = tuple(segment.replace(streams=streams[segment.dataset]) for segment in state.plan.segments)
    offset_rows = -(-state.config.data.offset_tokens // segments[0].seq_len)  # Rounds up.
    skips = _skips_in_gaps(segments, offset_rows)
    checkpoints = tuple(
        checkpoint.replace(validation_text=checkpoint.validation_text or validation_text)
        for checkpoint in state.checkpoints
    )
    plan = state.plan.replace(segments=segments, skips=skips, validation_text=validation_text)
    return state.replace(plan=plan, checkpoints=checkpoints)


def _skips_in_gaps(segments: Segments, offset_rows: int) -> Skips:
    """Finds the skips that format 1 recorded only as a gap between two segments."""
    found: list[Skip] = []
    start = segments[0].replace(skipped_rows=offset_rows)
    for before, after in itertools.pairwise((start, *segments)):
        step = after.after_step
        # Where format 1 started a source again, it planned to train on the skipped rows, and that plan stands.
        forgotten = {skip for _, skip in skips_ahead(after, step, tuple(found))}
        found = [skip for skip in found if skip not in forgotten]
        if (before.dataset, before.seed, before.seq_len) == (after.dataset, after.seed, after.seq_len):
            found += skips_between(after, before.positions_after(step), after.positions_after(step))
    return tuple(found)
