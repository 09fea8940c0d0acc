"""`Network`: all that training, evaluation, planning and export ask of a network.

A subclass holds the actual `nn.Module` as `module`, and implements the abstract methods. The other methods have
defaults that work for any module, and a subclass overrides them to be faster or more exact. Planning builds a network
on the `meta` device, so the methods that describe size and cost must not read the values of weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...core.config import Config, Model
from ...core.config.recipe import Role
from ...core.records import AttentionKernel, FastPath, Machine
from .attention import AttentionWatcher, kernel_for

NamedTensors = Iterable[tuple[str, Tensor]]

# The logits of this many tokens are no larger than one piece of the loss, for a vocabulary of up to 2^18.
_MOST_PROBE_TOKENS = 128
# A small batch gets a shorter probe, to keep it cheap. Below the fewest, its time is all overhead.
_BATCH_TOKENS_PER_PROBE_TOKEN = 32
_FEWEST_PROBE_TOKENS = 32

FULL_LOGIT_BYTES = 12
"""Estimated memory for each logit in a plain cross-entropy: the logit, its log-probability and a gradient, in fp32."""


def truncate_tensors(tensors: NamedTensors, shapes: Mapping[str, torch.Size]) -> Iterator[tuple[str, Tensor]]:
    """Truncates each tensor to its shape in `shapes`. A tensor that is not named there stays whole."""
    for name, tensor in tensors:
        shape = shapes.get(name, tensor.shape)
        slices = tuple(slice(size) for size in shape)
        yield name, tensor[slices].contiguous()


class Cache(Protocol):
    """Holds what a network has computed for the tokens so far, while it generates."""

    length: int


class Network(nn.Module, ABC):
    """A module with its loss. DDP and FSDP wrap this, and checkpoints hold the tensors of `module` by its own names."""

    module: nn.Module
    width: int | None = None
    """The size of the hidden state, where it is known."""
    is_random: bool = True
    """A network whose training step may draw random numbers is seeded before each micro-batch."""
    has_half_precision_blocks: bool = False
    """If the blocks work with weights of autocast's precision, FSDP sends them in that, which halves its traffic."""
    takes_attention_kernels: bool = False
    """Whether `loss` attends as `config.model` describes, with `attention_kernel`. Otherwise torch chooses."""
    attention_ranking: Sequence[AttentionKernel] = ()
    """The kernels that have passed their trial on this machine, the fastest first."""

    def __init__(self, config: Config, device: str, source: bytes | None) -> None:
        """A subclass builds `module` here. `device` may be `meta`, and `source` is the code of `model.factory`."""
        super().__init__()
        self.config = config

    @classmethod
    @abstractmethod
    def serves(cls, model: Model) -> bool:
        """Says whether these settings ask for this kind of network."""

    def forward(self, ids: Tensor, targets: Tensor | None = None, *documents: Tensor, **options: Any) -> Any:
        """Returns the logits, or with `targets` the loss. FSDP gathers the weights only around `forward`."""
        if targets is None:
            return self.logits(ids, **options)
        return self.loss(ids, targets, *documents, **options)

    @abstractmethod
    def logits(self, ids: Tensor, caches: Sequence[Cache] = ()) -> Tensor:
        """With `caches`, only the logits of the last position are needed."""

    @abstractmethod
    def loss(
        self, ids: Tensor, targets: Tensor, documents: Tensor | None = None, gradient_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the cross-entropy summed over the targets, and the auxiliary loss if there is one.

        `documents` numbers the document of each token, where documents must not see each other. Under fp16 and
        `fused_accumulation`, `gradient_scale` is the gradient that the cross-entropy will receive in the backward pass.
        It is for a loss that computes its gradients in the forward pass.
        """

    def token_losses(self, ids: Tensor, targets: Tensor, documents: Tensor | None = None) -> Tensor:
        """Returns the terms of `loss` as a vector, with 0 where there is no target. The default ignores `documents`."""
        return nn.functional.cross_entropy(self.logits(ids).flatten(0, 1).float(), targets.flatten(), reduction="none")

    @property
    def blocks(self) -> list[nn.Module]:
        """The modules that are compiled, checkpointed and sharded one at a time."""
        blocks = getattr(self.module, "blocks", ())
        if not isinstance(blocks, Iterable):  # A user's network may mean something else by the name.
            return []
        return [block for block in blocks if isinstance(block, nn.Module)]

    def attention_kernel(self, *, training: bool) -> AttentionKernel | None:
        """The kernel for a training step, or for evaluation, which is never compiled."""
        return kernel_for(self.attention_ranking, compiled=training)

    def gathers_in_half_precision(self, machine: Machine) -> bool:
        """Says whether FSDP sends the blocks in half precision on this machine."""
        return self.has_half_precision_blocks and machine.precision != "fp32"

    def compile_blocks(self) -> None:
        for block in self.blocks or [self.module]:
            block.forward = torch.compile(block.forward, dynamic=False)

    def fast_paths(self) -> set[FastPath]:
        """The fast paths that this network implements. `compiled_update` asks nothing of it."""
        return set()

    def take_fast_paths(self, paths: Sequence[FastPath]) -> None:
        """Is called once before training, and before `compile_blocks`."""

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Is called before each step of `fused_accumulation`, when every weight has a gradient to add to."""

    def new_caches(self, context: int) -> list[Cache]:
        """A network without caches reads the whole context again for each token that it generates."""
        return []

    def initial_weights(self) -> NamedTensors | None:
        """The weights of a new run, or None if the constructor has already initialised them."""
        return None

    def set_progress(self, share: float, dropout: float = 0.0) -> None:
        """Tells the network what share of the run is done, and the dropout rate that is scheduled."""

    def probe_tokens(self, rows: int, seq_len: int) -> int:
        """The layers' activations are measured on this many tokens of one of a batch's rows."""
        affordable = max(_FEWEST_PROBE_TOKENS, rows * seq_len // _BATCH_TOKENS_PER_PROBE_TOKEN)
        return min(seq_len, _MOST_PROBE_TOKENS, affordable)

    def watching_attention(self, on_largest_logit: Callable[[Tensor], None]) -> AbstractContextManager[object]:
        """Returns a context in which each attention reports its largest logit, as far as that can be seen."""
        return AttentionWatcher(on_largest_logit)

    def head(self) -> Tensor | None:
        """Returns the weight that makes the logits, which is the embedding where the two are tied."""
        vocab_size = self.config.model.vocab_size
        modules = list(self.module.modules())
        for module in reversed(modules):
            if isinstance(module, nn.Linear) and module.out_features == vocab_size:
                return module.weight
        for module in modules:
            if isinstance(module, nn.Embedding) and len(module.weight) == vocab_size:
                return module.weight
        return None

    def roles(self) -> dict[str, Role]:
        """Gives each trained weight the role by which the optimizer treats it. A tied embedding is the head."""
        head = self.head()
        embeddings = {id(module.weight) for module in self.module.modules() if isinstance(module, nn.Embedding)}

        def role(weight: Tensor) -> Role:
            if weight is head:
                return "head"
            if id(weight) in embeddings:
                return "embedding"
            return "matrices" if weight.ndim > 1 else "vectors"

        return {name: role(weight) for name, weight in self.module.named_parameters() if weight.requires_grad}

    def param_groups(self) -> list[dict[str, Any]]:
        """Groups of weights that are to be trained by AdamW with settings of their own."""
        return []

    def matrix_parts(self, name: str) -> list[int] | None:
        """For a fused projection, returns the number of rows of each matrix in it."""
        return None

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.module.parameters())

    def flops_per_token(self, seq_len: int) -> int | None:
        """Counts the forward and backward passes. None means that the cost is unknown."""
        return None

    @abstractmethod
    def activation_bytes_per_token(self, machine: Machine) -> int:
        """Estimates what a forward pass keeps for the backward pass."""

    def workspace_bytes(self, machine: Machine, tokens: int) -> int:
        """Estimates a micro-batch's GPU memory beyond activations. The default is autocast's copy of the weights."""
        return 0 if machine.precision == "fp32" else 2 * self.parameter_count

    @abstractmethod
    def counterparts(self) -> dict[str, dict[str, torch.Size]]:
        """For each trained weight, gives the names and shapes that another trainer's checkpoint has for its parts."""

    @abstractmethod
    def from_foreign(self, tensors: Mapping[str, Tensor], origin: str) -> NamedTensors:
        """Translates another trainer's weights, which come from `origin`."""

    @classmethod
    def without_padding(cls, model: Model, tensors: NamedTensors, vocabulary: int) -> tuple[Model, NamedTensors]:
        """Returns the same network with only the first `vocabulary` ids, or as it is if it cannot be cut safely."""
        return model, tensors

    @classmethod
    @abstractmethod
    def to_transformers(
        cls, model: Model, tensors: NamedTensors, *, context: int, end_of_text: int | None, dtype: str
    ) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
        """Returns a `config.json` and the weights for transformers, or refuses. It runs no code of a user's."""
