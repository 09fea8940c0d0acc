"""Works out what a config comes to on a dataset."""

from collections.abc import Sequence
from typing import NamedTuple

from ...core.config import Config
from ...core.config.contract import resolve, with_batch
from ...core.errors import BadInputError
from ...storage.dataset.manifest import Dataset
from ...storage.dataset.order import Segments, continued, total_steps
from ...storage.run.state import Plan


class Course(NamedTuple):
    config: Config
    """With its defaults resolved."""
    segments: Segments
    total_steps: int


def lay_out(
    config: Config,
    earlier: Segments,
    step: int,
    manifest: str,
    part_tokens: Sequence[int],
    words: int | None,
    vocabulary: int,
) -> Course:
    """The steps after `step`, on a dataset of that size. Those up to it keep their `earlier` segments."""
    config = with_batch(config, sum(part_tokens), words)
    segments = continued(earlier, step, config, manifest, part_tokens)
    total = total_steps(config, segments, step, words)
    return Course(resolve(config, vocabulary=vocabulary, total_steps=total), segments, total)


def planned(config: Config, plan: Plan, step: int, manifest: str, dataset: Dataset) -> tuple[Config, Plan]:
    """The config with its defaults resolved, and `plan` with the steps after `step` laid out anew."""
    part_tokens, words = [part.tokens for part in dataset.train], dataset.train_words
    config, segments, total = lay_out(config, plan.segments, step, manifest, part_tokens, words, dataset.vocabulary)
    require_future(total, step)
    return config, plan.replace(
        segments=segments, total_steps=total, words_per_token=words and words / sum(part_tokens)
    )


def require_future(total_steps: int | None, step: int) -> None:
    if total_steps is not None and total_steps < step:
        raise BadInputError(
            f"The run would end at step {total_steps}, and is at step {step} already.",
            "Make it longer, or start from an earlier checkpoint.",
        )
