"""The `diagnose` command.

A batch is a user's text, and may hold anything. Each of its lines is printed behind a bar, and a name is kept to one
line, so that neither can pass for a line of ours, such as a command to run.
"""

import shlex
from collections.abc import Iterator
from textwrap import TextWrapper

from .. import api
from ..core.config.loading import as_options
from ..core.records import LayerStats
from ..core.text import counted
from .options import Device, Json, Run, TrustCode
from .output import one_line, say, show_fields, show_json, show_table

_WIDTH = 100
# The terminal gets this much. --json has every file and document, and all of the text.
_SHOWN_FILES = 10
_SHOWN_DOCUMENTS = 3
_SHOWN_CHARACTERS = 300
_SHOWN_LINES = 4
_FIGURES = {
    "weight_norm": "Weights",
    "grad_norm": "Gradient",
    "update_ratio": "Update / weights",
    "activation_rms": "Activations",
    "max_attention_logit": "Attention logit",
}


def diagnose(
    run: Run,
    step: int | None = None,
    /,
    *,
    top: int | None = None,
    history: int | None = None,
    checkpoint: int | None = None,
    device: Device = "auto",
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """List a run's worst steps, or show the text and the cause behind one.

    Args:
        step: Show this step's rows by loss, with their files, and its layers' statistics.
        top: Show this many steps, or rows. The default is 10 steps, or 5 rows.
        history: Which batch is meant, if the step was trained more than once. 0 is the one that the run has kept.
        checkpoint: Score with the weights of this step. The default is healthy ones that have not seen the batch.
    """
    hardware = {"device": device}
    found = api.diagnose(
        run, step, top=top, history=history, checkpoint=checkpoint, hardware=hardware, trust_code=trust_code
    )
    if as_json:
        show_json(found)
    elif isinstance(found, api.StepDiagnosis):
        _show_step(found)
    elif found.runs:
        for member in found.runs:
            say(f"== {one_line(member.run)}\n")
            _show_worst(member)
            say()
    else:
        _show_worst(found)


def _show_worst(found: api.WorstSteps) -> None:
    if not found.worst:
        say("No step is above the trend of the loss." if found.steps else "No step is trained yet.")
        return
    if found.worst[0].kind == "ordinary":
        say(f"None of the {counted(found.steps, 'step')} stands out. These are furthest above the trend:\n")
    rows = []
    for bad in found.worst:
        remarks = [_describe_kind(bad)]
        if bad.history:
            remarks.append(f"abandoned by {found.histories[bad.history]}")
        rows.append((_describe_steps(bad), _loss(bad.loss, "-"), _loss(bad.trend, "-"), ", ".join(remarks)))
    show_table(("Steps", "Highest loss", "Trend", "What happened"), rows)
    if found.more:
        say(f"And {found.more:,} more. --top shows them.")

    for bad in found.worst:
        if bad.cause:
            say(f"\nSteps {_describe_steps(bad)}, by the metrics alone:")
            _show_cause(bad.cause)
    worst = found.worst[0]
    command = f"milepost diagnose {shlex.quote(found.run)} {worst.first_step}"
    if found.histories:
        command += f" --history {worst.history}"
    say(f"\nTo score the text of a step, run:\n  {one_line(command)}")


def _describe_steps(bad: api.BadSteps) -> str:
    return f"{bad.first_step}" if bad.first_step == bad.last_step else f"{bad.first_step}-{bad.last_step}"


def _describe_kind(bad: api.BadSteps) -> str:
    if bad.kind == "skipped":
        return f"skipped ({bad.skip_reason})"
    remarks: list[str] = ["within the noise" if bad.kind == "ordinary" else bad.kind]
    if bad.skipped:
        remarks.append(f"{bad.skipped:,} skipped ({bad.skip_reason})")
    if bad.kind == "rise" and bad.healed:
        remarks.append("healed")
    return ", ".join(remarks)


def _loss(loss: float | None, missing: str = "not finite") -> str:
    return missing if loss is None else f"{loss:,.2f}"


def _paragraph(text: str, bullet: str = "") -> str:
    indent = " " * len(bullet)
    wrapper = TextWrapper(_WIDTH, bullet, indent, break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(one_line(text))


def _show_cause(cause: api.Cause) -> None:
    say(_paragraph(cause.summary))
    for sentence in cause.evidence:
        say(_paragraph(sentence, "- "))


def _show_step(found: api.StepDiagnosis) -> None:
    for note in found.notes:
        say(_paragraph(note))
    if found.notes:
        say()
    trouble = found.trouble
    batch_loss = _loss(found.loss)
    if found.scorer.usual_loss is not None:
        batch_loss += f", where {found.scorer.usual_loss:.2f} is usual"
    show_fields(
        {
            "step": f"{found.step:,}",
            "in training": found.recorded and _describe_recorded(found.recorded),
            "part of": trouble and f"{_describe_steps(trouble)}: {_describe_kind(trouble)}",
            "scored with": _paragraph(found.scorer.description),
            "its loss": batch_loss,
        }
    )

    say(f"\nThe hardest {len(found.rows):,} of {counted(found.batch_rows, 'row')}:")
    for row in found.rows:
        _show_row(row)
    say()
    _show_files(found.files)
    say()
    _show_layers(found.layers)
    say()
    _show_cause(found.cause)
    if found.cause.kind == "logits":  # The other remedies are among the suggestions, if they apply to this run.
        say(_paragraph(found.cause.remedy))
    for number, suggestion in enumerate(found.suggestions):
        say()
        say(_paragraph(f"Or: {suggestion.text}" if number else f"What to do: {suggestion.text}"))
        if suggestion.commands:
            say("Then run:" if suggestion.kind == "leave out" else "Run:")
        for command in suggestion.commands:
            say(f"  {one_line(command)}")
        if suggestion.settings and not suggestion.commands:
            say(f"In a new run, add:\n  {one_line(as_options(suggestion.settings))}")


def _describe_recorded(row: api.StepRow) -> str:
    text = f"loss {_loss(row.loss)}, gradient norm {_loss(row.grad_norm)}, learning rate {row.lr:.3g}"
    return f"{text}, skipped ({row.skipped})" if row.skipped else text


def _show_row(row: api.ScoredRow) -> None:
    say(f"\n--- row {row.number}, loss {_loss(row.loss)} ---")

    def nats(document: api.ScoredDocument) -> float:
        return float("inf") if document.loss is None else document.loss * document.targets

    hardest = sorted(row.documents, key=nats, reverse=True)[:_SHOWN_DOCUMENTS]
    for document in hardest:
        origin = ", ".join(filter(None, [document.source, document.file, _describe_place(document)]))
        per_byte = "" if document.bits_per_byte is None else f" ({document.bits_per_byte:.2f} bits/byte)"
        say(f"{_loss(document.loss)}{per_byte} on {counted(document.targets, 'token')} of {one_line(origin)}")
        for line in _start_of(document.text):
            say(f"  │ {line}")
    if len(row.documents) > len(hardest):
        say(f"And {counted(len(row.documents) - len(hardest), 'more document')}.")


def _describe_place(document: api.ScoredDocument) -> str:
    if document.row:
        return f"row {document.row}"
    if document.line == document.document and document.line:
        text = f"line {document.line}"
    elif document.line:  # An array of JSON may be all on one line.
        text = f"line {document.line} (document {document.document})"
    elif document.document:
        text = f"document {document.document}, token {document.token}"
    else:
        return ""
    return f"{text} from byte {document.from_byte}" if document.from_byte else text


def _start_of(text: str) -> Iterator[str]:
    shown = "\n".join(text[:_SHOWN_CHARACTERS].split("\n")[:_SHOWN_LINES])
    yield from (shown if shown == text else f"{shown}…").split("\n")


def _show_files(files: tuple[api.FileLoss, ...]) -> None:
    targets = sum(file.targets for file in files)
    rows = [
        (
            _loss(file.loss),
            _loss(file.bits_per_byte, "-"),
            f"{file.targets / targets:.1%}",
            f"{file.documents:,}",
            file.source,
            file.file or "-",
            "<- stands out" if file.stands_out else "",
        )
        for file in files[:_SHOWN_FILES]
    ]
    show_table(("Loss", "Bits/byte", "Tokens", "Documents", "Source", "File", ""), rows)
    if len(files) > len(rows):
        say(f"And {counted(len(files) - len(rows), 'more file')}.")


def _show_layers(measured: tuple[LayerStats, ...]) -> None:
    if not measured:
        say("The run has no statistics of its layers near this step.")
        return

    def cell(values: list[float | None]) -> str:
        return " -> ".join(f"{value:.3g}" for value in values if value is not None) or "-"

    say(f"The layers at step {' -> '.join(f'{stats.step:,}' for stats in measured)}:")
    rows = [
        (name, *(cell([getattr(stats, figure)[layer] for stats in measured]) for figure in _FIGURES))
        for layer, name in enumerate(measured[-1].names)
    ]
    show_table(("Layer", *_FIGURES.values()), rows)
    say(f"Largest output logit: {cell([stats.max_output_logit for stats in measured])}")
