"""The tiny model and the draft that a row's features call for."""

from stoker_core.checkpoint.source import open_checkpoint
from support.checkpoints import edit_config, write_tiny_checkpoint
from support.eagle import HEADS, write_tiny_head
from support.sighted import write_sighted

_FAMILIES = {"ordinary": "qwen3_moe", "latent": "deepseek_v3", "chunked": "llama4_text"}  # all have experts
_SIGHTED = {"ordinary": "idefics3", "latent": "kimi"}


def write_model(root, row, seed=0):
    root /= f"seed-{seed}"
    if row.input == "image":
        return write_sighted(root, _SIGHTED[row.cache], seed)
    folder = root / row.cache
    return folder if folder.exists() else write_tiny_checkpoint(folder, _FAMILIES[row.cache], seed=seed)


def write_proposer(folder, row, model):
    """What `--speculate` takes."""
    if row.proposer == "draft":
        return write_tiny_checkpoint(folder, seed=7, num_hidden_layers=1)
    if row.proposer == "eagle":
        write_tiny_head(folder, model, **HEADS["kimi" if row.cache == "latent" else "original"])
        last = open_checkpoint(str(model)).config.layers - 1
        edit_config(folder, stoker_feature_layers=[0, 1, last])  # so that each stage of a pipeline has some
        return folder
    return "ngram"
