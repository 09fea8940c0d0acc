"""Frozen records that pass between the model, the store and the tasks.

They are defined here, below all of those, so that the model and the store need not import each other. Most are stored
as JSON, and unknown keys are ignored when they are read. Renaming a field would therefore lose its stored value.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field

IGNORE = -100
"""A target that takes no part in the loss."""

# A float overflows past e^709.
_LARGEST_EXPONENT = 700.0

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
AttentionKernel = Literal["cudnn", "varlen", "flex", "sdpa", "dense"]
PLAIN_ATTENTION = ("sdpa", "dense")
"""What the other kernels fall back to: torch's `scaled_dot_product_attention`, causal or with a mask of documents."""

FastPath = Literal[
    "compiled_update",
    "half_activations",
    "fused_loss",
    "fused_layers",
    "fused_accumulation",
    "joined_blocks",
    "cuda_graphs",
]
FAST_PATHS: tuple[FastPath, ...] = get_args(FastPath)
"""The faster ways to take a step. After an error whose cause is unknown, the later ones are given up first."""


class Record(BaseModel):
    # Schemas are built on first use, which keeps `milepost status` quick to start.
    model_config = ConfigDict(frozen=True, defer_build=True)

    format_version: ClassVar[int] = 1
    """The format in which a file of this kind is written: the oldest whose readers understand all of it."""

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


PerLayer = tuple[float | None, ...]
"""A value for each layer. It is null where it cannot be measured, and may be infinite or NaN in a diverged run."""

PER_LAYER_FIGURES = ("weight_norm", "grad_norm", "update_norm", "activation_rms", "max_attention_logit")


class LayerStats(Record):
    """What each layer of the network looked like at one step. The norms are L2 norms over all of a layer's weights."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    step: int
    names: tuple[str, ...]
    """The layers from input to output, as in `embedding`, `block 0`, `block 1`, `head`."""
    weight_norm: PerLayer
    """Taken before the step's update."""
    grad_norm: PerLayer
    """Taken before clipping."""
    update_norm: PerLayer
    """How far the step moved the weights."""
    activation_rms: PerLayer
    """The root mean square of what the layer puts out. This and the logits are taken after the update."""
    max_attention_logit: PerLayer
    """The largest magnitude of a score that goes into the layer's softmax."""
    max_output_logit: float | None
    """The largest magnitude of a logit of the next token."""

    @property
    def update_ratio(self) -> PerLayer:
        """The update's norm over the weights' norm, which is how a learning rate is felt by each layer."""
        pairs = zip(self.update_norm, self.weight_norm, strict=True)
        return tuple(update / weight if update is not None and weight else None for update, weight in pairs)


class StepRow(Record):
    """What one training step measured. Steps count from 1."""

    step: int
    loss: float | None
    """Null where it was not finite."""
    lr: float
    grad_norm: float | None
    """Taken before clipping."""
    tokens: int
    """All the tokens trained on so far, this step included."""
    seq_len: int
    targets: int
    """Number of the step's tokens that took part in the loss."""
    epochs: float
    words: int | None
    """The words so far, estimated from the dataset's words per token. Tokens made elsewhere have none."""
    dropout: float
    auxiliary_loss: float | None
    """A loss that a user's network adds. It is trained on, and is no part of `loss`."""
    skipped: str | None
    """Why the weights were left as they were, if they were."""
    seconds: float
    tokens_per_second: float
    mfu: float | None
    """The share of the devices' peak arithmetic that the model used, where that peak is known."""
    peak_memory_bytes: int
    layers: LayerStats | None = Field(default=None, exclude=True, repr=False)
    """Only the steps that `log.layers_every_steps` picks have them. They are no column of the metrics."""


STEP_COLUMNS = tuple(name for name in StepRow.model_fields if name != "layers")


class Sample(Record):
    prompt: str
    text: str
    is_answer: bool = False
    """True if the prompt was a user's message, and the text is the answer. Otherwise the text continues it."""

    @property
    def separator(self) -> str:
        """What to show between the prompt and the text."""
        return "\n\n" if self.is_answer else ""

    @property
    def shown(self) -> str:
        return self.prompt + self.separator + self.text


