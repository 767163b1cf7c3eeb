"""An operator's names for fleet files."""

import fcntl
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import tomli_w

from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_fleet.client.bastion import BASTION, check_destination
from stoker_fleet.fleet_file.files import FLEET_VARIABLE, FleetFileError, find_fleet_file

_VERSION = 1
_MOST_BYTES = 2**20
_NAME = re.compile(r"\w[\w.@-]{0,39}")


class Contexts(msgspec.Struct, forbid_unknown_fields=True):
    version: int = _VERSION
    current: str = ""  # that commands use when nothing else names a fleet
    fleets: dict[str, str] = {}  # fleet files, by name
    bastions: dict[str, str] = {}  # ssh destinations, for those that have one

    def file_of(self, name: str) -> Path:
        if name not in self.fleets:
            known = f"there are {', '.join(self.fleets)}" if self.fleets else "`stoker context add NAME FILE` saves one"
            raise StokerError(f"there is no context {name!r}; {known}")
        return Path(self.fleets[name])


def contexts_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "stoker" / "contexts.toml"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name[:60]!r} cannot name a context: use up to 40 letters, digits and . _ @ -")
    return name


def context_in_use() -> str | None:
    """The one that a command with no `--fleet` acts on."""
    return None if os.environ.get(FLEET_VARIABLE) else load_contexts().current or None


def default_fleet_file() -> Path:
    """$STOKER_FLEET, else the context in use, else the file that `stoker up` wrote."""
    return load_contexts().file_of(name) if (name := context_in_use()) else find_fleet_file(None)


def use_bastion_of(name: str) -> None:
    """Unless `--ssh` has named another."""
    BASTION.set(BASTION.get() or load_contexts().bastions.get(name))


def load_contexts() -> Contexts:
    path = contexts_file()
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        return _parse(data, path.parent)
    except (FileNotFoundError, NotADirectoryError):
        return Contexts()
    except OSError as error:
        raise FleetFileError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise FleetFileError(f"{path}: {error}") from error


@contextmanager
def editing_contexts() -> Iterator[Contexts]:
    """Saved whole or not at all, and by one command at a time."""
    path = contexts_file().resolve()  # it may be a link into someone's dotfiles
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            contexts = load_contexts()
            yield contexts
            draft = path.with_suffix(".tmp")
            content = msgspec.to_builtins(contexts)
            if not contexts.bastions:  # so that releases without them can still read it
                del content["bastions"]
            draft.write_text(tomli_w.dumps(content), "utf-8")
            draft.replace(path)
    except OSError as error:
        raise StokerError(f"cannot write {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise StokerError(f"cannot write {path}: a path is not UTF-8") from error


def _parse(data: bytes, folder: Path) -> Contexts:
    if len(data) > _MOST_BYTES:
        raise ValueError(f"it is over {_MOST_BYTES // 2**20} MiB")
    raw = tomllib.loads(data.decode("utf-8-sig"))
    if raw.get("version", _VERSION) != _VERSION:
        raise ValueError(f"it is version {raw['version']!r}, and this Stoker reads version {_VERSION}")
    contexts = msgspec.convert(raw, Contexts)
    for name, file in contexts.fleets.items():
        if not file.strip() or "\0" in file:
            raise ValueError(f"context {name!r} needs the path of a fleet file")
        contexts.fleets[check_name(name)] = str(folder / expand_home(file))
    for destination in contexts.bastions.values():
        check_destination(destination)
    if contexts.current and contexts.current not in contexts.fleets:
        raise ValueError(f"`current` is {contexts.current!r}, which is not under [fleets]")
    return contexts
