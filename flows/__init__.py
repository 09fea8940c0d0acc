"""The Prefect flows."""

from .pipeline import continue_run, prepare, pretrain
from .scoring import evaluate
from .sweeping import sweep

__all__ = ["continue_run", "evaluate", "prepare", "pretrain", "sweep"]
