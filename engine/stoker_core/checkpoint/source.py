"""From what an operator typed, a folder or a Hugging Face id, to a checkpoint that is known to be whole."""

import hashlib
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from stoker_core.checkpoint.architecture import ModelConfig
from stoker_core.checkpoint.config import read_config
from stoker_core.checkpoint.hub import PREPROCESSOR_FILE, TEXT_FILES, TOKENIZER_FILES, hub_config, hub_folder
from stoker_core.checkpoint.identity import file_state, weights_identity
from stoker_core.checkpoint.tensors import INDEX_FILE, StoredTensor, find_tensors, shard_names
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_core.protocol import TextFiles
from stoker_core.report import OnProgress

SMALL_FILES = (*TEXT_FILES, INDEX_FILE)  # all of a model but its shards


class FolderState:
    """How a model's files stood at one moment. What was read since then belongs together only if none has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._states = {name: self._state(name) for name in SMALL_FILES}
        self._states |= {name: self._state(name) for name in shard_names(folder)}

    def require_unchanged(self) -> None:
        for name, state in self._states.items():
            if self._state(name) != state:
                raise StokerError(f"{self._folder / name} changed while it was being read; retry once it is written")

    def _state(self, name: str) -> str | None:
        try:
            return file_state(self._folder / name)
        except OSError:
            return None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    text_files: TextFiles
    identity: str  # of the weights
    state: FolderState  # from before any of it was read

    @property
    def version(self) -> str:
        return version_of(self.identity, self.text_files)


def version_of(identity: str, text_files: TextFiles) -> str:
    """A new tokenizer or chat template makes a new version too."""
    return hashlib.sha256(msgspec.json.encode([identity, sorted(text_files.files.items())])).hexdigest()[:12]


def open_checkpoint(source: str, on_progress: OnProgress = lambda _: None) -> Checkpoint:
    """Downloads if it must. Raises `StokerError` for anything missing, damaged or unsupported."""
    folder = local_folder(source) or hub_folder(source, on_progress)
    state = FolderState(folder)
    config = read_config(folder / "config.json")
    tensors = find_tensors(folder)
    if config.vision and not config.vision.is_among(tensors):
        config = replace(config, vision=None)
    try:
        text_files = decode_text_files(read_small_files(folder))
        identity = weights_identity(
            folder / "config.json", [folder / name for name in shard_names(folder)], on_progress
        )
    except OSError as error:
        raise StokerError(f"cannot read {error.filename}: {error.strerror}") from error
    state.require_unchanged()
    return Checkpoint(folder, config, tensors, text_files, identity, state)


def find_config(source: str) -> ModelConfig:
    """`source` may also be a lone config file. No weights are read or fetched."""
    path = expand_home(source)
    if source.endswith(".json") or os.path.isfile(path):  # noqa: PTH113 (it takes a name that is too long for no file)
        return read_config(path)
    folder = local_folder(source)
    return read_config(folder / "config.json" if folder else hub_config(source))


def local_folder(source: str) -> Path | None:
    """None for what can only be a Hugging Face id."""
    path = expand_home(source)
    try:
        is_folder, is_file = bool(source) and path.is_dir(), path.is_file()
    except OSError as error:
        raise StokerError(f"cannot read {source}: {error.strerror}") from error
    if is_folder:
        return path
    if is_file:
        raise StokerError(f"{source} is a file; give the folder that holds config.json")
    if source.startswith(("/", ".", "~")):
        raise StokerError(f"the model folder {source} does not exist")
    return None


def read_small_files(folder: Path) -> dict[str, bytes]:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise StokerError(f"{folder / 'tokenizer.json'} is missing")
    return {name: (folder / name).read_bytes() for name in SMALL_FILES if (folder / name).exists()}


def decode_text_files(small_files: Mapping[str, bytes]) -> TextFiles:
    def decode(name: str) -> str:
        return io.TextIOWrapper(io.BytesIO(small_files[name]), "utf-8-sig", errors="replace").read()

    unused = [name for name in TOKENIZER_FILES if name in small_files][1:]
    if b'"idefics3"' not in small_files.get("config.json", b""):  # no other family's version depends on that file
        unused.append(PREPROCESSOR_FILE)
    return TextFiles({name: decode(name) for name in TEXT_FILES if name in small_files and name not in unused})
