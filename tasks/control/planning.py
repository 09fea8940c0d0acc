"""Works out what a config comes to on a dataset."""

from ...core.config import Config
from ...core.config.contract import resolve, with_batch
from ...core.errors import BadInputError
from ...storage.dataset.manifest import Dataset
from ...storage.dataset.order import continued, total_steps
from ...storage.run.state import Plan


def planned(config: Config, plan: Plan, step: int, manifest: str, dataset: Dataset) -> tuple[Config, Plan]:
    """The config with its defaults resolved, and `plan` with the steps after `step` laid out anew."""
    part_tokens, words = [part.tokens for part in dataset.train], dataset.train_words
    config = with_batch(config, sum(part_tokens), words)
    segments = continued(plan.segments, step, config, manifest, part_tokens)
    total = total_steps(config, segments, step, words)
    require_future(total, step)
    plan = plan.replace(segments=segments, total_steps=total, words_per_token=words and words / sum(part_tokens))
    return resolve(config, vocabulary=dataset.vocabulary, total_steps=total), plan


def require_future(total_steps: int | None, step: int) -> None:
    if total_steps is not None and total_steps < step:
        raise BadInputError(
            f"The run would end at step {total_steps}, and is at step {step} already.",
            "Make it longer, or start from an earlier checkpoint.",
        )
