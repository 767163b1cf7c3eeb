"""The fleet file's entries for other engines' servers. Whatever is wrong with one raises `ValueError`."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import fields, replace

from stoker_core.launch import gpu_numbers
from stoker_core.network import is_loopback
from stoker_core.protocol import HandOff, Role
from stoker_fleet.config import WILDCARD_HOSTS, FleetConfig, ModelEntry, NodeEntry, WorkerEntry, host_of

PLACEHOLDERS = ("source", "host", "port", "role", "kv_role", "bootstrap_port")
EXTERNAL_KEYS = ("url", "command", "environment", "api_key_file", "bootstrap_port", "max_running")
_COMMON_KEYS = ("id", "role", "model", "device", "reserved_for")
_PLACEHOLDER = re.compile(r"(?<!\{)\{([A-Za-z][\w-]*)\}|(?<=\$)\{(\w+)\}")  # not JSON's braces, nor a template's
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|<|\d?>>?(&\d|/.*)?")
_ENDPOINT = re.compile(r"(/v1(/models|/completions|/chat/completions)?|/metrics|/health)$")
_SECRET_NAME = re.compile(r"key|token(?!s|izer)|secret|passw|credential|auth", re.IGNORECASE)
_SECRET_FLAG = re.compile(r"--(?:[\w-]*api[-_]key|hf[-_]token)(?:=(.*))?", re.DOTALL)
_ENGINES = {"llamacpp": "llama.cpp", "llamaserver": "llama.cpp"}
_HAND_OFFS = {"vllm": (HandOff.NIXL, HandOff.MOONCAKE), "sglang": (HandOff.SGLANG,), "auto": tuple(HandOff)}


def tidy_engine(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = re.sub(r"[\s._-]", "", value).lower()
    return _ENGINES.get(name, name)


def tidy_command(value: Any) -> Any:
    """One string is split as a shell would split it. No shell runs it."""
    if isinstance(value, str):
        try:
            value = shlex.split(re.sub(r"\\[ \t]*\n", " ", value))
        except ValueError as error:
            raise ValueError(f"a worker's command cannot be split into words: {str(error).lower()}") from None
    return list(map(_as_text, value)) if isinstance(value, list) else value


def tidy_environment(value: Any) -> Any:
    """Unlike the file's own keys, these keep their letter case."""
    return {name: _as_text(each) for name, each in value.items()} if isinstance(value, dict) else value


def server_url(typed: str) -> str:
    """The server's root, from the address of its API as clients have it. No error repeats what may be a secret."""
    if "@" in typed:
        raise ValueError("its url must hold no user or password; put the server's key in an api_key_file")
    if "?" in typed or "#" in typed:
        raise ValueError("its url must have no query; put the server's key in an api_key_file")
    try:
        parts = urlsplit(typed if "://" in typed else f"http://{typed}")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and len(typed.split()) == 1
    except ValueError:
        sound = False
    if not sound:
        raise ValueError(f"its url {typed!r} is not of the form http://HOST:PORT")
    if parts.hostname in WILDCARD_HOSTS:
        raise ValueError(f"its url {typed!r} is a wildcard; give an address that its node can reach, as 127.0.0.1")
    return f"{parts.scheme}://{parts.netloc.lower()}{_ENDPOINT.sub('', parts.path.rstrip('/'))}"


def completed(worker: WorkerEntry, absolute: Callable[[str], str]) -> WorkerEntry:
    try:
        url = worker.url and server_url(worker.url)
    except ValueError as error:
        raise ValueError(f"worker {worker.id}: {error}") from None
    command = worker.command
    if command and "/" in command[0] and "=" not in command[0]:
        command = (absolute(command[0]), *command[1:])
    return replace(worker, url=url, command=command, api_key_file=worker.api_key_file and absolute(worker.api_key_file))


def with_checked_servers(fleet: FleetConfig) -> FleetConfig:
    """With SGLang's hand-off filled in, where it is implied."""
    for node in fleet.nodes:
        for worker in node.workers:
            if problem := _worker_problem(fleet, worker):
                raise ValueError(f"worker {worker.id}: {problem}")
    _check_adopted_once(fleet.nodes)
    return replace(fleet, models=tuple(_checked_model(fleet, model) for model in fleet.models))


def workers_of(fleet: FleetConfig, model_name: str) -> list[WorkerEntry]:
    return [worker for node in fleet.nodes for worker in node.workers if worker.model == model_name]


def role_problem(engine: str, hand_off: HandOff | None, role: Role) -> str | None:
    """Why no server of such a model can have that role."""
    if role is Role.MIXED:
        return "with SGLang's hand-off, a server is prefill or decode" if hand_off is HandOff.SGLANG else None
    if hand_off:
        return None
    if engine == "llama.cpp":
        return "llama.cpp cannot hand a request from one server to another, so its workers are mixed"
    if engine == "sglang":
        return "SGLang hands off only if the fleet file gives its workers the prefill and decode roles"
    choices = " or ".join(f'"{each}"' for each in _HAND_OFFS[engine])
    return f"the {role} role needs hand_off = {choices} under its [[models]]"


def placeholders_in(worker: WorkerEntry) -> set[str]:
    texts = (*worker.command, *worker.environment.values())
    return {match[1] or match[2] for text in texts for match in _PLACEHOLDER.finditer(text)}


def with_secrets_hidden(worker: WorkerEntry, hide: Callable[[str], str]) -> WorkerEntry:
    keys = set(_keys_in(worker.command))
    command = tuple(_hidden_word(word, keys, hide) for word in worker.command)
    return replace(worker, command=command, environment={name: hide(each) for name, each in worker.environment.items()})


