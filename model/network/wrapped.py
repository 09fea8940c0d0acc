"""Any causal language model of transformers as a `Network`.

The model is built from its `config.json` and runs its own forward pass. Where its head is a plain linear layer, the
head is bypassed in training and `loss.summed_loss` takes its place, which saves the memory of the full logits. Families
differ in ways that no config states, so the constructor tests the model on a few tokens: that it is causal, that it can
keep documents apart, and that it does not rescale the head's output.
"""

import copy
import inspect
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from ...core.config import Config, Model
from ...core.errors import BadInputError
from ...core.host import cache_folder
from ...core.records import FastPath, Machine
from .hf_config import has_own_code, import_transformers, with_vocabulary
from .interface import FULL_LOGIT_BYTES, Cache, NamedTensors, Network, truncate_tensors
from .loss import capped, piece_tokens, summed_loss, token_losses

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
"""The names that families give to the number of experts."""
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_SPARE_POSITIONS = 8
"""A learned position embedding has fewer extra rows than this. OPT's has two."""
_CAUSAL_TOLERANCE = 1e-3
"""Logits that differ by less than this share of the largest are taken to differ only by rounding."""
_PROBE_LOGIT = 50
"""The head is tested with logits up to this size, at which a scale or a cap shows."""


class _TransformersCache:
    """Holds transformers' own cache, which serves all layers."""

    def __init__(self) -> None:
        self.length = 0
        self.keys_and_values: Any = None


