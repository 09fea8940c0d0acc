"""Settings for the network and its training. All of them belong to a run's contract."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, model_validator

from ..presets import SIZES, ffn_for, heads_for, init_std_for, optimizer_for
from .fields import BelowOne, Count, CountOrAuto, CountOrZero, NonNegative, Positive, Ratio, Section, as_list

LENGTH_KEYS = ("steps", "tokens", "epochs", "words")
WARMUP_KEYS = ("warmup_steps", "warmup_ratio")

_COUNT: TypeAdapter[int] = TypeAdapter(Count)

Role = Literal["matrices", "embedding", "head", "vectors"]


class RopeScaling(Section):
    """Llama 3's: long wavelengths are stretched by `factor`, and short ones are left alone."""

    factor: Positive
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192


class Model(Section):
    size: Literal["nano", "micro", "small", "base", "large", "xl"] = "nano"
    """Supplies whichever of the next five settings are left out."""
    layers: Count
    hidden: Count
    heads: Count
    kv_heads: Count
    ffn: Count
    """The inner width of SwiGLU."""
    head_dim: Count | None = None
    """The width of a head. The default is `hidden` / `heads`."""
    vocab_size: Count | None = None
    """The default is the tokenizer's, rounded up to a multiple of 64."""
    qk_norm: bool = True
    """RMSNorm on each head's queries and keys."""
    tie_embeddings: bool = False
    """The head shares the embedding's weights."""
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeScaling | None = None
    """Llama 3's, with the names that transformers uses."""
    attention_softcap: Positive | None = None
    """Squashes attention scores to this size with tanh. That rules out the fast attention kernels."""
    logit_softcap: Positive | None = None
    """Squashes the logits likewise."""
    attention_gate: bool = False
    """A sigmoid gate on the attention's output."""
    norm_eps: Positive = 1e-5
    init_std: Positive
    """The default follows the width, and is 0.02 at 768."""
    embedding_init_scale: Positive = 10.0
    """How many times larger than `init_std` an untied embedding starts."""
    zero_init_outputs: bool = True
    """Start each block's two output projections at zero, so that the block starts as the identity."""
    expected_parameters: Count | None = None
    """Refuse to train a network with any other number."""
    factory: Annotated[str, Field(pattern=r"^.+\.py:\w+$")] | None = None
    """`my_model.py:build` uses your own network. Of the settings above only `vocab_size` then applies."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for `factory`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_shape(cls, value: Any) -> Any:
        if not isinstance(given := {} if value is None else value, dict):
            return value
        shape = SIZES.get(str(given.get("size")), SIZES["nano"])._asdict()
        try:
            hidden = _COUNT.validate_python(given["hidden"]) if "hidden" in given else None
        except ValueError:
            hidden = None  # reported by the field itself
        if hidden and hidden != shape["hidden"]:
            shape |= {"heads": heads_for(hidden), "kv_heads": heads_for(hidden), "ffn": ffn_for(hidden)}
        if given.get("heads", shape["heads"]) != shape["heads"]:
            shape["kv_heads"] = given["heads"]
        return shape | {"init_std": init_std_for(hidden or shape["hidden"])} | given

    @model_validator(mode="after")
    def _heads_fit(self) -> "Model":
        if self.options and not self.factory:
            raise ValueError("`options` are for a `factory`")
        if (self.head_dim or 0) % 2:
            raise ValueError("`head_dim` must be even")
        if not self.head_dim and self.hidden % (2 * self.heads):
            raise ValueError(f"`hidden` ({self.hidden}) must be an even multiple of `heads` ({self.heads})")
        if self.heads % self.kv_heads:
            raise ValueError(f"`heads` ({self.heads}) must be a multiple of `kv_heads` ({self.kv_heads})")
        return self

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden // self.heads


class Optimizer(Section):
    name: Literal["muon", "adamw"] = "muon"
    """Muon trains the blocks' matrices, and leaves the embedding, head and norms to AdamW."""
    lr: Positive
    """The peak rate. The default is 0.02 for Muon, and for AdamW 5e-4 at a width of 768. So it needs `name`."""
    embedding_lr: Positive | None = None
    """Under Muon the default follows the width. Null means `lr`."""
    head_lr: Positive | None = None
    """Also for the norms, and for an embedding that is tied to the head. Default and null are as above."""
    weight_decay: NonNegative
    """The default is 0 for Muon and 0.1 for AdamW."""
    decay: Annotated[tuple[Role, ...], BeforeValidator(as_list)] = ("matrices",)
    """The weights that decay. `vectors` are norms and biases, and a tied embedding counts as the `head`."""
    momentum: BelowOne
    """Muon's. The default is 0.9 up to a width of 512, then 0.95."""
    betas: tuple[BelowOne, BelowOne]
    """AdamW's, as is `eps`. The default is [0.8, 0.99] beside Muon, and [0.9, 0.95] alone."""
    eps: Positive = 1e-8

    @model_validator(mode="before")
    @classmethod
    def _fill_rates(cls, value: Any) -> Any:
        if not isinstance(given := {} if value is None else value, dict):
            return value
        if "lr" in given and "name" not in given:
            raise ValueError("`lr` needs `name: muon` (rates near 0.02) or `name: adamw` (rates near 3e-4)")
        return with_rates(given, SIZES["small"].hidden)


