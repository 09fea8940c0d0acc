"""Answers a task's requests in batches, on all the ranks together. The first rank asks, and the others serve."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...core.records import Sampling
from ...data.tokenizer.tokenizer import Tokenizer
from ...model.network.generation import choose
from ...model.training.language_model import LanguageModel
from ..checkpoint_reader import Usage

_MOST_LOGITS = 1 << 27
_MOST_GENERATING_ROWS = 64


class CutShortError(Exception):
    """It is time to stop. Every rank raises this at the same point."""


class Continuation(NamedTuple):
    ids: list[int]
    scored: int
    """This many of the last ids are scored."""


class Prompt(NamedTuple):
    ids: list[int]
    until: list[str]
    sampling: Sampling


class Batcher:
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, usage: Usage, may_go_on: Callable[[], bool]) -> None:
        self.tokenizer, self.context, self.precision = tokenizer, usage.context, model.machine.precision
        self._stops = {tokenizer.end_of_text, *usage.stops}
        self.rank, self.is_out_of_step = model.distributed.rank, False
        """That is so after an error amid the ranks' shared work, from which only a new trainer recovers."""
        self._model, self._distributed, self._may_go_on = model, model.distributed, may_go_on
        self._tokens = model.machine.micro_batch_rows * model.machine.seq_len
        self._tokens = min(self._tokens, _MOST_LOGITS // (model.config.model.vocab_size or 1))

    def log_likelihoods(self, requests: list[Continuation]) -> list[tuple[float, bool]]:
        """Gives each continuation's log-likelihood, and whether it is the greedy one."""
        return [(total, bool(greedy)) for total, greedy in self._answer(self._distributed.broadcast(requests))]

    def completions(self, requests: list[Prompt]) -> list[list[int]]:
        answers = self._answer(self._distributed.broadcast(requests))
        return [[int(token) - 1 for token in answer if token] for answer in answers]

    def serve(self) -> None:
        """A later rank takes its share of each list of requests, until it is dismissed."""
        while (requests := self._distributed.broadcast(None)) is not None:
            self._answer(requests)

    def dismiss(self) -> None:
        self._distributed.broadcast(None)

    def _answer(self, requests: Sequence[Any]) -> list[list[float]]:
        """Each rank fills in its own rows of a table, and a sum joins them."""
        if not requests:
            return []
        generates = isinstance(requests[0], Prompt)
        width = max(request.sampling.max_tokens for request in requests) if generates else 2
        table = torch.zeros(len(requests), width, dtype=torch.float64)
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].ids))
        rank, size, done = self._distributed.rank, self._distributed.size, 0
        self.is_out_of_step = size > 1
        while done < len(order):
            self._require_time()
            rows = max(1, self._tokens // (len(requests[order[done]].ids) + width * generates))
            rows = min(rows, _MOST_GENERATING_ROWS) if generates else rows
            own, done = order[done : done + rows * size][rank::size], done + rows * size
            # Under FSDP every rank must take part in each forward pass, so one with nothing left repeats a request.
            batch = [requests[index] for index in own or order[-1:]]
            with self._model.autocast():
                answers = self._generate(batch) if generates else self._score(batch)
            for index, answer in zip(own, answers, strict=False):
                table[index, : len(answer)] = torch.tensor(answer, dtype=torch.float64)
        joined: list[list[float]] = self._distributed.all_reduce(table).tolist()
        self.is_out_of_step = False
        return joined

    def _require_time(self) -> None:
        if not self._may_go_on():
            raise CutShortError

    def _score(self, batch: list[Continuation]) -> list[list[float]]:
        """Padding goes on the right, where no earlier token can see it.

        Rows that only pad the vocabulary take no part, as in an export.
        """
        inputs = [torch.tensor(request.ids[:-1]) for request in batch]
        logits, answers = self._model.logits(torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)), []
        for row, (ids, scored) in zip(logits, batch, strict=True):
            scores = row[len(ids) - 1 - scored : len(ids) - 1, : self.tokenizer.vocabulary].float().log_softmax(-1)
            targets = torch.tensor(ids[len(ids) - scored :], device=scores.device, dtype=torch.long)
            answers.append(
                torch.stack([scores.gather(1, targets[:, None]).sum(), (scores.argmax(-1) == targets).all()])
            )
        found: list[list[float]] = torch.stack(answers).tolist()
        return found

    def _generate(self, batch: list[Prompt]) -> list[list[float]]:
        """All rows start at the shortest prompt's end, and a longer one is fed its own tokens, so none needs padding.

        The ids that are returned are one too high, since 0 stands for none.
        """
        rows, read = [list(prompt.ids) for prompt in batch], 0
        length, ended = min(map(len, rows)), [False] * len(batch)
        caches = self._model.network.new_caches(max(len(it.ids) + it.sampling.max_tokens for it in batch))
        generators = [torch.Generator().manual_seed(prompt.sampling.seed) for prompt in batch]
        while self._distributed.any(not all(ended))[0]:
            self._require_time()
            if all(ended):
                self._model.logits(torch.zeros(1, 1, dtype=torch.long))  # Another rank is still writing.
                continue
            ids = torch.tensor([(row + [0] * (length - len(row)))[read:length] for row in rows])
            scores = self._model.logits(ids, caches=caches)[:, -1, : self.tokenizer.vocabulary].float().cpu()
            scores[:, self.tokenizer.gaps] = -torch.inf
            for index, (row, prompt) in enumerate(zip(rows, batch, strict=True)):
                if len(row) == length and not ended[index]:
                    row.append(choose(scores[index], prompt.sampling, generators[index]))
                    ended[index] = self._has_ended(row[len(prompt.ids) :], prompt)
            read, length = length if caches else 0, length + 1
        return [[token + 1.0 for token in row[len(prompt.ids) :]] for row, prompt in zip(rows, batch, strict=True)]

    def _has_ended(self, new: list[int], prompt: Prompt) -> bool:
        if len(new) == prompt.sampling.max_tokens or new[-1] in self._stops:
            return True
        text = self.tokenizer.decode(new)
        return any(stop in text for stop in prompt.until if stop)
