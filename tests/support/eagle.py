"""Small EAGLE-3 heads with random weights in each published layout, and a plain reference of their draft step.

The reference shares nothing with the engine. It takes features from `transformers`, and keeps no cache.
"""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from support.checkpoints import write_tiny_checkpoint
from support.oracle import oracle_for

TARGET_LAYERS = 8  # the default features, of layers 2, 4 and 5, are then three different ones
_YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
# Unlike the tiny targets', so that a reader who takes the target's fails.
_LLAMA_LAYER = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
_LATENT_LAYER = {
    "model_type": "kimi_k2",
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 48,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_theta": 5e4,
    "rope_scaling": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0},
}
# Arguments of `write_tiny_head` that between them cover every layout and flag.
HEADS = {
    "original": {"draft_vocab_size": 200},
    "original-whole": {"own_embedding": True, "rope_theta": 5e5, "tie_word_embeddings": True},
    "original-pickled": {"draft_vocab_size": 200, "pickled": True},
    "original-narrow": {"draft_vocab_size": 200, "own_embedding": True, "hidden_size": 64},
    "speculators": {"layout": "speculators", "draft_vocab_size": 200, "own_embedding": True},
    "speculators-residual": {"layout": "speculators", "flags": ["norm_before_residual"], "layer_ids": [3, 4, 7]},
    "speculators-normed": {"layout": "speculators", "flags": ["norm_output", "fc_norm"]},
    "speculators-input-norm": {"layout": "speculators", "flags": ["norm_before_fc"]},
    "speculators-deep": {"layout": "speculators", "num_hidden_layers": 2},
    "kimi": {"layout": "kimi"},
    "kimi-outputs": {"layout": "kimi", "layer_ids": [1, 3, 6]},
}


def write_tiny_target(folder, family="llama", **overrides):
    return write_tiny_checkpoint(folder, family, **{"num_hidden_layers": TARGET_LAYERS} | overrides)


def write_tiny_head(
    folder,
    target,
    layout="original",
    *,
    draft_vocab_size=None,
    own_embedding=False,
    flags=(),
    layer_ids=None,
    pickled=False,
    dtype="bfloat16",
    seed=0,
    **layer_settings,
):
    """`layout` is "original", "speculators" or "kimi", and `flags` are the names of those that are true."""
    of_target = json.loads((target / "config.json").read_text())
    of_target = of_target.get("text_config", of_target)
    layer = {
        "vocab_size": of_target["vocab_size"],
        "hidden_size": of_target["hidden_size"],
        "intermediate_size": 120,
        "num_hidden_layers": 1,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
        "torch_dtype": dtype,
    }
    layer |= (_LATENT_LAYER if layout == "kimi" else _LLAMA_LAYER) | layer_settings
    own = dict.fromkeys(flags, True) | ({"draft_vocab_size": draft_vocab_size} if draft_vocab_size else {})
    if layer["hidden_size"] != of_target["hidden_size"]:
        own["target_hidden_size"] = of_target["hidden_size"]
    listed = {"eagle_aux_hidden_state_layer_ids": layer_ids} if layer_ids else {}
    if layout == "speculators":
        config = _speculators_config(layer, target) | own | listed
    else:
        architecture = "Eagle3DeepseekV2ForCausalLM" if layout == "kimi" else "LlamaForCausalLMEagle3"
        config = {"architectures": [architecture]} | layer | own | ({"eagle_config": listed} if listed else {})

    random = torch.Generator().manual_seed(seed)
    shapes = _shapes(layout, layer, of_target["hidden_size"], draft_vocab_size, own_embedding, flags)
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=random)
        tensors[f"{name}.weight"] = (1 + 0.3 * noise if len(shape) == 1 else 0.1 * noise).to(getattr(torch, dtype))
    if draft_vocab_size:
        kept = torch.randperm(layer["vocab_size"], generator=random)[:draft_vocab_size].sort().values
        tensors["d2t"] = kept - torch.arange(draft_vocab_size)
        tensors["t2d"] = torch.zeros(layer["vocab_size"], dtype=torch.bool).index_fill(0, kept, True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _speculators_config(layer, target):
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": str(target)},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": layer["vocab_size"],
        "norm_before_residual": False,
        "target_hidden_size": None,
    }


