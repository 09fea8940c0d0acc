"""Settings for training: its length, batches, optimizer and schedule.

All but the limits, `on_divergence` and `scale_to_length` belong to a run's contract. Muon's and AdamW's learning rates
are far apart, so `lr` is refused without the optimizer's name. The docstring of each setting is its entry in
docs/reference/config.md.
"""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from ..presets import SIZES, optimizer_for
from .fields import BelowOne, Count, CountOrAuto, CountOrZero, NonNegative, Positive, Ratio, Section, ZonedTime, as_list

LENGTH_KEYS = ("steps", "tokens", "epochs", "words")
WARMUP_KEYS = ("warmup_steps", "warmup_ratio")
LIMIT_KEYS = ("finish_by", "max_cost")
FREE_KEYS = ("on_divergence", *LIMIT_KEYS)
"""These settings of `train` may change at any resume."""

Role = Literal["matrices", "embedding", "head", "vectors"]
Scalable = Literal["batch_tokens", "lr", "embedding_lr", "head_lr", "weight_decay"]
SCALABLE: tuple[Scalable, ...] = get_args(Scalable)


class Optimizer(Section):
    name: Literal["muon", "adamw"] = "muon"
    """Muon trains the blocks' matrices, and leaves the embedding, head and norms to AdamW."""
    lr: Positive
    """This is the peak learning rate, and needs `name`. A short run gets 0.02 for Muon, and 5e-4 for AdamW at 768."""
    embedding_lr: Positive | None = None
    """This is the embedding's peak learning rate. Under Muon the default follows the width. Null means `lr`."""
    head_lr: Positive | None = None
    """This is the peak learning rate of the head, the norms and a tied embedding. It defaults as above."""
    weight_decay: NonNegative
    """Each step shrinks weights by this times the learning rate. AdamW's default is 0.1. Muon's follows the length."""
    decay: Annotated[tuple[Role, ...], BeforeValidator(as_list)] = ("matrices",)
    """These weights decay. `vectors` are norms and biases, and a tied embedding counts as the `head`."""
    momentum: BelowOne
    """This is Muon's momentum. The default is 0.9 up to a width of 512, then 0.95."""
    betas: tuple[BelowOne, BelowOne]
    """AdamW's two moments decay at these rates. The default is [0.8, 0.99] beside Muon, and [0.9, 0.95] alone."""
    eps: Positive = 1e-8
    """AdamW adds this to the root of its second moment."""

    @model_validator(mode="before")
    @classmethod
    def _fill_rates(cls, value: Any) -> Any:
        given = {} if value is None else value
        if not isinstance(given, dict):
            return value
        if "lr" in given and "name" not in given:
            raise ValueError("`lr` needs `name: muon` (rates near 0.02) or `name: adamw` (rates near 3e-4)")
        return with_rates(given, SIZES["small"].hidden)


def with_rates(optimizer: Any, hidden: int) -> Any:
    """Fills in the optimizer's defaults for that width. What is malformed is left for `Optimizer` to report."""
    given = {} if optimizer is None else optimizer
    if not isinstance(given, dict) or ("lr" in given and "name" not in given):
        return optimizer
    return {"name": "muon"} | optimizer_for(given.get("name"), hidden) | given


class Anneal(Section):
    after_step: CountOrZero
    """The straight line starts after this step."""
    from_ratio: Ratio
    """The line starts at this share of the peak learning rate."""


class Schedule(Section):
    name: Literal["wsd", "cosine", "linear", "constant"] = "wsd"
    """This is the shape of the learning rate after the warm-up. `wsd` holds the peak, then decays."""
    warmup_steps: CountOrZero | None = None
    """The learning rate rises over this many steps. The default is 2% of the run, and at most 1,000."""
    warmup_ratio: Ratio | None = None
    """The warm-up takes this share of the run, in place of `warmup_steps`."""
    decay_ratio: Ratio = 0.6
    """Under `wsd`, the learning rate decays over this share of the run."""
    decay_shape: Literal["linear", "cosine"] = "linear"
    """Under `wsd`, the decay has this shape."""
    min_lr_ratio: Ratio = 0.0
    """The learning rate decays to this share of its peak."""
    anneal: Anneal | None = None
    """`milepost branch --anneal` sets this straight line, which reaches the floor at the last step."""

    @model_validator(mode="after")
    def _one_warmup(self) -> "Schedule":
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("give `warmup_steps` or `warmup_ratio`, not both")
        return self