class WrappedNetwork(Network):
    module: Any

    def __init__(self, config: Config, device: str, source: bytes | None) -> None:
        super().__init__(config, device, source)
        self.module = _build(config.model.transformers, source, config.seed, on_meta=device == "meta").eval()
        settings = self.module.config.get_text_config()
        self._settings = settings
        self.width = getattr(settings, "hidden_size", None)
        self._softcap = getattr(settings, "final_logit_softcapping", None)
        # A mixture of experts computes its load-balancing loss only when it is asked for the router's logits.
        self._routing = {"output_router_logits": True} if hasattr(settings, "output_router_logits") else {}
        self._compiled = False
        self._has_fused_loss = False
        _require_positions(self.module, max(config.train.seq_lens))
        head = self.module.get_output_embeddings()
        self._loss_in_pieces = type(head) is nn.Linear and head.bias is None
        if device != "meta":
            self._require_causal()
            self._loss_in_pieces = self._loss_in_pieces and self._returns_head_output()
            self.module.to(device)

    @classmethod
    def serves(cls, model: Model) -> bool:
        return bool(model.transformers)

    def logits(self, ids: Tensor, caches: Sequence[Cache] = ()) -> Tensor:
        if not caches:
            return cast(Tensor, self.module(input_ids=ids, use_cache=False).logits)
        [past] = caches
        assert isinstance(past, _TransformersCache)
        last_only = {"logits_to_keep": 1} if self._takes("logits_to_keep") else {}
        output = self.module(input_ids=ids, past_key_values=past.keys_and_values, use_cache=True, **last_only)
        past.keys_and_values = output.past_key_values
        past.length += ids.shape[1]
        return cast(Tensor, output.logits)

    def loss(
        self, ids: Tensor, targets: Tensor, documents: Tensor | None = None, gradient_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        output, hidden = self._forward(ids, documents)
        if hidden is not None:
            nats = summed_loss(
                hidden,
                self.head(),
                targets.flatten(),
                self._softcap,
                compiled=self._compiled,
                gradient_scale=gradient_scale,
                fused=self._has_fused_loss,
            )
        else:
            nats = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        auxiliary = getattr(output, "aux_loss", None)
        if not isinstance(auxiliary, Tensor):
            return nats, None
        coefficient = getattr(self._settings, "router_aux_loss_coef", getattr(self._settings, "aux_loss_coef", 1))
        return nats, auxiliary * coefficient

    def token_losses(self, ids: Tensor, targets: Tensor, documents: Tensor | None = None) -> Tensor:
        output, hidden = self._forward(ids, documents)
        if hidden is not None:
            return token_losses(hidden, self.head(), targets.flatten(), self._softcap)
        return F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), reduction="none")

    def _forward(self, ids: Tensor, documents: Tensor | None) -> tuple[Any, Tensor | None]:
        """Returns the model's output. For a loss in pieces it has no logits, and comes with the head's input."""
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if self.training:
            inputs |= self._routing
        if documents is not None:
            inputs["position_ids"] = _position_ids(documents)
        if not self._loss_in_pieces:
            return self.module(**inputs), None
        hidden: list[Tensor] = []

        def keep_input(states: Tensor) -> Tensor:
            hidden.append(states)
            return states.new_zeros(*states.shape[:-1], 1)

        with self._head_replaced_by(keep_input):
            output = self.module(**inputs)
        return output, hidden[0].flatten(0, 1)

    @property
    def blocks(self) -> list[nn.Module]:
        """Families name their list of blocks differently, so the `ModuleList` with the most weights is taken."""
        lists = (module for module in self.module.modules() if isinstance(module, nn.ModuleList))
        return list(max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()), default=()))

    def compile_blocks(self) -> None:
        super().compile_blocks()
        self._compiled = True

    def fast_paths(self) -> set[FastPath]:
        return {"fused_loss"} if self._loss_in_pieces else set()

    def take_fast_paths(self, paths: Sequence[FastPath]) -> None:
        self._has_fused_loss = "fused_loss" in paths

    def new_caches(self, context: int) -> list[Cache]:
        return [_TransformersCache()] if self._takes("past_key_values") else []

    def head(self) -> Tensor:
        weight: Tensor = self.module.get_output_embeddings().weight
        return weight

    def matrix_parts(self, name: str) -> list[int] | None:
        rows = len(self.module.get_parameter(name))
        if name.endswith("gate_up_proj.weight"):
            return [rows // 2, rows // 2]
        kv_heads = getattr(self._settings, "num_key_value_heads", None)
        if name.endswith("qkv_proj.weight") and kv_heads:
            head_counts = (self._settings.num_attention_heads, kv_heads, kv_heads)
            return [rows * count // sum(head_counts) for count in head_counts]
        return None

    def flops_per_token(self, seq_len: int) -> int:
        """Attention counts in full, as for our own network, and of the experts only those that a token is sent to."""
        weights = self.head().numel() + sum(share * weight.numel() for weight, share in self._matrices())
        attention_width = 0
        heads = getattr(self._settings, "num_attention_heads", 0)
        if heads:
            head_width = getattr(self._settings, "head_dim", None) or (self.width or 0) // heads
            attention_width = heads * head_width
        return int(6 * weights + 12 * len(self.blocks) * attention_width * seq_len)

    def activation_bytes_per_token(self, machine: Machine) -> int:
        """Assumes that each matrix keeps its input and its output twice. Experts may be stacked in one weight."""
        values = sum(share * weight.shape[:-2].numel() * sum(weight.shape[-2:]) for weight, share in self._matrices())
        kept = int(2 * values * machine.activation_bytes)
        if machine.activation_checkpointing:
            blocks = max(1, len(self.blocks))
            block_inputs = torch.float32.itemsize * (self.width or 0) * blocks
            kept = kept // blocks + block_inputs
        if not self._loss_in_pieces:
            kept += FULL_LOGIT_BYTES * len(self.head())
        return kept

    def workspace_bytes(self, machine: Machine, tokens: int) -> int:
        total = super().workspace_bytes(machine, tokens)
        if self._loss_in_pieces:
            head = self.head()
            piece_logits = min(tokens, piece_tokens(len(head), on_cpu=False)) * len(head)
            # One piece's logits and log-probabilities, and the head's gradient.
            total += torch.float32.itemsize * (2 * piece_logits + head.numel())
        return total

    def counterparts(self) -> dict[str, dict[str, torch.Size]]:
        return {name: {name: self.module.get_parameter(name).shape} for name in self.roles()}

    def from_foreign(self, tensors: Mapping[str, Tensor], origin: str) -> NamedTensors:
        """transformers itself renames the weights, and joins those of experts."""
        loaded, report = _load_copy(self.module, tensors)
        mismatched = [entry[0] for entry in report["mismatched_keys"]]
        wrong = sorted([*report["missing_keys"], *mismatched])
        if wrong:
            raise BadInputError(
                f"{origin} lacks {wrong[0]}, or has it in another shape than its config says.",
                "Download or copy all of it, and leave the model's shape out of your config.",
            )
        if _is_tied(self.module) and not _is_tied(loaded):
            raise BadInputError(
                f"{origin} has a head of its own, and its config ties the head to the embedding.",
                "Set tie_word_embeddings to false in its config.json.",
            )
        own_names = {name for name, _ in (*loaded.named_parameters(), *loaded.named_buffers())}
        return ((name, tensor) for name, tensor in loaded.state_dict().items() if name in own_names)

    @classmethod
    def without_padding(cls, model: Model, tensors: NamedTensors, vocabulary: int) -> tuple[Model, NamedTensors]:
        """The smaller model is built without weights, to learn which of its tensors follow the vocabulary."""
        assert model.transformers
        settings = with_vocabulary(model.transformers, vocabulary)
        smaller = model.model_copy(update={"vocab_size": vocabulary, "transformers": settings})
        if has_own_code(settings):
            whole = dict(tensors)
            tables = _vocabulary_tables(model, whole)
            if not tables:
                return model, whole.items()
            return smaller, truncate_tensors(whole.items(), {name: whole[name][:vocabulary].shape for name in tables})
        module = _build(settings, None, 0, on_meta=True)
        if len(module.get_output_embeddings().weight) != vocabulary:  # The family pads its head by itself.
            return model, tensors
        return smaller, truncate_tensors(tensors, {name: tensor.shape for name, tensor in module.state_dict().items()})

    @classmethod
    def to_transformers(
        cls, model: Model, tensors: NamedTensors, **_: Any
    ) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
        assert model.transformers
        if has_own_code(model.transformers):
            return dict(model.transformers), iter(tensors)
        return dict(model.transformers), _as_saved(model, tensors)

    def _takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.forward).parameters

    def _matrices(self) -> Iterator[tuple[Tensor, float]]:
        """Yields each matrix of the blocks, with the share of it that a token passes through."""
        counts = (getattr(self._settings, name, None) for name in _EXPERT_COUNTS)
        experts = next((count for count in counts if count), 1)
        active_experts = getattr(self._settings, "num_experts_per_tok", None) or experts
        for block in self.blocks:
            for name, weight in block.named_parameters():
                if weight.ndim > 1:
                    share = active_experts / experts if ".experts." in name else 1.0
                    yield weight, share

    @contextmanager
    def _head_replaced_by(self, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
        head = self.module.get_output_embeddings()
        head.forward = function
        try:
            yield
        finally:
            del head.forward

    @torch.no_grad()
    def _returns_head_output(self) -> bool:
        """Whether the logits are the head's output. Some families scale it, which `summed_loss` would miss."""
        known = torch.linspace(-_PROBE_LOGIT, _PROBE_LOGIT, len(self.head())).expand(1, 2, -1)
        with self._head_replaced_by(lambda _: known.clone()):
            logits = self.logits(torch.zeros(1, 2, dtype=torch.long))
        return logits.shape == known.shape and torch.allclose(logits, capped(known, self._softcap), atol=1e-4)

    @torch.no_grad()
    def _require_causal(self) -> None:
        """A network that sees what it must not would train to a fine loss, and be of no use."""
        name = type(self.module).__name__

        def rows_agree(logits: Tensor) -> bool:
            return torch.allclose(logits[0], logits[1], atol=_CAUSAL_TOLERANCE * float(logits.abs().max()))

        other_last_token = torch.tensor([[3, 4, 5, 6], [3, 4, 5, 7]])
        if not rows_agree(self.logits(other_last_token)[:, :3]):
            raise BadInputError(f"{name} lets a token see those after it.", "Name a causal language model.")
        if self.config.data.isolates:
            # Each row is two documents of two tokens.
            other_first_document = torch.tensor([[3, 4, 5, 6], [7, 4, 5, 6]])
            positions = torch.tensor([0, 1, 0, 1]).expand(2, -1)
            output = self.module(input_ids=other_first_document, position_ids=positions, use_cache=False)
            if not rows_agree(output.logits[:, 2:]):
                raise BadInputError(f"{name} cannot keep documents apart.", "Set data.isolate_documents to false.")


def _position_ids(documents: Tensor) -> Tensor:
    """Each token's position in its document. transformers masks attention wherever the positions start again."""
    columns = torch.arange(documents.shape[1], device=documents.device).expand_as(documents)
    starts_document = documents.diff(prepend=documents[:, :1]) != 0
    document_start = torch.where(starts_document, columns, 0).cummax(dim=1).values
    return columns - document_start


def _class_of(module: nn.Module) -> Any:
    """The model's class in transformers. FSDP replaces it with a subclass."""
    return next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))


