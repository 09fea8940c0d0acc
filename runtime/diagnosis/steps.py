"""Lists a run's worst steps, and diagnoses one of them.

The list needs only the metrics. One step also needs its batch, traced to its files and scored. The metrics and the
layers' statistics suggest a cause (monitoring/causes.py), and the scores then test it: text that even healthy weights
find hard is bad data, whatever grew in the layers afterwards. The run is only read, so it may be training meanwhile.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from ...core.errors import BadInputError
from ...core.order.segments import segment_of
from ...core.records import IGNORE, LayerStats, StepRow
from ...data.corpus.files import abbreviate_names
from ...data.dataset.preview import marked_row
from ...data.dataset.provenance import Fragment, TracedBatch
from ...data.tokenizer.tokenizer import Tokenizer
from ...monitoring.causes import STEPS_AFTER, STEPS_BEFORE, Cause, likely_cause
from ...storage.groups import members_of
from ...storage.run import layout
from ...storage.run.ledger import open_run, read_unchecked_head
from ...storage.stages import read_stage_runs, read_stages
from ...storage.store import Store, open_store
from ...storage.sweeps import latest_definition
from .histories import History, read_histories
from .remedies import Remedies
from .results import BadSteps, ScoredDocument, ScoredRow, StepDiagnosis, Suggestion, WorstSteps
from .scoring import Judge, ScoredBatch, Total, choose_judge, takes_batch
from .trends import severity

# The batches of this many steps are scored to find what began a rise. Its first step may be high only by chance.
_ONSET_STEPS = 3
# A file is named as the cause if it has this share of all the loss that the batch has beyond the usual.
_MOST_OF_THE_EXCESS = 0.5


def worst_steps(store: Store, top: int) -> WorstSteps:
    group = read_stages(store) or latest_definition(store)
    if group:
        members = [open_store(member.url) for member in members_of(store, group)]
        runs = tuple(worst_steps(member, top) for member in members if read_unchecked_head(member).state)
        return WorstSteps(run=store.url, steps=sum(run.steps for run in runs), runs=runs)

    head, state = open_run(store)
    histories = read_histories(store, head) if state.plan else []
    found = []
    for history in histories:
        own = [trouble for trouble in history.trend.troubles if trouble.last_step > history.after_step]
        own += history.trend.highest_ordinary_steps(history.after_step, 0 if history.number else top)
        found += [trouble.replace(history=history.number) for trouble in own]
    found.sort(key=severity, reverse=True)
    return WorstSteps(
        run=store.url,
        steps=sum(int((history.losses.steps > history.after_step).sum()) for history in histories),
        worst=tuple(_with_cause(trouble, histories[trouble.history]) for trouble in found[:top]),
        more=sum(trouble.kind != "ordinary" for trouble in found[top:]),
        histories={history.number: history.abandoned_by for history in histories[1:]},
    )


def _with_cause(trouble: BadSteps, history: History) -> BadSteps:
    if trouble.kind not in ("divergence", "rise"):
        return trouble
    step = trouble.first_step
    rows = history.rows(step - STEPS_BEFORE, step + STEPS_AFTER)
    return trouble.replace(cause=likely_cause(rows, step, history.state_at(step).config))


def diagnose_step(
    store: Store,
    step: int,
    *,
    top: int,
    history_number: int | None,
    checkpoint_step: int | None,
    hardware: Mapping[str, Any] | None,
    trust_code: bool,
) -> StepDiagnosis:
    store, notes = _as_one_stage(store)
    head, state = open_run(store)
    if state.reduced:
        raise BadInputError(
            f"{store.url} was pruned for export, so it no longer has the tokens of its steps.",
            "Without a step, `milepost diagnose` still lists the worst ones.",
        )
    if not state.plan:
        raise BadInputError(f"The data of {store.url} is not prepared yet.", f"Run: milepost prepare {store.url}")
    histories = read_histories(store, head)
    history, others = _choose_history(store, histories, step, history_number)
    data = layout.data_store(store, state.config)

    @cache
    def traced(its_step: int) -> TracedBatch:
        then = history.state_at(its_step)
        assert then.plan
        return TracedBatch(data, history.segments, its_step, then.plan.corpus, then.config.data)

    traced(step)  # A fault in the data shows before a large model is loaded.
    judge = choose_judge(
        store, head, histories, history, step, checkpoint_step=checkpoint_step, hardware=hardware, trust_code=trust_code
    )
    tokenizer = Tokenizer.fetch(data, state.plan.tokenizer)
    scored_at = cache(lambda its_step: ScoredBatch(traced(its_step), judge, tokenizer))
    scored = scored_at(step)

    trouble = history.trend.trouble_at(step)
    onset_step = trouble.first_step if trouble else step
    rows = history.rows(onset_step - STEPS_BEFORE, onset_step + STEPS_AFTER)
    by_the_metrics = partial(likely_cause, rows, onset_step, history.state_at(onset_step).config)
    cause = by_the_metrics()
    if trouble:
        trouble = trouble.replace(history=history.number)
        cause = _tested(cause, by_the_metrics(text_is_ordinary=True), trouble, judge, scored_at)
    elif judge.is_reliable and (hard := [file.file or file.source for file in scored.files if file.stands_out]):
        sentence = f"The text of {abbreviate_names(hard)} is far harder than the rest of this batch."
        cause = cause.replace(evidence=(*cause.evidence, sentence))
    near = rows if step == onset_step else history.rows(step - STEPS_AFTER, step + STEPS_AFTER)

    remedies = Remedies(store, histories, history, step, trouble, cause)
    worst_rows = tuple(_worst_rows(scored, top, tokenizer))
    return StepDiagnosis(
        run=store.url,
        step=step,
        history=history.number,
        other_histories=tuple(other.number for other in others),
        notes=(*notes, *_describe_history(histories[0], history, others, step), *_describe_gaps(worst_rows)),
        recorded=next((row.replace(layers=None) for row in near if row.step == step), None),
        trouble=trouble,
        scorer=judge.scorer,
        loss=scored.total.finite_loss,
        batch_rows=len(scored.traced.batch.rows),
        rows=worst_rows,
        files=tuple(scored.files),
        layers=_layers_near(rows + near, step, onset_step),
        cause=cause,
        suggestions=_suggestions(remedies, scored, judge, cause, rows, trouble),
    )


def _as_one_stage(store: Store) -> tuple[Store, list[str]]:
    """Each stage counts its own steps. The whole stands for the stage that has failed, or else for the latest."""
    definition = read_stages(store)
    if not definition:
        return store, []
    runs = list(read_stage_runs(store, definition.stages).values())
    failed = [run for run in runs if run.state and run.state.phase == "failed"]
    chosen = (failed or [run for run in runs if run.has_begun] or runs[:1])[-1]
    return chosen.store, [f"This is a step of the stage {chosen.stage.name}. Name another as {store.url}/NAME."]


def _choose_history(
    store: Store, histories: Sequence[History], step: int, number: int | None
) -> tuple[History, list[History]]:
    """Returns the history that is meant, and the others that have trained a step of this number.

    Whoever asks about a step that a recovery abandoned is after the batch that did the harm, and not the one that
    replaced it, unless the run has diverged on that one too. A person's rollback may have had any reason.
    """
    present = histories[0]
    state = present.state
    assert state.plan
    trained = [each for each in histories if each.after_step < step <= each.last_step]
    if number is not None and number not in [0, *(each.number for each in trained)]:
        numbers = " or ".join(str(each) for each in sorted({0, *(each.number for each in trained)}))
        raise BadInputError(f"{store.url} has no history {number} with a step {step}.", f"Give --history {numbers}.")
    trouble_now = present.trend.trouble_at(step)
    if number is not None:
        chosen = histories[number]
    elif trouble_now and trouble_now.kind == "divergence":
        chosen = present
    elif recovered := [each for each in trained if each.recovery]:
        troubles = {each.number: each.trend.trouble_at(step) for each in recovered}
        # A relapse abandons the same numbers again. The trouble that begins nearest to the step is meant.
        began = {key: trouble.first_step if trouble else -1 for key, trouble in troubles.items()}
        chosen = max(recovered, key=lambda each: began[each.number])
    elif present in trained or not trained:
        chosen = present
    else:
        chosen = trained[-1]

    first = (state.origins[0].step if state.starts_midway else 0) + 1
    if chosen is present and not first <= step <= state.plan.total_steps:
        remedy = f"Give a step from {first} to {state.plan.total_steps}."
        if 0 < step < first:
            remedy += f" The earlier ones were trained in {state.origins[0].source}."
        raise BadInputError(f"{store.url} has no step {step}.", remedy)
    return chosen, [each for each in trained if each is not chosen]


def _describe_history(present: History, history: History, others: Sequence[History], step: int) -> Iterator[str]:
    if history.number:
        yield f"This is the step {step:,} that {history.abandoned_by} abandoned, with the batch that it had then."
        assert present.state.plan
        if not takes_batch(present.segments, present.state.plan.total_steps, segment_of(history.segments, step), step):
            yield "The run has left that batch out since."
    elif step > history.last_step:
        yield f"Step {step:,} is not trained yet. This is the batch that it will have."
    if history.committed_step < step <= history.last_step:
        yield f"The run failed before step {step:,} was committed, so its metrics are not stored."
    for other in others:
        if other.number:
            yield f"For the step {step:,} that {other.abandoned_by} abandoned, add --history {other.number}."
        else:
            yield f"For the step {step:,} that the run has kept, add --history 0."


def _describe_gaps(rows: Sequence[ScoredRow]) -> Iterator[str]:
    documents = [document for row in rows for document in row.documents]
    if any(document.file is None for document in documents):
        yield "An earlier release prepared this data, and did not record which file each token came from."
    elif any(document.document is None and document.row is None for document in documents):
        yield "An earlier release prepared this data, and did not record where in its file each document is."


def _worst_rows(scored: ScoredBatch, top: int, tokenizer: Tokenizer | None) -> Iterator[ScoredRow]:
    batch = scored.traced.batch
    by_row: defaultdict[int, list[tuple[Fragment, Total]]] = defaultdict(list)
    for fragment, total in scored.fragments:
        by_row[fragment.row].append((fragment, total))
    totals = {row: Total.of([total for _, total in its]) for row, its in by_row.items()}

    def described(fragment: Fragment, total: Total) -> ScoredDocument:
        columns = fragment.columns
        is_target = batch.targets[fragment.row, columns.start : columns.stop - 1] != IGNORE
        place = scored.traced.place_of(fragment)
        return ScoredDocument(
            loss=total.finite_loss,
            bits_per_byte=total.bits_per_byte,
            targets=total.targets,
            text=marked_row(batch.rows[fragment.row, columns], is_target, tokenizer),
            source=fragment.source,
            file=fragment.file.blob.url if fragment.file else None,
            line=place.line,
            row=place.row,
            document=place.document,
            token=place.token,
            from_byte=place.from_byte,
        )

    for row in sorted(totals, key=lambda each: (scored.is_hard(totals[each]), totals[each].loss), reverse=True)[:top]:
        documents = tuple(described(*pair) for pair in by_row[row])
        yield ScoredRow(number=row + 1, loss=totals[row].finite_loss, documents=documents)


def _layers_near(rows: Sequence[StepRow], step: int, onset_step: int) -> tuple[LayerStats, ...]:
    measured = {row.step: row.layers for row in rows if row.layers}
    if not measured:
        return ()
    since_onset = [each for each in measured if each >= onset_step]
    nearest = min(since_onset or measured, key=lambda each: abs(each - step))
    earlier = [each for each in measured if each < min(nearest, onset_step)]
    return (measured[max(earlier)], measured[nearest]) if earlier else (measured[nearest],)


def _tested(
    cause: Cause, otherwise: Cause, trouble: BadSteps, judge: Judge, scored_at: Callable[[int], ScoredBatch]
) -> Cause:
    """Tests the cause against the scores of the batches with which the trouble began.

    `otherwise` is what the metrics suggest if that text is ordinary.
    """
    scorer = judge.scorer
    if scorer.usual_loss is None or not judge.is_reliable:
        return cause
    who = "By the frequency of its tokens"
    if scorer.step is not None:
        who = f"Under the healthy weights of step {scorer.step:,}"

    def describe(step: int) -> str:
        loss = scored_at(step).total.finite_loss
        its_loss = "a loss that is not finite" if loss is None else f"a loss of {loss:.2f}"
        return f"{who}, the batch of step {step:,} has {its_loss}, where {scorer.usual_loss:.2f} is usual."

    for step in range(trouble.first_step, min(trouble.first_step + _ONSET_STEPS, trouble.last_step + 1)):
        scored = scored_at(step)
        if judge.finds_hard(scored.total.loss):
            evidence = [describe(step), *_describe_culprit(scored)]
            if cause.kind == "data":
                return cause.replace(evidence=(*evidence, *cause.evidence))
            return Cause(
                kind="data",
                summary="The likely cause is bad data.",
                onset_step=trouble.first_step,
                evidence=tuple(evidence),
                remedy="Skip those batches, or leave that text out.",
            )
    if scorer.step is None or scorer.trained_on_batch:
        return cause  # Neither of these can vouch for a batch.
    ordinary = f"{describe(trouble.first_step)} So its text is not hard."
    if cause.kind == "data" and otherwise.kind == "unknown":
        summary = "The batch is ordinary, so an earlier batch or too high a learning rate had harmed the weights."
        return otherwise.replace(summary=summary, evidence=(ordinary, *cause.evidence))
    return otherwise.replace(evidence=(*otherwise.evidence, ordinary))


def _describe_culprit(scored: ScoredBatch) -> Iterator[str]:
    file = scored.files[0]
    if file.stands_out and scored.share_of_first_file >= _MOST_OF_THE_EXCESS:
        yield f"{scored.share_of_first_file:.0%} of the excess is in {file.file or file.source}."


def _suggestions(
    remedies: Remedies,
    scored: ScoredBatch,
    judge: Judge,
    cause: Cause,
    rows: Sequence[StepRow],
    trouble: BadSteps | None,
) -> tuple[Suggestion, ...]:
    found = []
    if cause.kind in ("rate", "logits"):
        before = [row for row in rows if trouble and row.step <= (cause.onset_step or trouble.first_step)]
        found.append(remedies.lower_rate(before[-1]) if before else None)
    if judge.is_reliable:
        found += [remedies.where(scored), remedies.leave_out(scored)]
    if cause.kind not in ("rate", "logits") and (trouble or judge.finds_hard(scored.total.loss)):
        found.append(remedies.skip())
    return tuple(suggestion for suggestion in found if suggestion)
