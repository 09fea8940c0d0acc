"""The whole config, and the sections that may change at any resume: logs, chunks, hardware, evaluation, retention.

Defaults that follow the model's width are filled in before validation, and those that depend on the data later,
by contract.py. The docstring of each setting is its entry in docs/reference/config.md.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..presets import scale_for
from ..records import FastPath
from .data import Data, TokenizerChoice, TokenizerSettings
from .export import ExportTargets
from .fields import (
    Count,
    CountOrAll,
    CountOrAuto,
    CountOrAutoOrOff,
    CountOrZero,
    NonNegative,
    Positive,
    PositiveOrAuto,
    Section,
    SwitchOrAuto,
    Text,
    as_list,
)
from .model import Model
from .recipe import Train, with_rates


class Log(Section):
    every_seconds: NonNegative = 10.0
    """Progress lines are this many seconds apart, where there is no terminal for a progress bar."""
    format: Literal["text", "json"] = "text"
    """With `json`, each line of the log is one object."""
    tensorboard: bool = False
    """Keep TensorBoard event files in the run's `tensorboard` folder."""
    wandb_project: Text | None = None
    """Send metrics to this Weights & Biases project. The account and the mode come from W&B's own variables."""
    layers_every_steps: CountOrAutoOrOff = "auto"
    """[Each layer is measured](layers.md) every this many steps, or never with `off`. `auto` grows from 10 to 200."""


class Chunk(Section):
    steps: CountOrAuto = "auto"
    """A chunk ends, and its checkpoint is committed, after this many steps. `auto` leaves that to `minutes`."""
    minutes: PositiveOrAuto = "auto"
    """A chunk also ends after this many minutes. `auto` is from 1 to 60, by what a save and a kill cost this run."""
    overlap: bool = False
    """Training goes on while a copy in host memory uploads. A kill then also loses the chunk that is uploading."""
    retries: CountOrZero = 3
    """A chunk is tried again this often after its trainer crashed, hung or ran out of memory."""
    stall_minutes: Positive = 20.0
    """A trainer that makes no progress for this long counts as hung."""
    outage_minutes: NonNegative = 15.0
    """A request to the store is retried for this many minutes."""


