"""From what an operator typed, a folder or a Hugging Face id, to a checkpoint that is known to be whole."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stoker_core.checkpoint.config import ModelConfig, read_config
from stoker_core.checkpoint.hub import TEXT_FILES, hub_folder
from stoker_core.checkpoint.identity import weights_identity
from stoker_core.checkpoint.tensors import StoredTensor, find_tensors
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_core.protocol import TextFiles
from stoker_core.report import OnProgress


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tensors: dict[str, StoredTensor]
    text_files: TextFiles
    identity: str  # of the weights

    @property
    def version(self) -> str:
        """A new tokenizer or chat template makes a new version too."""
        return hashlib.sha256(msgspec.json.encode([self.identity, sorted(self.text_files.files.items())])).hexdigest()[:12]


def open_checkpoint(source: str, on_progress: OnProgress = lambda _: None) -> Checkpoint:
    """Downloads if it must. Raises `StokerError` for anything missing, damaged or unsupported."""
    folder = _folder(source, on_progress)
    config = read_config(folder / "config.json")
    tensors = find_tensors(folder)
    try:
        text_files = _read_text_files(folder)
        shards = sorted({tensor.file for tensor in tensors.values()})
        identity = weights_identity(folder / "config.json", shards, on_progress)
    except OSError as error:
        raise StokerError(f"cannot read {error.filename}: {error.strerror}") from error
    return Checkpoint(folder, config, tensors, text_files, identity)


def _folder(source: str, on_progress: OnProgress) -> Path:
    path = expand_home(source)
    if source and path.is_dir():
        return path
    if path.is_file():
        raise StokerError(f"{source} is a file; give the folder that holds config.json")
    if source.startswith(("/", ".", "~")):
        raise StokerError(f"the model folder {source} does not exist")
    return hub_folder(source, on_progress)


def _read_text_files(folder: Path) -> TextFiles:
    if not (folder / "tokenizer.json").exists():
        raise StokerError(f"{folder / 'tokenizer.json'} is missing")
    paths = [folder / name for name in TEXT_FILES]
    return TextFiles({path.name: path.read_text("utf-8-sig", errors="replace") for path in paths if path.exists()})