def _shapes(layout, layer, target_width, draft_vocab_size, own_embedding, flags):
    width, mlp = layer["hidden_size"], layer["intermediate_size"]
    shapes = {"fc": (width, 3 * target_width), "norm": (width,)}
    shapes["lm_head"] = (draft_vocab_size or layer["vocab_size"], width)
    if own_embedding:
        shapes["embed_tokens"] = (layer["vocab_size"], width)
    if "fc_norm" in flags:
        shapes |= {f"fc_norm.{index}": (target_width,) for index in range(3)}
    if "norm_before_fc" in flags:
        shapes["input_norm"] = (3 * target_width,)
    for number in range(layer["num_hidden_layers"]):
        own = {f"self_attn.{name}": shape for name, shape in _attention_shapes(layer, width * (1 if number else 2))}
        own |= {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width), "mlp.down_proj": (width, mlp)}
        norms = ["input_layernorm", "post_attention_layernorm", *([] if number else ["hidden_norm"])]
        prefix = "midlayer" if layout == "original" else f"layers.{number}"
        shapes |= {f"{prefix}.{name}": shape for name, shape in (own | dict.fromkeys(norms, (width,))).items()}
    return shapes


def _attention_shapes(layer, inputs):
    heads = layer["num_attention_heads"]
    if "kv_lora_rank" not in layer:
        yield "q_proj", (heads * layer["head_dim"], inputs)
        yield "k_proj", (layer["num_key_value_heads"] * layer["head_dim"], inputs)
        yield "v_proj", (layer["num_key_value_heads"] * layer["head_dim"], inputs)
        yield "o_proj", (layer["hidden_size"], heads * layer["head_dim"])
        return
    plain, turned, value = layer["qk_nope_head_dim"], layer["qk_rope_head_dim"], layer["v_head_dim"]
    yield "q_a_proj", (layer["q_lora_rank"], inputs)
    yield "q_a_layernorm", (layer["q_lora_rank"],)
    yield "q_b_proj", (heads * (plain + turned), layer["q_lora_rank"])
    yield "kv_a_proj_with_mqa", (layer["kv_lora_rank"] + turned, inputs)
    yield "kv_a_layernorm", (layer["kv_lora_rank"],)
    yield "kv_b_proj", (heads * (plain + value), layer["kv_lora_rank"])
    yield "o_proj", (layer["hidden_size"], heads * value)