def secrets_in(worker: WorkerEntry) -> list[str]:
    """To be hidden wherever they turn up. That would garble a recording if it went for every value, such as a host."""
    named = [value for name, value in worker.environment.items() if _SECRET_NAME.search(name)]
    return [*named, *_keys_in(worker.command)]


def _hidden_word(word: str, keys: set[str], hide: Callable[[str], str]) -> str:
    flag, _, value = word.partition("=")
    return hide(word) if word in keys else f"{flag}={hide(value)}" if value in keys else word


def _keys_in(command: tuple[str, ...]) -> Iterator[str]:
    for word, following in zip(command, (*command[1:], ""), strict=False):
        if (flag := _SECRET_FLAG.fullmatch(word)) and (key := flag[1] or following):
            yield key


def _as_text(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("a worker's command or environment holds a NUL character")
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _worker_problem(fleet: FleetConfig, worker: WorkerEntry) -> str | None:
    plain = WorkerEntry(worker.id)
    given = [each.name for each in fields(worker) if getattr(worker, each.name) != getattr(plain, each.name)]
    if not worker.is_external:
        stray = next((key for key in given if key in EXTERNAL_KEYS), None)
        return stray and f"{stray} is for another engine's server, which has a url or a command"
    if worker.url and worker.command:
        return "give a url, to adopt a server that is running, or a command, to launch one, and not both"
    if fleet.simulation:
        return "other engines are not simulated, so it can have no url or command"
    if stray := next((key for key in given if key not in (*_COMMON_KEYS, *EXTERNAL_KEYS)), None):
        return f"{stray} is a setting of Stoker's own engine; give the server its own flag for that"
    if len(set(gpus := gpu_numbers(worker.device))) < len(gpus):
        return "device names a GPU twice"
    if worker.url:
        return "environment is for a command, and a server with a url runs already" if worker.environment else None
    return "with watch_only, servers are adopted by url" if fleet.watch_only else _command_problem(worker)


def _command_problem(worker: WorkerEntry) -> str | None:
    name, equals, _ = worker.command[0].partition("=")
    if equals and _VARIABLE.fullmatch(name):
        return f'no shell runs its command, so set {name} with environment = {{ {name} = "..." }}'
    if operator := next(filter(_SHELL_OPERATOR.fullmatch, worker.command), None):
        return f"no shell runs its command, so {operator!r} would reach the server as a word; its output is logged"
    if not all(map(_VARIABLE.fullmatch, worker.environment)):
        return "the names in environment are letters, digits and underscores, and start with no digit"
    if "CUDA_VISIBLE_DEVICES" in worker.environment and worker.device != "auto":
        return "device sets CUDA_VISIBLE_DEVICES, so leave that out of environment"
    used = placeholders_in(worker)
    for unknown in sorted(used.difference(PLACEHOLDERS)):
        close = difflib.get_close_matches(unknown.lower().replace("model", "source"), PLACEHOLDERS, n=1)
        known = ", ".join(f"{{{each}}}" for each in PLACEHOLDERS)
        return f"unknown placeholder {{{unknown}}}; " + (f"did you mean {{{close[0]}}}?" if close else f"use {known}")
    return None if "port" in used else "its command needs {port}, as in --port {port}: its agent chooses the port"


def _check_adopted_once(nodes: tuple[NodeEntry, ...]) -> None:
    adopters: dict[tuple[str, str], str] = {}
    for node in nodes:
        for worker in (each for each in node.workers if each.url):
            url = worker.url or ""
            place = (host_of(node) if is_loopback(urlsplit(url).hostname or "") else "", url)
            if (first := adopters.setdefault(place, worker.id)) != worker.id:
                raise ValueError(f"workers {first} and {worker.id} both have the url {url}")


def _checked_model(fleet: FleetConfig, model: ModelEntry) -> ModelEntry:
    workers = workers_of(fleet, model.name)
    if model.engine == "sglang" and any(worker.role is not Role.MIXED for worker in workers):
        model = replace(model, hand_off=model.hand_off or HandOff.SGLANG)
    if problem := _kind_problem(fleet, model, workers) or _hand_off_problem(model, workers):
        raise ValueError(f"model {model.name}: {problem}")
    return model


def _kind_problem(fleet: FleetConfig, model: ModelEntry, workers: list[WorkerEntry]) -> str | None:
    theirs, ours = ([each.id for each in workers if each.is_external is kind] for kind in (True, False))
    if theirs and ours:
        remedy = 'give each kind a [[models]] entry, and divide the traffic with split = { to = "NAME", percent = 10 }'
        return f"{theirs[0]} is another engine's server, and {ours[0]} has no url or command; {remedy}"
    if not model.is_external:
        engines = '"vllm", "sglang", "llama.cpp" or "auto"'
        return f"{theirs[0]} is another engine's server, so set engine = {engines}" if theirs else None
    if ours:
        return f"its engine is {model.engine}, so {ours[0]} needs a url or a command"
    if fleet.simulation:
        return "other engines are not simulated"
    return "speculate is for Stoker's own engine; give the server its own flag for that" if model.speculate else None


def _hand_off_problem(model: ModelEntry, workers: list[WorkerEntry]) -> str | None:
    fitting = _HAND_OFFS.get(model.engine, ())
    if model.hand_off and model.hand_off not in fitting:
        remedy = f"use {' or '.join(fitting)}" if fitting else "leave it out"
        return f"hand_off {model.hand_off} does not go with the engine {model.engine}; {remedy}"
    for worker in workers if model.is_external else ():
        if problem := role_problem(model.engine, model.hand_off, worker.role):
            return f"{worker.id} is {worker.role}, and {problem}"
    if model.hand_off is HandOff.SGLANG and len({worker.role for worker in workers}) == 1:
        return "SGLang's hand-off needs both a prefill worker and a decode worker"
    return None
