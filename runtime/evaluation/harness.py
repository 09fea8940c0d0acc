"""Runs a task through the harness, with our model as its `LM`, and names the results."""

import math
import re
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import lm_eval.evaluator
from lm_eval.api.metrics import bootstrap_stderr
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ...core.records import Sampling, TaskScores
from .batching import Batcher, Continuation, Prompt
from .task_data import Fetched, build, harness

_BOOTSTRAPS = 1000
_RATIOS = ("bits_per_byte", "byte_perplexity", "word_perplexity")


class _Model(TemplateLM):  # type: ignore[misc]
    """It cuts and joins text as the harness's own `hf` model does, so the two give the same scores.

    The one exception is an answer that shares a token with its context, of which the harness leaves that part unscored.
    """

    def __init__(self, batcher: Batcher) -> None:
        super().__init__()
        self._batcher, self._tokenizer, self._context = batcher, batcher.tokenizer, batcher.context

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_of_text

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.added_tokens.get(self._tokenizer.bos_name or "", self.eot_token_id)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        begin = () if add_special_tokens is False else self._tokenizer.begin
        return [*begin, *self._tokenizer.encode_by_reference([string]).ids.tolist()]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        """Scoring starts at the first token that an answer changes: "The ott" and "er" are scored on " otter".

        All the choices of a question start at the same token, so that they compete on the same text.
        """
        encoded = []
        starts: dict[tuple[Any, ...], int] = {}
        for request in requests:
            context, answer = request.args
            alone, whole = self._alone_and_with(context, answer)
            if whole == alone:
                raise ValueError(f"the answer {answer!r} of document {request.doc_id} has no token to score")
            question = request.task_name, request.doc_id, context
            starts[question] = min(starts.get(question, len(alone)), _shared_length(alone, whole))
            encoded.append((question, whole))
        return self._loglikelihood_tokens(
            [(question, whole[: starts[question]], whole[starts[question] :]) for question, whole in encoded]
        )

    def _alone_and_with(self, context: str, answer: str) -> tuple[list[int], list[int]]:
        """Returns the ids of the context, and of both. White space that ends the context belongs to the answer."""
        if not context:
            return [], self.tok_encode(answer, add_special_tokens=False)
        return self.tok_encode(context.rstrip()), self.tok_encode(context + answer)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        if (longest := max((len(continuation) for _, _, continuation in requests), default=0)) > self._context:
            raise ValueError(f"an answer has {longest:,} tokens, and the model's context is {self._context:,}")
        pairs = (((context or [self.prefix_token_id]) + answer, len(answer)) for _, context, answer in requests)
        return self._batcher.log_likelihoods([Continuation(ids[-self._context - 1 :], scored) for ids, scored in pairs])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        windows = [
            (number, *make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(*request.args), self.prefix_token_id, self._context, 1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, *_), (total, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += total
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        prompts = [self._prompt(text, options, seed) for seed, (text, options) in enumerate(it.args for it in requests)]
        special = set(self._tokenizer.special_tokens.values())
        texts = (
            self._tokenizer.decode([it for it in ids if it not in special])
            for ids in self._batcher.completions(prompts)
        )
        return [
            postprocess_generated_text(text, prompt.until, None) for text, prompt in zip(texts, prompts, strict=True)
        ]

    def _prompt(self, text: str, options: dict[str, Any], seed: int) -> Prompt:
        options = normalize_gen_kwargs(options)
        # The harness refuses a limit that leaves no room for the prompt, which a small model's context often does.
        most = options["max_gen_toks"] if options["max_gen_toks"] < self._context else self._context // 2
        temperature = options.get("temperature", 1.0) if options["do_sample"] else 0
        sampling = Sampling(
            max_tokens=most,
            temperature=temperature,
            seed=seed,
            **{it: options[it] for it in ("top_k", "top_p") if it in options},
        )
        return Prompt(
            self.tok_encode(text)[most - self._context :] or [self.prefix_token_id], options["until"], sampling
        )


def _shared_length(alone: list[int], whole: list[int]) -> int:
    """Counts the ids with which both begin. The last id of `whole` is always left to be scored."""
    most = min(len(alone), len(whole) - 1)
    return next((place for place in range(most) if alone[place] != whole[place]), most)


def score(fetched: Fetched, batcher: Batcher, examples: int | None, shots: int | None) -> TaskScores:
    """A group that has scores of its own stands for its tasks, which may be very many."""
    with harness():
        built = build(fetched, shots)
        unsafe = fetched.definition.runs_answers
        found = lm_eval.evaluator.evaluate(
            _Model(batcher), built, limit=examples, bootstrap_iters=_BOOTSTRAPS, confirm_run_unsafe_code=unsafe
        )
        scores: TaskScores = {}
        within: set[str] = set()
        for name, result in found["results"].items():
            group = built["groups"].get(name)
            tasks = group.get_all_tasks() if group else [built["tasks"][name]]
            if figures := dict(_figures(result, tasks, found["samples"])):
                scores[name] = figures
                within |= (
                    {it.task_name for it in tasks} | {it.name for it in group.get_all_groups()} if group else set()
                )
    return {_plain(name): figures for name, figures in scores.items() if name not in within}


def _figures(result: dict[str, Any], tasks: list[Any], samples: dict[str, list[Any]]) -> Iterator[tuple[str, float]]:
    """A metric is named after its filter too, where the task has several."""
    keys = [key.partition(",")[::2] for key, value in result.items() if "," in key and _is_number(value)]
    if not (keys := [(metric, filter_) for metric, filter_ in keys if not metric.endswith("_stderr")]):
        return
    examples = [
        (task, it)
        for task in tasks
        for it in samples[task.task_name]
        if it["filter"] == samples[task.task_name][0]["filter"]
    ]
    for metric, filter_ in keys:
        name = _plain(metric if len({each for _, each in keys}) == 1 else f"{metric}:{filter_}")
        stderr = result.get(f"{metric}_stderr,{filter_}")
        if metric in _RATIOS and len(tasks) == 1 and len(examples) > 1:  # The harness gives these none.
            stderr = bootstrap_stderr(tasks[0].aggregation()[metric], [it[metric] for _, it in examples], _BOOTSTRAPS)
        figures = {
            name: result[f"{metric},{filter_}"],
            f"{name}_stderr": stderr,
            f"{name}_chance": _chance(metric, examples),
        }
        yield from ((key, float(value)) for key, value in figures.items() if value is not None and _is_number(value))
    yield "examples", len(examples)
    yield "shots", max(task.get_config("num_fewshot") for task in tasks)


def _chance(metric: str, examples: list[tuple[Any, Any]]) -> float | None:
    """A blind guess picks one of the choices, and is all but never right without any."""
    if metric not in ("acc", "acc_norm", "acc_bytes", "acc_mutual_info", "exact_match"):
        return None
    return fmean(
        1 / len(task.doc_to_choice(it["doc"])) if task.OUTPUT_TYPE == "multiple_choice" else 0 for task, it in examples
    )


def _is_number(value: Any) -> bool:
    return not isinstance(value, str | list | dict | None) and math.isfinite(value)


def _plain(name: str) -> str:
    """Names go into Markdown and into other tools' keys."""
    return re.sub(r"[^\w.:+-]", "_", name)
