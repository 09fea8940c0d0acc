"""Milepost's network with short convolutions or value embeddings, for transformers 5. Each export carries a copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.qwen3 import Qwen3Config, Qwen3ForCausalLM, Qwen3Model
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, apply_rotary_pos_emb

KERNEL = 3


class MilepostConfig(Qwen3Config):
    """Beside Qwen3's settings it has `qk_norm`, `short_conv` and `value_embeddings`."""

    model_type = "milepost"


def earlier_tokens(is_text: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """For each distance, says where the token that far before each of the last `length` lies, and if there is one.

    Padding may lie anywhere in a row, so distances are counted in tokens of text.
    """
    places, numbers = (~is_text).argsort(stable=True), is_text.cumsum(-1)[:, -length:] - 1
    return [(places.gather(1, (numbers - distance).clamp(min=0)), numbers >= distance) for distance in range(KERNEL)]


class ShortConv(nn.Module):
    """Adds a causal, depthwise convolution to its input. The taps lie end to end in `weight`, oldest first."""

    def __init__(self, width: int, cache_index: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(KERNEL * width))
        self.cache_index = cache_index

    def forward(self, x: Tensor, positions: Tensor, earlier: list[tuple[Tensor, Tensor]], cache: Any) -> Tensor:
        history = x
        if cache is not None:
            # As a layer of the cache, the inputs are reordered and cropped along with the keys.
            cache.layers += [DynamicLayer() for _ in range(self.cache_index + 1 - len(cache.layers))]
            history = cache.update(x[:, None], x[:, None, :, :1], self.cache_index)[0][:, 0]
        for distance, weight in enumerate(reversed(self.weight.chunk(KERNEL))):
            places, exists = earlier[distance]
            # In a packed row, each document's positions start at 0.
            is_seen = exists & (positions >= distance)
            x = x + weight * history.take_along_dim(places[..., None], dim=1) * is_seen[..., None]
        return x


class MilepostLayer(Qwen3DecoderLayer):
    def __init__(self, config: MilepostConfig, index: int) -> None:
        super().__init__(config, index)
        self.config = config
        if not config.qk_norm:
            self.self_attn.q_norm = self.self_attn.k_norm = nn.Identity()  # type: ignore[assignment]
        if config.short_conv:
            self.attention_conv = ShortConv(config.hidden_size, config.num_hidden_layers + 2 * index)
            self.ffn_conv = ShortConv(config.hidden_size, config.num_hidden_layers + 2 * index + 1)
        if config.value_embeddings:
            self.value_embedding = nn.Embedding(config.vocab_size, self.self_attn.v_proj.out_features)
            self.embedding_mix = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, x: Tensor, *, token_ids: Tensor, embedded: Tensor, earlier: Any, **inputs: Any) -> Tensor:
        cache = inputs.get("cache", inputs.get("past_key_values"))  # Its name changed within transformers 5.
        if self.config.value_embeddings:
            x = x + self.embedding_mix * embedded
        normed = self.input_layernorm(x)
        if self.config.short_conv:
            normed = self.attention_conv(normed, inputs["position_ids"], earlier, cache)
        x = x + self._attend(normed, token_ids, inputs["position_embeddings"], inputs["attention_mask"], cache)
        normed = self.post_attention_layernorm(x)
        if self.config.short_conv:
            normed = self.ffn_conv(normed, inputs["position_ids"], earlier, cache)
        output: Tensor = x + self.mlp(normed)
        return output

    def _attend(self, x: Tensor, token_ids: Tensor, rotary: Any, mask: Tensor | None, cache: Any) -> Any:
        attention = self.self_attn
        values = attention.v_proj(x) + (self.value_embedding(token_ids) if self.config.value_embeddings else 0)
        q, k, v = (
            part.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for part in (attention.q_proj(x), attention.k_proj(x), values)
        )
        q, k = apply_rotary_pos_emb(attention.q_norm(q), attention.k_norm(k), *rotary)
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx)
        return attention.o_proj(sdpa_attention_forward(attention, q, k, v, mask)[0].flatten(2))


class MilepostModel(Qwen3Model):
    config_class = MilepostConfig

    def __init__(self, config: MilepostConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(MilepostLayer(config, index) for index in range(config.num_hidden_layers))

    def forward(self, input_ids: Any = None, attention_mask: Any = None, inputs_embeds: Any = None, **rest: Any) -> Any:
        if input_ids is None and self.config.value_embeddings:
            raise ValueError("Value embeddings are looked up by token. Give input_ids in place of inputs_embeds.")
        embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = rest.get("cache", rest.get("past_key_values"))
        earlier = self._earlier(embedded, attention_mask, cache) if self.config.short_conv else None
        for_layers = {"token_ids": input_ids, "embedded": embedded, "earlier": earlier}
        return super().forward(inputs_embeds=embedded, attention_mask=attention_mask, **for_layers, **rest)

    @staticmethod
    def _earlier(embedded: Tensor, mask: Any, cache: Any) -> list[tuple[Tensor, Tensor]]:
        if getattr(cache, "is_compileable", False):
            raise ValueError("Short convolutions cannot use a static cache. Leave out cache_implementation.")
        rows, length, _ = embedded.shape
        if mask is None:
            mask = embedded.new_ones(rows, length + (0 if cache is None else cache.get_seq_length()))
        if getattr(mask, "ndim", None) != 2:
            raise ValueError("Short convolutions need a 2D attention_mask. For packed rows, give position_ids.")
        return earlier_tokens(mask.bool(), length)


class MilepostForCausalLM(Qwen3ForCausalLM):
    config_class = MilepostConfig
    _no_split_modules = ["MilepostLayer"]  # noqa: RUF012
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = _can_compile_fullgraph = False

    def __init__(self, config: MilepostConfig) -> None:
        super().__init__(config)
        self.model = MilepostModel(config)
        self.post_init()

    def resize_token_embeddings(self, *arguments: Any, **options: Any) -> nn.Embedding:
        """A new token's value embeddings start at zero."""
        embedding = super().resize_token_embeddings(*arguments, **options)
        for layer in self.model.layers if self.config.value_embeddings else ():
            old = layer.get_parameter("value_embedding.weight")
            resized = F.pad(old.detach(), (0, 0, 0, len(embedding.weight) - len(old)))
            layer.value_embedding = nn.Embedding.from_pretrained(resized, freeze=not old.requires_grad)
        return embedding
