"""Llama, Qwen2 and Qwen3: one architecture, but for biases and a norm on queries and keys."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker_engine.batch import Batch
from stoker_engine.models.layers import Attention, GatedMlp, Parts, RmsNorm
from stoker_engine.models.rope import RotaryAngles
from stoker_kernels.interface import LayerCache

EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class _DecoderLayer:
    def __init__(self, parts: Parts, name: str) -> None:
        self.attention_norm = RmsNorm(parts, f"{name}.input_layernorm", parts.config.hidden_size)
        self.attention = Attention(parts, f"{name}.self_attn")
        self.mlp_norm = RmsNorm(parts, f"{name}.post_attention_layernorm", parts.config.hidden_size)
        self.mlp = GatedMlp(parts, f"{name}.mlp")


class DenseModel:
    def __init__(self, parts: Parts, activation_dtype: torch.dtype) -> None:
        config, weights = parts.config, parts.weights
        table_shape = (config.vocab_size, config.hidden_size)
        self._kernels = parts.kernels
        self._activation_dtype = activation_dtype
        self._embedding = weights.declare({EMBEDDING: table_shape})
        self._angles = RotaryAngles(config.rope, config.head_dim, weights.device)
        self._layers = [_DecoderLayer(parts, f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = RmsNorm(parts, "model.norm", config.hidden_size)
        self._head = self._embedding if config.tied_head else weights.declare({_HEAD: table_shape})

    def has_finite_embedding(self) -> bool:
        """One forward pass meets every other weight, but only the rows of its own tokens."""
        return self._head is self._embedding or all(bound.isfinite() for bound in torch.aminmax(self._embedding))

    def logits(self, batch: Batch, caches: Sequence[Sequence[LayerCache]], on_layer: Callable[[], None]) -> Tensor:
        """Write every token's KV, and return the logits of `batch.sample_rows`."""
        (group_batch,), (layer_caches,) = batch.groups, caches
        cos_sin = self._angles(batch.positions)
        x = self._embedding[batch.token_ids].to(self._activation_dtype)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self._layers, layer_caches, strict=True):
            x = layer.attention(layer.attention_norm.after_adding(x, residual), cos_sin, group_batch, cache)
            x = layer.mlp(layer.mlp_norm.after_adding(x, residual))
            on_layer()
        x = self._final_norm.after_adding(x[batch.sample_rows], residual[batch.sample_rows])
        return self._kernels.linear(x, self._head)
