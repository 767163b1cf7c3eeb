"""Quantised copies of a checkpoint. The original is left holding exactly what the copy dequantises to."""

import re
import shutil

import torch

from support.checkpoints import edit_config, edit_tensors

_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32, "actorder": None}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
}


def _fp8_by(strategy):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"0": {"weights": weights}},
    }


def _scaled(weight, rows, columns, largest):
    """The weights over their scales, the scales, and the scales repeated for each weight."""
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (peaks / largest).bfloat16().float()
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: weight.shape[0], : weight.shape[1]]
    return weight / spread, scales, spread


def _int4(weight):
    ratios, scales, spread = _scaled(weight, 1, 32, 7)
    values = ratios.round().clamp(-8, 7)
    nibbles = (values.long() + 8).view(len(weight), -1, 8)
    words = sum(nibbles[..., place] << 4 * place for place in range(8)).to(torch.int32)
    stored = {"weight_packed": words, "weight_scale": scales.bfloat16(), "weight_shape": torch.tensor(weight.shape)}
    return stored, values * spread


def _fp8(scale_name, block):
    def quantise(weight):
        rows, columns = (side or size for side, size in zip(block, weight.shape, strict=True))
        ratios, scales, spread = _scaled(weight, rows, columns, 440)
        values = ratios.to(torch.float8_e4m3fn)
        return {"weight": values, scale_name: scales if any(block) else scales[0]}, values.float() * spread

    return quantise


SCHEMES = {
    "int4": (INT4_EXPERTS, r"\.experts\.\d+\.", _int4),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "_proj", _fp8("weight_scale_inv", (16, 16))),
    "fp8 channels": (_fp8_by("channel"), "_proj", _fp8("weight_scale", (1, 0))),
    "fp8 tensors": (_fp8_by("tensor"), "_proj", _fp8("weight_scale", (0, 0))),
}


def write_quantised(original, folder, scheme):
    """`original` must be float32."""
    declared, pattern, quantise = SCHEMES[scheme]
    shutil.copytree(original, folder)
    restored = {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(".weight") and re.search(pattern, name)]:
            stored, restored[name] = quantise(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}
        return tensors

    edit_tensors(folder, pack)
    assert restored
    edit_config(folder, quantization_config=declared)
    edit_tensors(original, lambda tensors: tensors | restored)
    return folder
