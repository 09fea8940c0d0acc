"""Talks to a checkpoint, through its run's chat template."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..core.records import Sampling
from .models import sampling_in
from .training import Path

if TYPE_CHECKING:
    from ..runtime.inference import LoadedCheckpoint


class Chat:
    """A conversation. It remembers what was said, and `chat` makes one."""

    def __init__(self, loaded: "LoadedCheckpoint", system: str | None, sampling: Sampling) -> None:
        self._loaded = loaded
        self._sampling = sampling
        self.messages: list[dict[str, str]] = [{"role": "system", "content": system}] if system else []

    def say(self, message: str) -> str:
        """Returns the answer."""
        return "".join(self.stream(message))

    def stream(self, message: str) -> Iterator[str]:
        """Yields the answer as it is written. If it is cut off, the conversation keeps as much as there is."""
        from ..runtime import inference

        asked = {"role": "user", "content": message}
        answer = {"role": "assistant", "content": ""}
        pieces = inference.answer(self._loaded, [*self.messages, asked], self._sampling)
        self.messages += [asked, answer]
        for piece in pieces:
            answer["content"] += piece
            yield piece


def chat(
    checkpoint: Path,
    *,
    system: str | None = None,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 50,
    top_p: float = 1.0,
    seed: int = 0,
    hardware: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Chat:
    """Loads the checkpoint, and starts a conversation. The options are those of `sample`, for each answer."""
    sampling = sampling_in(locals())
    from ..runtime import inference  # It loads torch, which a bad option need not wait for.

    return Chat(inference.load_checkpoint(os.fspath(checkpoint), hardware, trust_code), system, sampling)
