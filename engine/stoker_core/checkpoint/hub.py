"""Fetches a model from the Hugging Face hub into its usual cache."""

import io
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker_core.checkpoint.config import read_config
from stoker_core.checkpoint.tensors import INDEX_FILE, shard_names
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress, Progress

TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model")  # the first that a model has is used
PREPROCESSOR_FILE = "preprocessor_config.json"
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    PREPROCESSOR_FILE,
)
_PARALLEL_FILES = 4
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_SOURCE = re.compile(rf"((?:{_NAME}/)?{_NAME})(?:@(\w[\w.+/-]{{0,199}}))?", re.ASCII)


def split_revision(source: str) -> tuple[str, str]:
    """`owner/name`, or `owner/name@revision` with a branch, a tag or a commit."""
    match = _HUB_SOURCE.fullmatch(source)
    if match is None or ".." in source:
        raise StokerError(f"{source!r} is neither a folder nor a Hugging Face id such as owner/name[@revision]")
    return match[1], match[2] or "main"


def cached_snapshot(repo_id: str, revision: str, *, is_draft: bool = False) -> Path | None:
    """That revision's folder in the hub's cache, if it is complete. Asks nothing of the hub."""
    from huggingface_hub import try_to_load_from_cache  # slow to import, and a folder does not need it

    config = try_to_load_from_cache(repo_id, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) and _is_complete(Path(config).parent, is_draft) else None


def hub_folder(source: str, on_progress: OnProgress) -> Path:
    """A complete cached copy is used without asking the hub, so that a restart needs no network."""
    with _explained(source) as (repo_id, revision):
        return cached_snapshot(repo_id, revision) or _download(repo_id, revision, on_progress)


def hub_draft_folder(source: str, on_progress: OnProgress, check_config: Callable[[Path], object]) -> Path:
    with _explained(source) as (repo_id, revision):
        cached = cached_snapshot(repo_id, revision, is_draft=True)
        return cached or _download(repo_id, revision, on_progress, check_config)


def hub_config(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _explained(source) as (repo_id, revision):
        return Path(hf_hub_download(repo_id, "config.json", revision=revision))


@contextmanager
def _explained(source: str) -> Iterator[tuple[str, str]]:
    from huggingface_hub import errors

    repo_id, revision = split_revision(source)
    try:
        yield repo_id, revision
    except StokerError:
        raise
    except errors.HFValidationError as error:
        raise StokerError(f"{repo_id!r} is neither a folder nor a Hugging Face id") from error
    except errors.GatedRepoError as error:
        raise StokerError(f"{repo_id} is gated: accept its licence on Hugging Face and set HF_TOKEN") from error
    except Exception as error:  # the client lets the errors of several HTTP libraries through
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StokerError(f"{source} is not a folder, and fetching it from Hugging Face failed: {reason}") from error


def _is_complete(folder: Path, is_draft: bool) -> bool:
    if is_draft:  # a head has no tokenizer, and the shards are fetched last
        return all((folder / name).exists() for name in shard_names(folder))
    has_tokenizer = any((folder / name).exists() for name in TOKENIZER_FILES)
    return has_tokenizer and all((folder / name).exists() for name in ("tokenizer_config.json", *shard_names(folder)))


def _download(
    repo_id: str, revision: str, on_progress: OnProgress, check_config: Callable[[Path], object] = read_config
) -> Path:
    """By name and with no listing, which mirrors often lack or have for another commit than their files."""
    from huggingface_hub import errors, hf_hub_download
    from tqdm import tqdm

    bars: list[Any] = []

    class Bar(tqdm):  # type: ignore[misc]
        """The hub client reports only to progress bars; this one draws nothing and sums the bytes."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            pass

    class ShardBar(Bar):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            bars.append(self)

        def update(self, n: float = 1) -> None:
            super().update(n)
            on_progress(Progress("downloading", sum(int(bar.n) for bar in bars), sum(bar.total or 0 for bar in bars)))

    on_progress(Progress("downloading"))
    folder = Path(hf_hub_download(repo_id, "config.json", revision=revision, tqdm_class=Bar)).parent
    check_config(folder / "config.json")  # refuse what cannot run before fetching its weights

    def fetch_if_there(name: str) -> None:
        try:
            hf_hub_download(repo_id, name, revision=folder.name, tqdm_class=Bar)
        except errors.EntryNotFoundError as error:
            # A mirror's plain 404 comes wrapped in the same error as a lost connection.
            answers = (each.response for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError))
            if not any(answer.status_code == 404 for answer in answers):
                raise

    def fetch_shard(name: str) -> None:
        hf_hub_download(repo_id, name, revision=folder.name, tqdm_class=ShardBar)

    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        list(pool.map(fetch_if_there, [*TEXT_FILES, INDEX_FILE]))
        list(pool.map(fetch_shard, shard_names(folder)))
    return folder
