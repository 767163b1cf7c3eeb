"""A random head whose guesses hang on its KV. Those of a plain one hardly change when all of that is zeroed."""

from safetensors.torch import load_file, save_file

from support.eagle import HEADS, write_tiny_head


def write_attentive_head(folder, target, name):
    path = write_tiny_head(folder, target, **HEADS[name]) / "model.safetensors"
    tensors = {key: tensor * (30 if "o_proj" in key else 1) for key, tensor in load_file(path).items() if key != "t2d"}
    save_file(tensors, path, {"format": "pt"})
    return folder