class LengthChange(Section):
    seq_len: Count
    """From this point on, a row has this many tokens."""
    after_steps: Count | None = None
    """The change comes after this many steps."""
    after_epochs: Positive | None = None
    """The change comes after this many epochs, in place of `after_steps`."""

    @model_validator(mode="after")
    def _one_start(self) -> "LengthChange":
        if (self.after_steps is None) == (self.after_epochs is None):
            raise ValueError("give one of `after_steps` and `after_epochs`")
        return self


class Average(Section):
    every_steps: Count = 100
    """The weights join the average every this many steps, and at the last."""
    last_ratio: Annotated[Ratio, Field(gt=0)] = 0.2
    """The weights are averaged over this share of the run, at its end."""


class Limits(Section):
    """`train.finish_by` and `train.max_cost`, of one run or of a whole with stages."""

    finish_by: ZonedTime | None = None
    max_cost: Positive | None = None

    @property
    def any(self) -> bool:
        return bool(self.finish_by or self.max_cost)

    def __str__(self) -> str:
        named = []
        if self.finish_by:
            named.append(f"train.finish_by ({self.finish_by.isoformat(timespec='seconds')})")
        if self.max_cost:
            named.append(f"train.max_cost ({self.max_cost:g})")
        return " and ".join(named)


class Train(Section):
    steps: Count | None = None
    """The run takes this many optimizer steps. Give one of this and the next three."""
    tokens: Count | None = None
    """The run trains on this many tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """The run sees every row this often. Each epoch ends with a step, so its last batch may be short."""
    words: Count | None = None
    """The run takes as many epochs as hold this many white-space-separated words."""
    seq_len: Count
    """A row, or training sequence, has this many tokens. `auto` follows the width, or the conversations."""
    seq_len_schedule: tuple[LengthChange, ...] = ()
    """This lists later lengths, each with `after_steps` or `after_epochs`. Tokens in a step stay the same."""
    batch_tokens: CountOrAuto = "auto"
    """A step takes this many tokens, over all devices. `auto` grows with the length of the run."""
    optimizer: Optimizer = Field(default_factory=lambda: Optimizer.model_validate({}))
    scale_to_length: tuple[Scalable, ...] | None = None
    """These defaults follow a long run's length. All do in a new run from scratch. A prepared run has none left."""
    schedule: Schedule = Field(default_factory=Schedule)
    clip_norm: NonNegative = 1.0
    """The gradient is clipped to this norm. 0 means no clipping."""
    ffn_dropout: Annotated[tuple[BelowOne, ...], Field(min_length=1), BeforeValidator(as_list)] = (0.0,)
    """This is one dropout rate, or several that are spread evenly over the run and joined by straight lines."""
    average: Average | None = None
    """This keeps a mean of late weights, as the checkpoint `RUN@average`."""
    spike_sigmas: Positive | None = None
    """Skip a step whose loss or gradient norm is this many standard deviations above its recent mean."""
    max_skipped_steps: Count = 10
    """Fail when this many steps in a row have been skipped. Half as many spikes in a row are taken for a new level."""
    on_divergence: Literal["stop", "recover", "continue"] = "stop"
    """A run whose loss rises and does not heal fails, [goes back by itself](../guides/divergence.md), or trains on."""
    finish_by: ZonedTime | None = None
    """The run [shortens itself](../guides/limits.md) to be done by this time, as in `2027-01-08T17:00+01:00`."""
    max_cost: Positive | None = None
    """The run shortens itself to cost at most this much, in the currency of `hardware.price_per_hour`."""

    @model_validator(mode="after")
    def _consistent(self) -> "Train":
        lengths = [key for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(lengths) != 1:
            raise ValueError("give exactly one of `steps`, `tokens`, `epochs` and `words`")
        for seq_len in self.seq_lens:
            if self.batch_tokens != "auto" and self.batch_tokens % seq_len:
                raise ValueError(f"`batch_tokens` ({self.batch_tokens}) must be a multiple of `seq_len` ({seq_len})")
        changes = self.seq_len_schedule
        mixes_units = len({change.after_steps is None for change in changes}) > 1
        starts = [change.after_steps or change.after_epochs or 0 for change in changes]
        if mixes_units or starts != sorted(set(starts)):
            raise ValueError("the changes of `seq_len_schedule` must be in order, and all by steps or all by epochs")
        return self

    @property
    def limits(self) -> Limits:
        return Limits(finish_by=self.finish_by, max_cost=self.max_cost)

    @property
    def seq_lens(self) -> list[int]:
        return [self.seq_len, *(change.seq_len for change in self.seq_len_schedule)]

    @property
    def step_tokens(self) -> int:
        """`batch_tokens`, once it is resolved."""
        assert self.batch_tokens != "auto"
        return self.batch_tokens