class ReferenceHead:
    """A head's folder of any layout, beside a target that `transformers` loads. All in float32.

    token      t0  t1  t2  t3  | d1  d2        the target has run on t0..t2, and has chosen t3
    position   0   1   2   3     4
    state      f0  f1  f2  y2    y3            f from the target's features, y from the position before
    embedding  t1  t2  t3  d1    d2
    predicts   t2  t3  d1  d2    d3
    """

    def __init__(self, folder, target, layer_ids=None):
        self.config = json.loads((folder / "config.json").read_text())
        self.layer = self.config.get("transformer_layer_config", self.config)
        pickled = folder / "pytorch_model.bin"
        tensors = torch.load(pickled) if pickled.exists() else load_file(folder / "model.safetensors")
        self.weights = {
            name.removesuffix(".weight").replace("midlayer.", "layers.0."): tensor.float()
            for name, tensor in tensors.items()
        }
        self.target = oracle_for(target).model
        self.embedding = self.weights.get("embed_tokens", self.target.get_input_embeddings().weight.detach())
        self.target_ids = torch.arange(len(self.weights["lm_head"])) + tensors.get("d2t", 0)
        depth = self.target.config.num_hidden_layers
        listed = self.config.get("eagle_config", self.config).get("eagle_aux_hidden_state_layer_ids")
        if listed and listed[0] == 1:  # these name the layers' outputs
            listed = [number + 1 for number in listed]
        self.layer_ids = layer_ids or listed or [2, depth // 2, depth - 3]

    @torch.no_grad()
    def features(self, token_ids):
        """[tokens, 3 * the target's width]"""
        states = self.target.base_model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        return torch.cat([states[number][0] for number in self.layer_ids], dim=1)

    def draft(self, token_ids, count, forced=None, features=None):
        """The `count` greedy guesses after `token_ids`, and their logits over the target's whole vocabulary.

        With `forced`, those tokens are fed back in place of the guesses.
        """
        known = len(token_ids) - 1
        states = self._fuse(self.features(token_ids[:-1]) if features is None else features[:known])
        inputs, guesses, rows = list(token_ids[1:]), [], []
        for step in range(count):
            raw = self._layers(self.embedding[inputs], states)[-1]
            normed = self._norm(raw, "norm")
            logits = torch.full((len(self.embedding),), -math.inf)
            logits[self.target_ids] = self.weights["lm_head"] @ normed
            rows.append(logits)
            guesses.append(int(logits.argmax()))
            inputs.append(forced[step] if forced and step < len(forced) else guesses[-1])
            states = torch.cat([states, (normed if self.config.get("norm_output") else raw)[None]])
        return guesses, torch.stack(rows)

    def accepted_runs(self, prompt, answer, count):
        """For each step of greedy speculation that writes `answer`, how many of its `count` guesses were right."""
        tokens, runs = prompt + answer, []
        features, known = self.features(tokens), len(prompt) + 1  # the first token comes from the prefill
        while known < len(tokens):
            guesses, _ = self.draft(tokens[:known], count, features=features)
            due = tokens[known : known + count][: len(tokens) - known - 1]  # the target itself gives a step's last
            runs.append(next((index for index, token in enumerate(due) if token != guesses[index]), len(due)))
            known += runs[-1] + 1
        return runs

    def _norm(self, x, name, eps=None):
        return (
            x * (x.square().mean(-1, keepdim=True) + (eps or self.layer["rms_norm_eps"])).rsqrt() * self.weights[name]
        )

    def _fuse(self, features):
        if self.config.get("norm_before_fc"):
            features = self._norm(features, "input_norm")
        if self.config.get("fc_norm"):
            parts = features.chunk(3, dim=1)
            features = torch.cat([self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)], dim=1)
        return features @ self.weights["fc"].T

    def _layers(self, embeddings, x):
        for number in range(self.layer["num_hidden_layers"]):
            own = f"layers.{number}."
            if number:
                inputs = self._norm(x, own + "input_layernorm")
            else:
                normed = self._norm(x, own + "hidden_norm")
                inputs = torch.cat([self._norm(embeddings, own + "input_layernorm"), normed], dim=1)
                x = normed if self.config.get("norm_before_residual") else x
            x = x + self._attention(inputs, own + "self_attn.")
            inputs = self._norm(x, own + "post_attention_layernorm")
            gate, up, down = (self.weights[f"{own}mlp.{name}_proj"] for name in ("gate", "up", "down"))
            x = x + (F.silu(inputs @ gate.T) * (inputs @ up.T)) @ down.T
        return x

    def _attention(self, x, own):
        query, key, value, scale = (self._latent_heads if "kv_lora_rank" in self.layer else self._plain_heads)(x, own)
        scores = torch.einsum("qhd,khd->hqk", query, key) * scale
        later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(later, -math.inf).softmax(-1), value)
        return mixed.flatten(1) @ self.weights[own + "o_proj"].T

    def _plain_heads(self, x, own):
        heads = self.layer["num_attention_heads"]
        size = len(self.weights[own + "q_proj"]) // heads
        query, key, value = ((x @ self.weights[f"{own}{name}_proj"].T).view(len(x), -1, size) for name in "qkv")
        key, value = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (key, value))
        query, key = (self._turn(*each.chunk(2, dim=-1)) for each in (query, key))
        return query, key, value, size**-0.5

    def _latent_heads(self, x, own):
        weights, heads, plain = self.weights, self.layer["num_attention_heads"], self.layer["qk_nope_head_dim"]
        rank = self.layer["kv_lora_rank"]
        query = self._norm(x @ weights[own + "q_a_proj"].T, own + "q_a_layernorm", 1e-6)
        query = (query @ weights[own + "q_b_proj"].T).view(len(x), heads, -1)
        cached = x @ weights[own + "kv_a_proj_with_mqa"].T
        latent = self._norm(cached[:, :rank], own + "kv_a_layernorm", 1e-6)
        expanded = (latent @ weights[own + "kv_b_proj"].T).view(len(x), heads, -1)
        shared = cached[:, None, rank:].expand(-1, heads, -1)
        query = torch.cat([query[..., :plain], self._turn(query[..., plain::2], query[..., plain + 1 :: 2])], dim=-1)
        key = torch.cat([expanded[..., :plain], self._turn(shared[..., ::2], shared[..., 1::2])], dim=-1)
        scaling = self.layer.get("rope_scaling") or {}
        sharpening = (1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(scaling.get("factor", 1))) ** 2
        return query, key, expanded[..., plain:], query.shape[-1] ** -0.5 * sharpening

    def _turn(self, first, second):
        angles = torch.arange(len(first))[:, None, None] * self._frequencies(first.shape[-1])
        turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def _frequencies(self, pairs):
        theta, scaling = self.layer.get("rope_theta", 10_000), self.layer.get("rope_scaling")
        frequencies = theta ** -(torch.arange(pairs) / pairs)
        if not scaling:
            return frequencies
        assert scaling["type"] == "yarn" and scaling["mscale"] == scaling["mscale_all_dim"], "only Kimi's is known"
        fast, slow = (
            pairs * math.log(scaling["original_max_position_embeddings"] / (2 * math.pi * scaling[key]), theta)
            for key in ("beta_fast", "beta_slow")
        )
        fast, slow = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
        stretched = ((torch.arange(pairs) - fast) / max(slow - fast, 1e-3)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / scaling["factor"], stretched)
