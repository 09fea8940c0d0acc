"""The whole config, and the settings that may change at any resume."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from ..presets import SIZES, scale_for
from .data import Data, TokenizerChoice
from .fields import Count, CountOrAll, CountOrAuto, CountOrZero, NonNegative, Positive, Section, Text, as_list
from .log import Log
from .recipe import Model, Train, with_rates


class Chunk(Section):
    steps: Count = 500
    minutes: Positive = 10.0
    """A chunk ends at whichever bound comes first."""
    retries: CountOrZero = 3
    """How often a chunk is tried again after its trainer crashed, hung or ran out of memory."""
    stall_minutes: Positive = 20.0
    """A trainer that makes no progress for this long counts as hung."""
    outage_minutes: NonNegative = 15.0
    """How long a request to the store is retried."""


def _switch_or_auto(value: Any) -> Any:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError(f"expected true, false or `auto`, not {value!r}")
    return value


class Hardware(Section):
    device: Literal["auto", "cpu", "cuda", "mps", "xla"] = "auto"
    """`cuda` covers ROCm, and `xla` is a TPU."""
    processes: CountOrAuto = "auto"
    """On this machine. The default is one for each GPU."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """The default is `ddp` while the model's state fits one device."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the forward and backward passes. Weights and optimizer state are always fp32."""
    micro_batch_rows: CountOrAuto = "auto"
    """Rows in one forward pass. Gradients accumulate up to `train.batch_tokens`."""
    compile: Annotated[bool | Literal["auto"], PlainValidator(_switch_or_auto)] = "auto"
    """True or false. The default is to compile where the run is long enough to repay it."""
    activation_checkpointing: bool = False
    """Saves memory by running each block's forward pass twice."""
    deterministic: bool = False
    """Use only kernels that repeat exactly. A GPU needs this for a bitwise resume, and it costs speed."""
    max_memory_gb: Positive | None = None
    """Fail when a trainer process has used more than this on its device."""
    strict_code: bool = False
    """Refuse to resume under other training code, or another source of `model.factory`."""
    threads: CountOrAuto = "auto"
    """CPU threads of the trainer."""
    cache_gb: NonNegative = 10.0
    """Disk space for blocks of tokens fetched from a bucket. 0 keeps them in memory only."""
    only_writer: bool = False
    """Accept a store without create-if-absent. Nothing then stops two processes from forking the run."""


class Evaluate(Section):
    tokens: CountOrAll = 1_000_000
    """At most this many validation tokens are scored."""
    every_steps: Count | None = None
    """The default is after every chunk. The last step is always evaluated."""
    prompts: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Each evaluation continues these, and keeps the samples."""
    sample_tokens: Count = 64


def _count_or_switch(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


class Keep(Section):
    last: Annotated[Count, Field(ge=2)] = 3
    """At least 2, so that a damaged checkpoint has one to fall back to."""
    best: Annotated[CountOrZero, BeforeValidator(_count_or_switch)] = 0
    """How many checkpoints with the lowest validation loss to keep."""
    every_steps: Count | None = None
    """Keeps every step that is a multiple of this."""
    milestones: Annotated[tuple[CountOrZero, ...], BeforeValidator(as_list)] = ()
    """Steps whose checkpoints are kept. 0 is the initial weights."""
    token_milestones: Annotated[tuple[Count, ...], BeforeValidator(as_list)] = ()
    """Keeps the first step that reaches each."""
    epochs: bool = False
    """Keeps the step that ends each epoch."""
    finished: bool = True
    """When a finished run is extended, keeps the checkpoint that it had ended with, and that one's average."""


class Config(Section):
    run: Text
    """A folder, or `s3://bucket/prefix`."""
    seed: CountOrZero = 0
    """For the initial weights, the data order and dropout."""
    data: Data
    tokenizer: TokenizerChoice
    """`bytes`, a Hugging Face name, a `tokenizer.json` or its folder, or `{vocab_size: N}` to train one."""
    model: Model
    init_from: Text | None = None
    """A Hugging Face name or folder, or a checkpoint. It supplies the weights, `model` and `tokenizer`."""
    train: Train
    chunk: Chunk = Field(default_factory=Chunk)
    hardware: Hardware = Field(default_factory=Hardware)
    evaluate: Evaluate = Field(default_factory=Evaluate)
    keep: Keep = Field(default_factory=Keep)
    log: Log = Field(default_factory=Log)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_width(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        try:
            model = Model.model_validate(value.get("model"))
        except ValueError:
            model = Model.model_validate({})  # reported by the field itself
        scale = scale_for(model.hidden)
        filled = {"model": {}, "tokenizer": {"vocab_size": scale.vocab_size}} | value
        if isinstance(train := value.get("train") or {}, dict):
            # The width of a user's network is unknown.
            optimizer = with_rates(train.get("optimizer"), SIZES["small"].hidden if model.factory else model.hidden)
            filled["train"] = {"seq_len": scale.seq_len} | train | {"optimizer": optimizer}
        return filled

    @model_validator(mode="after")
    def _fits_a_users_network(self) -> "Config":
        if self.model.factory and (self.data.isolate_documents or any(self.train.ffn_dropout)):
            raise ValueError("data.isolate_documents and train.ffn_dropout need our own network, not a model.factory")
        return self