TaskScores = dict[str, dict[str, float]]
"""Each task has its metrics, with `METRIC_stderr` and `METRIC_chance` where those are known, `examples` and `shots`.

A task that was asked through the chat template also has `chat`, which is 1.
"""


def with_its_way(task: str, figures: Mapping[str, float]) -> str:
    """Names a task together with the way in which it was asked, as in `piqa:chat` and `piqa:plain`."""
    return f"{task}:chat" if figures.get("chat") else f"{task}:plain"


def _metrics_of(tasks: TaskScores) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Yields each metric's full name, its own name, and the figures of its task."""
    for key, figures in tasks.items():
        task = key.removesuffix(with_its_way("", figures))
        # Scores through the template have a name of their own, so that no curve or table mixes the two kinds.
        label = with_its_way(task, figures) if figures.get("chat") else task
        for name in figures:
            if not name.endswith(("_stderr", "_chance")) and name not in ("examples", "shots", "chat"):
                yield f"{label}/{name}", name, figures


def task_metrics(tasks: TaskScores) -> dict[str, float]:
    """Gives the metrics alone, each named `TASK/METRIC` or `TASK:chat/METRIC`."""
    return {key: figures[name] for key, name, figures in _metrics_of(tasks)}


def shown_tasks(tasks: TaskScores) -> dict[str, str]:
    """Writes each metric for people, with its standard error and its chance level."""
    shown = {}
    for key, name, figures in _metrics_of(tasks):
        text = f"{figures[name]:.4g}"
        stderr = figures.get(f"{name}_stderr")
        if stderr is not None:
            text += f" ± {stderr:.2g}"
        notes = []
        if chance := figures.get(f"{name}_chance"):
            notes.append(f"chance {chance:.3g}")
        notes.append(f"{figures.get('examples', 0):,.0f} examples")
        if shots := figures.get("shots"):
            notes.append(f"{shots:.0f}-shot")
        shown[key] = f"{text} ({', '.join(notes)})"
    return shown


class TaskEvaluation(Record):
    """The scores of a checkpoint whose run has no validation text."""

    tasks: TaskScores

    @property
    def shown(self) -> dict[str, str]:
        return shown_tasks(self.tasks)


class Evaluation(Record):
    loss: float
    """The mean cross-entropy of a token, in nats."""
    perplexity: float
    bits_per_byte: float | None
    """Null without a tokenizer."""
    tokens: int
    loss_by_source: dict[str, float] = {}
    """Empty unless there are several validation sources."""
    samples: tuple[Sample, ...] = ()
    other_metrics: dict[str, float] = {}
    """The figures of any further evaluator, by name."""
    tasks: TaskScores = {}

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float], samples: Sequence[Sample] = ()) -> Self:
        """Sorts flat metrics into the fields. The loss on a source is named `loss/<source>`."""
        by_source = {name.removeprefix("loss/"): loss for name, loss in metrics.items() if name.startswith("loss/")}
        own = {name: metrics.get(name) for name in ("loss", "perplexity", "bits_per_byte", "tokens")}
        others = {name: value for name, value in metrics.items() if name not in own and not name.startswith("loss/")}
        return cls.model_validate(own | {"loss_by_source": by_source, "samples": samples, "other_metrics": others})

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for the whole validation text, by name. Reporters show whatever is here."""
        own = self.model_dump(include={"loss", "perplexity", "bits_per_byte"}, exclude_none=True)
        return own | self.other_metrics | task_metrics(self.tasks)

    @property
    def shown(self) -> dict[str, str]:
        """The metrics, with their names and values written for people."""
        shown = {}
        for name, value in self.replace(tasks={}).metrics.items():
            shown[name.replace("_", " ")] = f"{value:.5g}" if name == "perplexity" else f"{value:.4f}"
        return shown | shown_tasks(self.tasks)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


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
    activation_checkpointing: bool | None = None
    """None means that it is unknown."""
    deterministic: bool = False
    attention: tuple[AttentionKernel, ...] | None = None
    """The kernels that passed their trial, the fastest first and the plain one last. Null where none is chosen."""
    fp8_failed: bool = False
    """fp8 was asked for and did not work on this hardware, so `precision` is bf16."""
    fast_paths: tuple[FastPath, ...] = ()
    failed_paths: tuple[FastPath, ...] = ()
    """The fast paths that have failed on this hardware and release of torch, and are not tried there again."""
    torch_version: str
    milepost_version: str
    code_sha256: str
    network_sha256: str | None = None
    """The hash of the source of `model.factory`."""

    @property
    def attention_kernel(self) -> AttentionKernel | None:
        """The kernel that training steps use."""
        return self.attention[0] if self.attention else None

    @property
    def activation_bytes(self) -> int:
        """The mean size of an activation. Under mixed precision about half of them stay in fp32."""
        return 4 if self.precision == "fp32" else 3


class RunningMoments(Record):
    count: int = 0
    mean: float = 0.0
    variance: float = 0.0


class StepState(Record):
    """The state, besides tensors, that carries from one step to the next."""

    loss_scale: float = 2.0**16
    """Used under fp16 only, and is kept unchanged through other precisions."""
    steps_at_scale: int = 0
    skipped_in_a_row: int = 0
    averaged: int = 0
    """Number of copies of the weights in their average."""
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


class Decay(Record):
    """A straight line down to the floor at the last step. It stands in for `train.schedule.anneal`."""

    after_step: int
    from_ratio: float


class Timeline(Record):
    """What amendments have done to the schedules. In a run without any, they follow the step itself."""

    rate: Clock | None = None
    """Drives the learning rate and the weight average."""
    progress: Clock | None = None
    """Drives dropout and a network's `set_progress`."""
    rewarmup: Rewarmup | None = None
    anneal: Decay | None = None
    """Only a run that has shortened itself has one."""
    peak: float = 1.0
    """The learning rate peaks at this share of the config's. Only a recovery from a divergence lowers it."""


