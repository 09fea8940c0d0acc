"""Settings for the network and its training. All of them belong to a run's contract."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, model_validator

from ..presets import SIZES, ffn_for, heads_for, init_std_for, optimizer_for
from .fields import BelowOne, Count, CountOrAuto, CountOrZero, NonNegative, Positive, Ratio, Section, as_list

LENGTH_KEYS = ("steps", "tokens", "epochs", "words")
WARMUP_KEYS = ("warmup_steps", "warmup_ratio")

_COUNT: TypeAdapter[int] = TypeAdapter(Count)

BEYOND_LLAMA = ("attention_softcap", "logit_softcap", "attention_gate", "short_conv", "value_embeddings")
"""No stock class of transformers or llama.cpp has these settings of the model."""
_OURS_ALONE = ("rope_theta", "rope_scaling", "norm_eps", *BEYOND_LLAMA)

Role = Literal["matrices", "embedding", "head", "vectors"]


class RopeScaling(Section):
    """Llama 3's: long wavelengths are stretched by `factor`, and short ones are left alone."""

    factor: Positive
    """The longest wavelengths are stretched by this factor."""
    low_freq_factor: Positive = 1.0
    """Wavelengths above the original context divided by this are stretched in full."""
    high_freq_factor: Positive = 4.0
    """Wavelengths below the original context divided by this are left alone."""
    original_max_position_embeddings: Count = 8192
    """The model was first trained on a context of this many tokens."""


class Model(Section):
    size: Literal["nano", "micro", "small", "base", "large", "xl"] = "nano"
    """The size supplies whichever of the next five settings are left out."""
    layers: Count
    """The network has this many transformer blocks."""
    hidden: Count
    """This is the width of the hidden state and of the embedding."""
    heads: Count
    """Each block has this many attention heads."""
    kv_heads: Count
    """The attention heads share this many heads of keys and values."""
    ffn: Count
    """This is the inner width of each SwiGLU feed-forward layer."""
    head_dim: Count | None = None
    """This is the width of an attention head. The default is `hidden` / `heads`."""
    vocab_size: Count | None = None
    """The embedding has this many rows. The default is the tokenizer's size, rounded up to a multiple of 64."""
    qk_norm: bool = True
    """Each head's queries and keys go through RMSNorm."""
    tie_embeddings: bool = False
    """The head shares the embedding's weights."""
    rope_theta: Positive = 10_000.0
    """This is the base of the rotary position embedding. A longer context wants a larger one."""
    rope_scaling: RopeScaling | None = None
    """This stretches the rotary embedding as Llama 3 does, with the names that transformers uses."""
    attention_softcap: Positive | None = None
    """Attention scores are squashed to this size with tanh. That rules out the fast attention kernels."""
    logit_softcap: Positive | None = None
    """The logits are squashed to this size with tanh."""
    attention_gate: bool = False
    """A sigmoid gate scales the attention's output."""
    short_conv: bool = False
    """Attention and the FFN each read a learned mix of the last three positions. The export then has its own code."""
    value_embeddings: bool = False
    """Each block looks up a part of its values by token, and mixes in the embedding. The export has its own code."""
    norm_eps: Positive = 1e-5
    """RMSNorm adds this to the mean square before it takes the root."""
    init_std: Positive
    """Weights start with this standard deviation. The default follows the width, and is 0.02 at 768."""
    embedding_init_scale: Positive = 10.0
    """An untied embedding starts this many times larger than `init_std`."""
    zero_init_outputs: bool = True
    """Start each block's two output projections at zero, so that the block starts as the identity."""
    expected_parameters: Count | None = None
    """Refuse to train a network with any other number."""
    factory: Annotated[str, Field(pattern=r"^.+\.py:\w+$")] | None = None
    """`my_model.py:build` uses your own network. Of the settings above only `vocab_size` then applies."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """These keyword arguments are passed to `factory`."""
    transformers: dict[str, JsonValue] | None = None
    """This `config.json` builds a model of transformers in place of ours. `init_from` sets it where that is needed."""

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
        if self.transformers and self.factory:
            raise ValueError("give `factory` or `transformers`, not both")
        if self.transformers:
            if ours := [key for key in _OURS_ALONE if getattr(self, key) != type(self).model_fields[key].default]:
                raise ValueError(f"`{ours[0]}` is for our own network. Set this one's keys under `transformers`")
            return self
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
    """This is the peak learning rate, so it needs `name`. The default is 0.02 for Muon, 5e-4 for AdamW at 768."""
    embedding_lr: Positive | None = None
    """This is the embedding's peak learning rate. Under Muon the default follows the width. Null means `lr`."""
    head_lr: Positive | None = None
    """This is the peak learning rate of the head, the norms and a tied embedding. It defaults as above."""
    weight_decay: NonNegative
    """Each step shrinks weights by this times the learning rate. The default is 0 for Muon and 0.1 for AdamW."""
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


class LengthStage(Section):
    seq_len: Count
    """From this stage on, a row has this many tokens."""
    after_steps: Count | None = None
    """The stage starts after this many steps."""
    after_epochs: Positive | None = None
    """The stage starts after this many epochs, in place of `after_steps`."""

    @model_validator(mode="after")
    def _one_start(self) -> "LengthStage":
        if (self.after_steps is None) == (self.after_epochs is None):
            raise ValueError("give one of `after_steps` and `after_epochs`")
        return self


class Average(Section):
    every_steps: Count = 100
    """The weights join the average every this many steps, and at the last."""
    last_ratio: Annotated[Ratio, Field(gt=0)] = 0.2
    """The weights are averaged over this share of the run, at its end."""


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
    """A row, which is one training sequence, has this many tokens. The default follows the model's width."""
    seq_len_schedule: tuple[LengthStage, ...] = ()
    """This lists later lengths, each with `after_steps` or `after_epochs`. Tokens in a step stay the same."""
    batch_tokens: CountOrAuto = "auto"
    """A step takes this many tokens, over all devices. `auto` follows the width, and is smaller in a short run."""
    optimizer: Optimizer = Field(default_factory=lambda: Optimizer.model_validate({}))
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
