"""Frozen records that cross between the model, the store and the stages."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

IGNORE = -100
"""A target that takes no part in the loss."""

Precision = Literal["fp32", "bf16", "fp16"]


class Record(BaseModel):
    # Schemas are built on first use, which keeps `milepost status` quick to start.
    model_config = ConfigDict(frozen=True, defer_build=True)

    format_version: ClassVar[int] = 1
    """The format in which a file of this kind is written: the oldest whose readers understand all of it."""

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class StepRow(Record):
    """What one training step measured. Steps count from 1."""

    step: int
    loss: float | None
    """Null where it was not finite."""
    lr: float
    grad_norm: float | None
    """Before clipping."""
    tokens: int
    """Trained on so far, this step included."""
    seq_len: int
    targets: int
    """Tokens of this step that took part in the loss."""
    epochs: float
    words: int | None
    """Trained on so far, from the dataset's words per token. Null for tokens made elsewhere."""
    dropout: float
    auxiliary_loss: float | None
    """Of a user's network. It is trained on, and is no part of `loss`."""
    skipped: str | None
    """Why the weights were left as they were, if they were."""
    seconds: float
    tokens_per_second: float
    mfu: float | None
    """The share of the devices' peak arithmetic that the model used, where that peak is known."""
    peak_memory_bytes: int


class Sample(Record):
    prompt: str
    text: str


class Evaluation(Record):
    loss: float
    """Nats a token."""
    perplexity: float
    bits_per_byte: float | None
    """Null without a tokenizer."""
    tokens: int
    loss_by_source: dict[str, float] = {}
    """Where there are several."""
    samples: tuple[Sample, ...] = ()

    @classmethod
    def from_sums(cls, nats: float, tokens: int, text_bytes: int) -> Self:
        return cls(
            loss=nats / tokens,
            perplexity=perplexity(nats / tokens),
            bits_per_byte=nats / math.log(2) / text_bytes if text_bytes else None,
            tokens=tokens,
        )


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700.0))  # a float overflows past e^709


class Machine(Record):
    """Everything outside the contract that can change the rounding of a step."""

    device: str
    device_name: str
    processes: int = 1
    parallel: Literal["ddp", "fsdp"] | None = None
    threads: int
    precision: Precision
    micro_batch_rows: int
    seq_len: int
    """The length that `micro_batch_rows` was fitted to."""
    compile: bool
    deterministic: bool = False
    torch_version: str
    milepost_version: str
    code_sha256: str
    network_sha256: str | None = None
    """Of the source of `model.factory`."""


class RunningMoments(Record):
    count: int = 0
    mean: float = 0.0
    variance: float = 0.0


class StepState(Record):
    """The state, besides tensors, that carries from one step to the next."""

    loss_scale: float = 2.0**16
    """Used under fp16 only, and carried unchanged through other precisions."""
    steps_at_scale: int = 0
    skipped_in_a_row: int = 0
    averaged: int = 0
    """Copies of the weights in their average."""
    loss: RunningMoments = RunningMoments()
    grad_norm: RunningMoments = RunningMoments()


class Clock(Record):
    """Lets a schedule go on from where it stood when the number of steps changed under it."""

    after_step: int
    done: float
    """The schedule's own steps up to then. What is left of them is spread evenly over the run's remaining steps."""
    total: float


class Rewarmup(Record):
    """A straight line up to the schedule, where an amendment would have made the learning rate jump."""

    after_step: int
    steps: int
    from_ratio: float


class Timeline(Record):
    """What amendments have done to the schedules. In a run without any, they follow the step itself."""

    rate: Clock | None = None
    """For the learning rate and the weight average."""
    progress: Clock | None = None
    """For dropout and a network's `set_progress`."""
    rewarmup: Rewarmup | None = None


class DatasetSummary(Record):
    fingerprint: str
    documents: int
    train_tokens: int
    validation_tokens: int
    skipped: int
    """Records and files that were left out."""
    skipped_by_reason: dict[str, int]


class Sampling(Record):
    max_tokens: int = Field(200, ge=1)
    temperature: float = Field(0.8, ge=0, allow_inf_nan=False)
    """0 always takes the likeliest token."""
    top_k: int = Field(50, ge=0)
    """0 means no limit."""
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)