def _plain_http_url(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", url):
        raise ValueError("expected a URL such as http://127.0.0.1:8080, with no password or query")
    return url


class PreemptionNotice(Section):
    provider: Literal["aws", "gcp", "azure"]
    """This cloud's metadata service is asked. `preemption_notice: aws` is short for this."""
    url: Annotated[str, AfterValidator(_plain_http_url)] | None = None
    """The service is asked here, in place of the provider's own address."""

    @model_validator(mode="before")
    @classmethod
    def _from_provider(cls, value: Any) -> Any:
        return {"provider": value} if isinstance(value, str) else value


class Hardware(Section):
    device: Literal["auto", "cpu", "cuda", "mps", "xla"] = "auto"
    """The run trains on this kind of device. `cuda` covers ROCm, and `xla` is a TPU."""
    processes: CountOrAuto = "auto"
    """This machine runs this many ranks. The default is one for each GPU, which is also the most."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """Several ranks share the work this way. The default is whichever fits and is quicker, usually `ddp`."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """The passes use this precision. `auto` never chooses `fp8`. Weights and optimizer state are always fp32."""
    attention: Literal["auto", "cudnn", "varlen", "flex", "plain"] = "auto"
    """The built-in network trains with this kernel on a GPU. The default is the fastest in a short trial."""
    micro_batch_rows: CountOrAuto = "auto"
    """A forward pass takes this many rows. Gradients accumulate up to `train.batch_tokens`."""
    compile: SwitchOrAuto = "auto"
    """True runs the blocks through `torch.compile`. The default does so where the run is long enough to repay it."""
    fast_paths: Literal["auto"] | tuple[FastPath, ...] = "auto"
    """A step takes these [fast paths](hardware.md#fast-paths) where it can. The default is those that pay on a GPU."""
    activation_checkpointing: SwitchOrAuto = "auto"
    """This saves memory by running each block's forward pass twice. The default does so where that is needed."""
    deterministic: bool = False
    """Use only kernels that repeat exactly. A GPU needs this for a bitwise resume, and it costs speed."""
    max_memory_gb: Positive | None = None
    """Fail when a trainer process has used more than this on its device."""
    strict_code: bool = False
    """Refuse to resume under other training code, or another source of `model.factory`."""
    threads: CountOrAuto = "auto"
    """Each rank uses this many CPU threads."""
    cache_gb: NonNegative = 10.0
    """Blocks of tokens from a bucket are cached in this many gigabytes of disk. 0 keeps them in memory only."""
    only_writer: bool = False
    """Accept a store without create-if-absent. Nothing then stops two processes from forking the run."""
    preemption_notice: PreemptionNotice | None = None
    """On a cloud's notice that it will take the machine away, the run commits and exits with 75."""
    price_per_hour: NonNegative | None = None
    """An hour of this machine, or of all that train together, costs this much. Give it again where it differs."""


class Evaluate(Section):
    tokens: CountOrAll = 1_000_000
    """At most this many validation tokens are scored."""
    every_steps: Count | None = None
    """The run is evaluated every this many steps, and at the last. The default is after every chunk."""
    prompts: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Each evaluation continues these, and keeps the samples. A chat model answers them."""
    sample_tokens: Count = 64
    """A sample has at most this many tokens."""
    tasks: Annotated[tuple[Text, ...], BeforeValidator(lambda names: as_list(() if names is None else names))] = ()
    """These tasks of lm-evaluation-harness are scored. Each is a name, or the path of a task file."""
    tasks_every_steps: Count | None = None
    """The tasks are scored every this many steps, and at the last. The default is at the last alone."""
    task_examples: CountOrAll = "all"
    """The first this many examples of each task are scored."""
    task_shots: CountOrZero | None = None
    """Each question follows this many solved ones. The default is each task's own number."""
    task_chat: SwitchOrAuto = "auto"
    """True asks the tasks through the chat template. `auto` does so if the model was trained on conversations."""


def _count_or_switch(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


class Keep(Section):
    last: Annotated[Count, Field(ge=2)] = 3
    """This many of the newest checkpoints are kept. It is at least 2, so that a damaged one has a fall-back."""
    best: Annotated[CountOrZero, BeforeValidator(_count_or_switch)] = 1
    """This many checkpoints with the lowest validation loss are kept."""
    every_steps: Count | None = None
    """Every step that is a multiple of this is kept."""
    milestones: Annotated[tuple[CountOrZero, ...], BeforeValidator(as_list)] = ()
    """The checkpoints of these steps are kept. Step 0 is the initial weights."""
    token_milestones: Annotated[tuple[Count, ...], BeforeValidator(as_list)] = ()
    """The first step that reaches each of these numbers of tokens is kept."""
    epochs: bool = False
    """The step that ends each epoch is kept."""
    finished: bool = True
    """When a finished run is extended, the checkpoint that it had ended with is kept, with its average."""


class Config(Section):
    run: Text
    """The run is kept here, in a folder or under a URL such as `s3://bucket/prefix`, `gs://…` or `az://…`."""
    seed: CountOrZero = 0
    """The seed decides the initial weights, the order of the data and dropout."""
    data: Data
    tokenizer: TokenizerChoice
    """This is `bytes`, a Hugging Face name, a `tokenizer.json` or its folder, or a section with the keys below."""
    model: Model
    init_from: Text | None = None
    """A Hugging Face name, folder or `config.json`, or a checkpoint, supplies `model`, `tokenizer` and any weights."""
    train: Train
    chunk: Chunk = Field(default_factory=Chunk)
    hardware: Hardware = Field(default_factory=Hardware)
    evaluate: Evaluate = Field(default_factory=Evaluate)
    keep: Keep = Field(default_factory=Keep)
    log: Log = Field(default_factory=Log)
    export: ExportTargets = ()
    """A finished run [exports its model](../guides/export.md#export-when-training-ends) to one target, or to a list."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_width(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        try:
            model = Model.model_validate(value.get("model"))
        except ValueError:
            model = Model.model_validate({})  # The field itself reports the error.
        scale = scale_for(model.hidden)
        filled: dict[str, Any] = {"model": {}, "tokenizer": {}} | value
        tokenizer = filled["tokenizer"]
        if isinstance(tokenizer, dict) and tokenizer.get("name") is None and tokenizer.get("vocab_size") is None:
            filled["tokenizer"] = tokenizer | {"vocab_size": scale.vocab_size}
        train = value.get("train") or {}
        if isinstance(train, dict):
            filled["train"] = train | {"optimizer": with_rates(train.get("optimizer"), model.tuning_width)}
            if train.get("seq_len", "auto") == "auto":
                filled["train"]["seq_len"] = scale.seq_len  # Preparing the data may raise it.
        return filled

    @model_validator(mode="after")
    def _fits_a_users_network(self) -> "Config":
        if self.model.factory and (self.data.isolates or any(self.train.ffn_dropout)):
            raise ValueError("data.isolate_documents and train.ffn_dropout need our own network, not a model.factory")
        if self.model.transformers and any(self.train.ffn_dropout):
            raise ValueError("train.ffn_dropout needs our own network. Set this one's dropout under model.transformers")
        return self

    @property
    def tokenizer_settings(self) -> TokenizerSettings:
        """`tokenizer` as a section, however it is written."""
        return TokenizerSettings(name=self.tokenizer) if isinstance(self.tokenizer, str) else self.tokenizer