def _load_copy(module: Any, tensors: Mapping[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    """Returns another model like `module` with these weights, and transformers' report on them."""
    model, report = _class_of(module).from_pretrained(
        None,
        config=copy.deepcopy(module.config),
        state_dict=dict(tensors),
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    return model, report


def _is_tied(module: Any) -> bool:
    return module.get_output_embeddings().weight is module.get_input_embeddings().weight


def is_untied_by_loading(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    """Says whether the config ties the head to the embedding, but transformers unties them for these weights."""
    module = _build(config, None, 0, on_meta=True)
    if not _is_tied(module):
        return False
    loaded, _ = _load_copy(module, tensors)
    return not _is_tied(loaded)


def _build(published: Mapping[str, Any] | None, source: bytes | None, seed: int, *, on_meta: bool) -> Any:
    """`source` has the files of a model with its own code, which the caller has decided to trust."""
    transformers = import_transformers()
    settings = copy.deepcopy(dict(published or {}))
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        if source:
            files = json.loads(source) | {"config.json": json.dumps(settings)}
            for name, code in files.items():
                Path(folder, Path(name).name).write_text(code, "utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        else:
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        torch.manual_seed(seed)
        with torch.device("meta") if on_meta else nullcontext():
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=bool(source)
            )


def _require_positions(module: Any, seq_len: int) -> None:
    """Refuses rows that are longer than a learned position embedding. Rotary positions have no such limit."""
    limit = getattr(module.config.get_text_config(), "max_position_embeddings", None) or seq_len
    if seq_len <= limit:
        return
    for table in module.modules():
        if not isinstance(table, nn.Embedding) or table is module.get_input_embeddings():
            continue
        if limit <= len(table.weight) < limit + _SPARE_POSITIONS:
            raise BadInputError(
                f"{type(module).__name__} has an embedding for {limit:,} positions, and a row has {seq_len:,}.",
                "Lower train.seq_len.",
            )


def _vocabulary_tables(model: Model, tensors: Mapping[str, Tensor]) -> list[str]:
    """Finds the embedding and the head by their shapes, since an export never runs a model's own code.

    It finds none where another size equals the vocabulary's, or where the code may work out a padded size by itself.
    """
    others = {key: value for key, value in (model.transformers or {}).items() if key != "vocab_size"}
    if any("vocab" in key or value == model.vocab_size for key, value in others.items()):
        return []
    names = [name for name, tensor in tensors.items() if model.vocab_size in tensor.shape]
    if any(_IN_A_BLOCK.search(name) or model.vocab_size in tensors[name].shape[1:] for name in names):
        return []
    return names


def _as_saved(model: Model, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights as `save_pretrained` writes them.

    Published files name some weights differently from a loaded model, and other tools expect the published names.
    """
    module = _build(model.transformers, None, 0, on_meta=True)
    module.load_state_dict(dict(tensors), strict=False, assign=True)
    module.tie_weights()
    # Saving validates the generation config, and the source's may be invalid.
    module.generation_config = import_transformers().GenerationConfig()
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        module.save_pretrained(folder)
        del module
        for path in sorted(Path(folder).glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, file.get_tensor(name)
