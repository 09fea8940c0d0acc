"""Settings for what a run prints and where else it reports."""

from typing import Literal

from .fields import NonNegative, Section, Text


class Log(Section):
    every_seconds: NonNegative = 10.0
    """Progress lines are this many seconds apart, where there is no terminal for a progress bar."""
    format: Literal["text", "json"] = "text"
    """With `json`, each line of the log is one object."""
    tensorboard: bool = False
    """Keep TensorBoard event files in the run's `tensorboard` folder."""
    wandb_project: Text | None = None
    """Send metrics to this Weights & Biases project. The account and the mode come from W&B's own variables."""