def with_rates(optimizer: Any, hidden: int) -> Any:
    """The settings with the defaults for that width. What is malformed is left for `Optimizer` to report."""
    if not isinstance(given := {} if optimizer is None else optimizer, dict) or ("lr" in given and "name" not in given):
        return optimizer
    return {"name": "muon"} | optimizer_for(given.get("name"), hidden) | given


class Anneal(Section):
    after_step: CountOrZero
    from_ratio: Ratio


class Schedule(Section):
    name: Literal["wsd", "cosine", "linear", "constant"] = "wsd"
    warmup_steps: CountOrZero | None = None
    """The default is 2% of the run, and at most 1,000 steps."""
    warmup_ratio: Ratio | None = None
    """A share of the run, in place of `warmup_steps`."""
    decay_ratio: Ratio = 0.6
    """For `wsd`, the share of the run over which the rate decays."""
    decay_shape: Literal["linear", "cosine"] = "linear"
    """For `wsd`."""
    min_lr_ratio: Ratio = 0.0
    """The floor, as a share of the peak rate."""
    anneal: Anneal | None = None
    """Set by `milepost branch --anneal`: a straight line from there to the floor at the last step."""

    @model_validator(mode="after")
    def _one_warmup(self) -> "Schedule":
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("give `warmup_steps` or `warmup_ratio`, not both")
        return self


class LengthStage(Section):
    seq_len: Count
    after_steps: Count | None = None
    after_epochs: Positive | None = None

    @model_validator(mode="after")
    def _one_start(self) -> "LengthStage":
        if (self.after_steps is None) == (self.after_epochs is None):
            raise ValueError("give one of `after_steps` and `after_epochs`")
        return self


class Average(Section):
    every_steps: Count = 100
    last_ratio: Annotated[Ratio, Field(gt=0)] = 0.2
    """The share of the run, at its end, over which the weights are averaged."""


class Train(Section):
    steps: Count | None = None
    """Give one of this and the next three."""
    tokens: Count | None = None
    """Rounded up to whole steps."""
    epochs: Positive | None = None
    """Each sees every row once and ends with a step, so its last batch may be short."""
    words: Count | None = None
    """As many epochs as hold this many white-space-separated words."""
    seq_len: Count
    """Tokens in a row. The default follows the model's width."""
    seq_len_schedule: tuple[LengthStage, ...] = ()
    """A list of later lengths, each with `after_steps` or `after_epochs`. Tokens in a step stay the same."""
    batch_tokens: CountOrAuto = "auto"
    """Tokens in a step, over all devices. `auto` follows the model's width, and is smaller in a short run."""
    optimizer: Optimizer = Field(default_factory=lambda: Optimizer.model_validate({}))
    schedule: Schedule = Field(default_factory=Schedule)
    clip_norm: NonNegative = 1.0
    """The gradient is scaled down to this norm. 0 means no clipping."""
    ffn_dropout: Annotated[tuple[BelowOne, ...], Field(min_length=1), BeforeValidator(as_list)] = (0.0,)
    """One rate, or several that are spread evenly over the run and joined by straight lines."""
    average: Average | None = None
    """Keeps a mean of late weights, as the checkpoint `RUN@average`."""
    spike_sigmas: Positive | None = None
    """Skip a step whose loss or gradient norm is this many standard deviations above its recent mean."""
    max_skipped_steps: Count = 10
    """Fail when this many steps in a row have been skipped."""

    @model_validator(mode="after")
    def _consistent(self) -> "Train":
        if sum(getattr(self, key) is not None for key in LENGTH_KEYS) != 1:
            raise ValueError("give exactly one of `steps`, `tokens`, `epochs` and `words`")
        for seq_len in self.seq_lens:
            if self.batch_tokens != "auto" and self.batch_tokens % seq_len:
                raise ValueError(f"`batch_tokens` ({self.batch_tokens}) must be a multiple of `seq_len` ({seq_len})")
        starts = [
            (stage.after_steps is None, stage.after_steps or stage.after_epochs) for stage in self.seq_len_schedule
        ]
        if starts != sorted(set(starts)) or len({by_epochs for by_epochs, _ in starts}) > 1:
            raise ValueError("the stages of `seq_len_schedule` must be in order, and all by steps or all by epochs")
        return self

    @property
    def seq_lens(self) -> list[int]:
        return [self.seq_len, *(stage.seq_len for stage in self.seq_len_schedule)]

    @property
    def step_tokens(self) -> int:
        """`batch_tokens`, once it is resolved."""
        assert self.batch_tokens != "auto"
        return self.batch_tokens
