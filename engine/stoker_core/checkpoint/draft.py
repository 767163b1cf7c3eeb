"""The weights that guess tokens for a model: a smaller model, or an EAGLE-3 head."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from stoker_core.checkpoint.architecture import ModelConfig
from stoker_core.checkpoint.config import naming, parse_config, read_config, read_keys
from stoker_core.checkpoint.eagle import FEATURES, Eagle, layer_config, parse_head
from stoker_core.checkpoint.hub import TOKENIZER_FILES, hub_draft_folder
from stoker_core.checkpoint.identity import weights_identity
from stoker_core.checkpoint.source import Checkpoint, FolderState, local_folder, open_checkpoint
from stoker_core.checkpoint.tensors import StoredTensor, find_tensors, shard_names
from stoker_core.errors import StokerError
from stoker_core.kv_format import CacheGroup
from stoker_core.report import OnProgress


@dataclass(frozen=True)
class Draft:
    source: str
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    identity: str
    state: FolderState
    eagle: Eagle | None = None

    @property
    def cache_group(self) -> CacheGroup:
        """Its name enters the blocks' names, so no block that another draft has written is ever taken."""
        (group,) = self.config.cache_layout
        return structs.replace(group, name=f"draft {self.identity}", shifted=self.eagle is not None)


def open_draft(source: str, target: Checkpoint, on_progress: OnProgress = lambda _: None) -> Draft:
    """Downloads if it must. Raises `StokerError` for anything missing, damaged, or made for another model."""
    with naming_draft(source):
        folder = local_folder(source) or hub_draft_folder(source, on_progress, _require_runnable)
        state, tensors = FolderState(folder), find_tensors(folder)
        if FEATURES not in tensors:
            return _open_model(source, folder, target, on_progress)
        config, eagle = _read_head(folder / "config.json", tensors, target.config)
        shards = [folder / name for name in shard_names(folder)]
        return Draft(
            source, config, tensors, weights_identity(folder / "config.json", shards, on_progress), state, eagle
        )


def outline_draft(source: str, target: ModelConfig, on_progress: OnProgress = lambda _: None) -> Draft:
    """Enough to plan memory with, and not to serve: no weights are hashed and no tokenizers compared."""
    with naming_draft(source):
        folder = local_folder(source) or hub_draft_folder(source, on_progress, _require_runnable)
        state, tensors, path = FolderState(folder), find_tensors(folder), folder / "config.json"
        if FEATURES not in tensors:
            return Draft(source, _as_draft(read_config(path), target), tensors, "", state)
        config, eagle = _read_head(path, tensors, target)
        return Draft(source, config, tensors, "", state, eagle)


@contextmanager
def naming_draft(source: str) -> Iterator[None]:
    """Or an error would read as if it were about the model."""
    try:
        yield
    except OSError as error:
        raise StokerError(f"cannot speculate with {source}: cannot read {error.filename}: {error.strerror}") from error
    except StokerError as error:
        raise StokerError(f"cannot speculate with {source}: {error}") from error


def _require_runnable(path: Path) -> None:
    """As a model or as a head: without the tensors, it is not yet known which it is."""
    keys = read_keys(path)
    with suppress(ValueError, StokerError):
        layer_config(keys)
        return
    with naming(path):
        parse_config(keys)


def _open_model(source: str, folder: Path, target: Checkpoint, on_progress: OnProgress) -> Draft:
    own = open_checkpoint(str(folder.absolute()), on_progress)
    config = _as_draft(own.config, target.config)
    _require_same_tokens(own, target)
    return Draft(source, config, own.tensors, own.identity, own.state)


def _as_draft(config: ModelConfig, target: ModelConfig) -> ModelConfig:
    _require_same("vocabulary has {:,} tokens", config.vocab_size, target.vocab_size)
    if config.interleaving.chunked_layers:
        raise StokerError("a model with chunked attention cannot be a draft")
    return replace(config, vision=None)


def _read_head(path: Path, tensors: dict[str, StoredTensor], target: ModelConfig) -> tuple[ModelConfig, Eagle]:
    keys = read_keys(path)
    with naming(path):
        config, eagle = parse_head(keys, tensors, target.layers)
    _require_same("vocabulary has {:,} tokens", config.vocab_size, target.vocab_size)
    _require_same("features are {:,} wide", eagle.feature_width, target.hidden_size)
    if not eagle.has_embedding:
        _require_same("embeddings are {:,} wide", config.hidden_size, target.hidden_size)
    return config, eagle


def _require_same(what: str, drafts: int, targets: int) -> None:
    if drafts != targets:
        raise StokerError(f"the draft's {what.format(drafts)}, and the model's {what.format(targets)}")


class _Tokens(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(Struct):
    model: _Tokens


def _require_same_tokens(draft: Checkpoint, target: Checkpoint) -> None:
    """Added tokens may differ, as they do between a base model and its chat version."""
    own, targets = _tokens_by_id(draft), _tokens_by_id(target)
    for token_id in sorted(own.keys() & targets.keys()):
        if own[token_id] != targets[token_id]:
            raise StokerError(
                f"the vocabularies differ: token {token_id} is {own[token_id][:40]!r} in the draft, "
                f"and {targets[token_id][:40]!r} in the model"
            )


def _tokens_by_id(checkpoint: Checkpoint) -> dict[int, str]:
    files, (json_name, tiktoken_name) = checkpoint.text_files.files, TOKENIZER_FILES
    if json_name not in files:
        return dict(enumerate(files[tiktoken_name].splitlines()))
    with naming(checkpoint.folder / json_name):
        vocab = msgspec.json.decode(files[json_name], type=_Tokenizer).model.vocab
    if isinstance(vocab, dict):
        return {token_id: token for token, token_id in vocab.items()}
    return {token_id: token for token_id, (token, _) in enumerate(vocab)}
