"""An EAGLE-3 head that can be differentiated. Its parameters have the names of the original published layout."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker_core.checkpoint.architecture import ModelConfig, Rope
from stoker_engine.models.rope import RotaryAngles

_MOST_MLP_WIDTHS = 4


def head_config(target: ModelConfig, draft_vocab_size: int) -> dict[str, object]:
    """It lists no feature layers: engines count them in two ways, and all agree on the default."""
    shape = _Shape(target)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_size,
        "num_hidden_layers": 1,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": target.context_tokens,
        "rms_norm_eps": target.norm_eps,
        "rope_theta": target.rope.rope_theta,
        "tie_word_embeddings": False,
        "torch_dtype": target.dtype,
    }


class _Shape:
    """That of a layer of the target, as far as a plain Llama layer can have it."""

    def __init__(self, target: ModelConfig) -> None:
        self.width, self.heads = target.hidden_size, target.heads
        self.head_dim = target.latent.value_dim if target.latent else target.head_dim
        # With one for each head, this layer would cache half as much as all of a latent model's together.
        self.kv_heads = math.gcd(target.heads, 2) if target.latent else target.kv_heads
        active = target.mixture.top_k * target.mixture.width if target.mixture else 0
        self.mlp_size = max(target.mlp_size, min(active, _MOST_MLP_WIDTHS * self.width))


def _linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class _Layer(nn.Module):
    def __init__(self, shape: _Shape, eps: float) -> None:
        super().__init__()
        width, queries, keys = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.hidden_norm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = _linears(
            q_proj=(2 * width, queries), k_proj=(2 * width, keys), v_proj=(2 * width, keys), o_proj=(queries, width)
        )
        self.mlp = _linears(
            gate_proj=(width, shape.mlp_size), up_proj=(width, shape.mlp_size), down_proj=(shape.mlp_size, width)
        )


class Head(nn.Module):
    target_ids: Tensor
    feature_scale: Tensor

    def __init__(self, target: ModelConfig, embedding: Tensor, target_ids: Tensor) -> None:
        """`target_ids` is the draft vocabulary, in rising order. The `embedding` is the target's, and stays frozen."""
        super().__init__()
        self._shape = shape = _Shape(target)
        self._embedding = embedding
        rope = Rope("default", target.rope.rope_theta, target.context_tokens)
        self._angles = RotaryAngles(rope, shape.head_dim, embedding.device)
        self.fc = nn.Linear(3 * shape.width, shape.width, bias=False)
        self.midlayer = _Layer(shape, target.norm_eps)
        self.norm = nn.RMSNorm(shape.width, target.norm_eps)
        self.lm_head = nn.Linear(shape.width, len(target_ids), bias=False)
        self.register_buffer("target_ids", target_ids)
        # Some channels of a residual stream are hundreds of times the others, and no one learning rate suits both.
        self.register_buffer("feature_scale", torch.ones(3 * shape.width))
        self.to(embedding.device)

    def published_tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        weights = dict(self.named_parameters()) | {"fc.weight": self.fc.weight * self.feature_scale}
        target_ids = self.target_ids.cpu()
        return {name: weight.detach().to("cpu", dtype) for name, weight in weights.items()} | {
            "d2t": target_ids - torch.arange(len(target_ids)),
            "t2d": torch.zeros(len(self._embedding), dtype=torch.bool).index_fill(0, target_ids, True),
        }

    def unroll(self, token_ids: Tensor, features: Tensor, first: int, depth: int) -> Iterator[Tensor]:
        """The logits at each depth of every chain of guesses that starts at a position from `first` on.

        Chain i, at depth k, stands at position i + k, reads token i + k + 1 and predicts token i + k + 2. As when it is
        served, it sees the target's features up to i, and after that only its own states. Chains that would predict
        beyond the last token drop out, so each depth has one row fewer.
        """
        layer, end = self.midlayer, len(token_ids) - 2
        positions = torch.arange(end, device=token_ids.device)
        cos_sin = self._angles(positions)[:, None]
        embedded = layer.input_layernorm(self._embedding[token_ids[1:-1]].float())
        state = self.fc(features[:end].float() * self.feature_scale)
        unseen = positions > positions[first:, None]
        keys, values = list[Tensor](), list[Tensor]()
        for step in range(min(depth, end - first)):
            chains = end - first - step
            rows = slice(first + step if step else 0, end)  # the prompt's rows are needed once, for keys and values
            inputs = torch.cat([embedded[rows], layer.hidden_norm(state)], dim=1)
            keys.append(_rotated(self._heads("k_proj", inputs), cos_sin[rows]))
            values.append(self._heads("v_proj", inputs))
            query = _rotated(self._heads("q_proj", inputs[-chains:]), cos_sin[-chains:])
            state = state[-chains:] + layer.self_attn["o_proj"](_attend(query, keys, values, unseen[:chains]))
            normed = layer.post_attention_layernorm(state)
            state = state + layer.mlp["down_proj"](
                F.silu(layer.mlp["gate_proj"](normed)) * layer.mlp["up_proj"](normed)
            )
            yield self.lm_head(self.norm(state))
            state = state[:-1]

    def _heads(self, projection: str, inputs: Tensor) -> Tensor:
        projected: Tensor = self.midlayer.self_attn[projection](inputs)
        return projected.view(len(inputs), -1, self._shape.head_dim)


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), cos_sin.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(query: Tensor, keys: list[Tensor], values: list[Tensor], unseen: Tensor) -> Tensor:
    """The first keys and values are shared by all chains. Each later one has a row for each chain."""
    chains, _, head_dim = query.shape
    query = query.view(chains, keys[0].shape[1], -1, head_dim) * head_dim**-0.5
    shared = torch.einsum("ckgd,tkd->ckgt", query, keys[0]).masked_fill(unseen[:, None, None], -math.inf)
    own = [(query * key[:chains, :, None]).sum(-1, keepdim=True) for key in keys[1:]]
    weights = torch.cat([shared, *own], dim=-1).softmax(-1)
    of_shared, *of_own = weights.split_with_sizes([len(keys[0]), *[1] * len(own)], dim=-1)
    mixed = torch.einsum("ckgt,tkd->ckgd", of_shared, values[0])
    for weight, value in zip(of_own, values[1:], strict=True):
        mixed = mixed + weight * value[:chains, :, None]
    return mixed.reshape(chains, -1)
