"""Commands that use a checkpoint."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from .. import api
from ..core.config.loading import parse_yaml
from ..core.text import printable
from .options import Checkpoint, Device, Json, TrustCode
from .output import say, show_error, show_fields, show_json


def evaluate(
    checkpoint: Checkpoint,
    /,
    *,
    data: str | None = None,
    tokens: str | None = None,
    tasks: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    task_examples: str = "all",
    task_shots: int | None = None,
    device: Device = "auto",
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Score a checkpoint: loss, perplexity and bits per byte.

    Args:
        data: A file, folder, glob or URL, or a source in braces. The default is the run's validation split.
        tokens: At most this many, as in 1M, or "all".
        tasks: Also score these tasks of lm-evaluation-harness, as in piqa,my_task.yaml.
        task_examples: Score only the first this many examples of each task.
        task_shots: Each question follows this many solved ones. The default is the task's own number.
    """
    source = parse_yaml(data, "--data") if data and data.startswith("{") else data
    found = api.evaluate(
        checkpoint,
        source,
        tokens=tokens,
        hardware={"device": device},
        trust_code=trust_code,
        tasks=",".join(tasks or ()),
        task_examples=task_examples,
        task_shots=task_shots,
    )
    if as_json:
        return show_json(found.model_dump(mode="json", exclude={"samples"}))
    if isinstance(found, api.TaskEvaluation):
        return show_fields(found.shown)
    by_source = {f"loss on {name}": f"{loss:.4f}" for name, loss in found.loss_by_source.items()}
    show_fields(found.shown | by_source | {"tokens": f"{found.tokens:,}"})


def sample(
    checkpoint: Checkpoint,
    /,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True, show_default=False)] = "",
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 50,
    top_p: float = 1.0,
    seed: int = 0,
    device: Device = "auto",
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Generate text.

    Args:
        prompt: The text to continue. Without one, a new document starts.
        max_tokens: Stop after this many, if the document has not ended.
        temperature: 0 always takes the likeliest token.
        top_k: Choose among this many tokens. 0 is no limit.
        top_p: Choose among the likeliest tokens that make up this much probability.
        seed: The same seed gives the same text.
    """
    text = api.sample(
        checkpoint,
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        hardware={"device": device},
        trust_code=trust_code,
    )
    show_json({"prompt": prompt, "text": text}) if as_json else say(prompt + text)


def chat(
    checkpoint: Checkpoint,
    /,
    *,
    message: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    system: str | None = None,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 50,
    top_p: float = 1.0,
    seed: int = 0,
    device: Device = "auto",
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Talk to a checkpoint. Each line is a message, and Ctrl-D ends the conversation.

    Args:
        message: Print the answer to this, and end.
        system: The system prompt.
        max_tokens: An answer has at most this many.
        temperature: 0 always takes the likeliest token.
        top_k: Choose among this many tokens. 0 is no limit.
        top_p: Choose among the likeliest tokens that make up this much probability.
        seed: The same seed gives the same answers.
    """
    conversation = api.chat(
        checkpoint,
        system=system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        hardware={"device": device},
        trust_code=trust_code,
    )
    is_typed = message is None and sys.stdin.isatty()
    for line in _lines(is_typed) if message is None else [message]:
        try:
            for piece in conversation.stream(line):
                if not as_json:
                    print(printable(piece), end="", flush=True)
        except (KeyboardInterrupt, api.BadInputError) as error:
            if not is_typed:
                raise
            if isinstance(error, api.BadInputError):  # Neither is a reason to lose the conversation.
                show_error(error)
        if not as_json:
            print(flush=True)
    if as_json:
        messages = conversation.messages
        show_json({"text": messages[-1]["content"] if len(messages) > 1 else "", "messages": messages})


def _lines(is_typed: bool) -> Iterator[str]:
    with suppress(ImportError):
        if is_typed:
            importlib.import_module("readline")  # Importing it gives `input` its editing keys and history.
    with suppress(EOFError, *[KeyboardInterrupt] * is_typed):
        while True:
            if line := input("> " if is_typed else "").strip():
                yield line
