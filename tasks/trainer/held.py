"""The run that a trainer has in its memory."""

import shlex
from dataclasses import dataclass

from ...core.config import Config
from ...core.config.contract import differences
from ...core.errors import DivergedError
from ...model.training.trainer import Trainer
from ...storage.dataset.batches import Batches
from ...storage.store import Store
from .protocol import Load


@dataclass
class Held:
    source: Load
    store: Store
    data: Store
    trainer: Trainer
    batches: Batches
    step: int
    saved_step: int
    checkpoint_id: str | None
    """This names the checkpoint last loaded or saved. It is None for the initial weights."""
    saved_config: Config
    """A rollback to that checkpoint restores this config."""
    changed: bool = False

    def mark_saved(self, checkpoint_id: str) -> None:
        self.checkpoint_id, self.changed, self.saved_step = checkpoint_id, False, self.step
        self.saved_config = self.source.config

    def diverged(self, step: int, cause: str) -> DivergedError:
        run, committed, config = self.store.url, self.saved_step, self.source.config
        # A rollback counts batches in the size that it restores.
        batches = -(-(step - committed) * config.train.step_tokens // self.saved_config.train.step_tokens)
        target = shlex.quote(f"{run}@{committed}")
        remedy = f"To pass over that data, run: milepost rollback {target} --skip-batches {batches}"
        if undone := "; ".join(map(str, differences(self.saved_config, config))):
            remedy += f"\nThat undoes the amendment at step {committed}, so give it again: {undone}."
        return DivergedError(
            f"Training diverged at step {step}: {cause} Step {committed} is intact.",
            f"{remedy}\nIf it diverges again, lower train.optimizer.lr with --amend.",
        )