class NewTokens(Record):
    """The ids that a run's tokenizer has beyond those that its first weights were trained with."""

    first: int
    stop: int
    """One more than the last."""
    rows_before: int
    """The embedding of those weights had this many rows, with any spare ones."""


class SourceSample(Record):
    """Says how much is taken of a source that is not read whole. The bytes are those of its files."""

    name: str
    parts: int | None
    """Null in an estimate."""
    taken_bytes: int
    total_bytes: int


class DatasetSummary(Record):
    fingerprint: str
    documents: int
    train_tokens: int
    validation_tokens: int
    skipped: int
    """Records and files that were left out."""
    skipped_by_reason: dict[str, int]
    validation_documents_in_training: int | None = None
    """Number of validation documents with an exact copy in training. Null without validation sources."""
    padding: float | None = None
    """The share of the training rows' tokens that is padding, where rows hold whole documents."""
    samples: tuple[SourceSample, ...] = ()


class Funnel(Record):
    """What became of the records of one source."""

    name: str
    use: Literal["train", "validation"] = "train"
    read: int
    """The sum of the five counts that follow."""
    unusable: int = 0
    """These were empty, or bad records that the source skips."""
    filtered: int = 0
    """These did not pass the source's `where`."""
    copies: int = 0
    """These were exact or near copies of other training documents."""
    contaminated: int = 0
    """These were on both sides: in training, and in the validation text or a task."""
    kept: int = 0
    """This includes the documents that the validation split holds out."""
    contaminated_passages: int = 0
    """This many passages were cut out of long documents, which count as kept."""
    examples: dict[str, str] = Field(default_factory=dict)
    """The start of one document for each of `filtered`, `copies`, `contaminated` and `kept` that has any."""


class FileGroup(Record):
    kind: str
    """The format of files that are used, or the reason for which they are passed over."""
    count: int
    names: tuple[str, ...]
    """The names of the first few."""
    fields: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    """The first record's other fields, which are not read."""


class SourcePreview(Record):
    path: str
    use: Literal["train", "validation"]
    used: tuple[FileGroup, ...]
    passed_over: tuple[FileGroup, ...]
    start: str
    """The start of the first document, as it will train. Where only some tokens are targets, ⟦ and ⟧ mark those."""


class Sampling(Record):
    max_tokens: int = Field(200, ge=1)
    temperature: float = Field(0.8, ge=0, allow_inf_nan=False)
    """0 always takes the likeliest token."""
    top_k: int = Field(50, ge=0)
    """0 means no limit."""
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)
