"""`stoker bench`."""

import asyncio
import math
import os
import random
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import typer

from stoker_console.cli.common import FleetOption, JsonOption, complain, fleet_of, print_json, say
from stoker_console.cli.console import stop_on_signals
from stoker_console.formatting import duration, plain
from stoker_console.load.arrivals import poisson_schedule
from stoker_console.load.bench import DEFAULT_TIMEOUT_S, Server, run_bench
from stoker_console.load.endpoint import base_url
from stoker_console.load.open_loop import DEFAULT_MAX_IN_FLIGHT, OpenLoop
from stoker_console.load.profiles import Profile, Scale
from stoker_console.load.replay import Replay, plan_replay
from stoker_console.load.schedule import Schedule
from stoker_console.load.spread import load_of
from stoker_console.load.target import Target, Workers, find_target, find_workers
from stoker_console.load.trace_file import MAX_REQUESTS, MAX_TOKENS, TraceError, load_trace
from stoker_console.load.trace_times import Pace
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_core.network import http_url
from stoker_core.protocol import Role
from stoker_fleet.api_keys import SECRET_PREFIX
from stoker_fleet.config import WILDCARD_HOSTS, FleetConfig, GatewayEntry, host_and_port
from stoker_fleet.fleet_file.exposure import is_secure
from stoker_fleet.view import Targets

JSON_VERSION = 1
_KEY_VARIABLE = "OPENAI_API_KEY"
_DEFAULT_TTFT_MS = 2000.0
_DEFAULT_INTER_TOKEN_MS = 100.0
_DEFAULT_RATE_PER_S = 1.0
_DEFAULT_DURATION_S = 30.0
_LEAST_CONTEXT_TOKENS = 32
_DAY_S = 86_400
_MAX_KEY_FILE_BYTES = 2**20
_PROGRESS_LINE_EVERY_S = 10


def _number(metavar: str, most: float, text: str) -> object:
    """Typer's own ranges let NaN through, and cannot leave out 0."""

    def check(parameter: typer.CallbackParam, value: float | None) -> float | None:
        if value is not None and not 0 < value <= most:
            _refuse(f"{parameter.opts[0]} must be above 0 and at most {most:.0f}")
        return value

    return typer.Option(metavar=metavar, callback=check, help=text)


def bench(
    context: typer.Context,
    url: Annotated[str | None, typer.Argument(help="An OpenAI endpoint. Default: the fleet's gateway.")] = None,
    profile: Annotated[Profile | None, typer.Option(case_sensitive=False, help="What to send. Default: agent.")] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Replay a Mooncake JSONL or Azure CSV trace.")
    ] = None,
    rate: Annotated[
        float | None, _number("PER_SECOND", 10_000, "Mean arrivals a second. Default: 1; for a trace, by the fleet.")
    ] = None,
    duration: Annotated[
        float | None,
        _number(
            "SECONDS",
            _DAY_S,
            f"For how long requests arrive. Default: {_DEFAULT_DURATION_S:g}; for a trace, by the fleet.",
        ),
    ] = None,
    speed: Annotated[
        float | None, _number("FACTOR", 1e6, "Replay the trace from its start, at this many times its own speed.")
    ] = None,
    requests: Annotated[int | None, _number("N", MAX_REQUESTS, "Replay the trace's first N requests.")] = None,
    context_tokens: Annotated[
        int | None,
        typer.Option("--context", metavar="TOKENS", help="Fit the trace to this limit. Default: the server's."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Fixes times and prompts. Default: a new one.")] = None,
    input_scale: Annotated[float | None, _number("FACTOR", 1000, "Multiplies the lengths of prompts.")] = None,
    output_scale: Annotated[float | None, _number("FACTOR", 1000, "Multiplies the lengths of answers.")] = None,
    ttft_ms: Annotated[
        float | None, _number("MS", _DAY_S * 1000, f"Goodput's target. Default: the fleet's, or {_DEFAULT_TTFT_MS:g}.")
    ] = None,
    inter_token_ms: Annotated[
        float | None, _number("MS", _DAY_S * 1000, f"Likewise. Default: the fleet's, or {_DEFAULT_INTER_TOKEN_MS:g}.")
    ] = None,
    max_in_flight: Annotated[
        int, _number("N", 100_000, "Arrivals beyond this many are counted as errors, and not sent.")
    ] = DEFAULT_MAX_IN_FLIGHT,
    timeout: Annotated[float, _number("SECONDS", _DAY_S, "For each whole request.")] = DEFAULT_TIMEOUT_S,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first that is served.")] = None,
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help=f"Default: ${_KEY_VARIABLE}.")] = None,
    completions: Annotated[bool, typer.Option("--completions", help="Send plain completions, not chats.")] = False,
    no_ignore_eos: Annotated[bool, typer.Option("--no-ignore-eos", help="For servers that refuse that field.")] = False,
    no_affinity: Annotated[bool, typer.Option("--no-affinity", help="Leave out x-session-affinity.")] = False,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send open-loop load to an OpenAI endpoint, and report latency, throughput and goodput."""
    if model is not None and not (model.strip() and model.isprintable()):
        _refuse("--model must be UTF-8 text, not empty and with no control characters")
    pace = Pace(speed, rate, duration, requests)
    _check_trace_flags(trace, profile, pace, context_tokens)
    # The default fleet's targets say nothing of someone else's server.
    config = fleet_of(context, fleet) if url is None or fleet or context.obj.fleet else None
    url, api_key = _destination(url, config, api_key_file)
    server = Server(url, model, api_key, not completions, not no_ignore_eos, max_in_flight, timeout, not no_affinity)
    fleet_targets = config.targets if config else Targets()
    ttft_ms = ttft_ms or fleet_targets.ttft_ms or _DEFAULT_TTFT_MS
    inter_token_ms = inter_token_ms or fleet_targets.inter_token_ms or _DEFAULT_INTER_TOKEN_MS
    seed = random.randrange(10**9) if seed is None else seed  # a repeated seed would find its prompts cached
    behind = config if config and _has_gateway_at(config, url) else None
    server = replace(server, ca_file=behind.tls.ca_file if behind and behind.tls else None)
    if trace:
        replay, target = _plan(trace, server, behind, pace, context_tokens, input_scale, output_scale)
        server = replace(server, model=target.model, chat=False, token_ids=True)
        workload = _trace_workload(replay, seed)
        say(replay.describe(), as_json)
    else:
        scale = Scale(input_scale or 1.0, output_scale or 1.0)
        workload = _profile_workload(profile or Profile.AGENT, pace, scale, seed, server.affinity)
    run = asyncio.run(_run(server, workload.schedule))
    workers = target.workers if trace else asyncio.run(find_workers(behind, run.dialect.model))
    _report(run, url, workload, workers, ttft_ms, inter_token_ms, as_json)


@dataclass(frozen=True)
class _Workload:
    schedule: Schedule
    title: str
    settings: dict[str, object]  # for the JSON
    replay: Replay | None = None


def _profile_workload(profile: Profile, pace: Pace, scale: Scale, seed: int, affinity: bool) -> _Workload:
    rate_per_s, duration_s = pace.rate_per_s or _DEFAULT_RATE_PER_S, pace.duration_s or _DEFAULT_DURATION_S
    name = f"{profile} without affinity" if profile is Profile.AGENT and not affinity else profile
    return _Workload(
        poisson_schedule(profile, rate_per_s, duration_s, seed, scale),
        f"{name}, {rate_per_s:g} a second for {duration_s:g} s, seed {seed}",
        _settings(profile, rate_per_s, duration_s, seed, scale) | {"affinity": affinity and profile is Profile.AGENT},
    )


def _trace_workload(replay: Replay, seed: int) -> _Workload:
    rate_per_s = round(len(replay.requests) / replay.duration_s, 6)
    scale = Scale(replay.lengths.input_scale, replay.lengths.output_scale)
    settings = _settings(None, rate_per_s, replay.duration_s, seed, scale) | {"trace": replay.scaling}
    return _Workload(replay.schedule(seed), f"the trace, seed {seed}", settings, replay)


def _settings(
    profile: Profile | None, rate_per_s: float, duration_s: float, seed: int, scale: Scale
) -> dict[str, object]:
    return {
        "profile": profile,
        "trace": None,
        "affinity": False,
        "rate_per_s": rate_per_s,
        "duration_s": duration_s,
        "seed": seed,
        "input_scale": scale.input,
        "output_scale": scale.output,
    }


def _check_trace_flags(trace: Path | None, profile: Profile | None, pace: Pace, context_tokens: int | None) -> None:
    for flag, value in {"--speed": pace.speed, "--requests": pace.requests, "--context": context_tokens}.items():
        if value is not None and not trace:
            _refuse(f"{flag} needs --trace")
    if trace and profile:
        _refuse("give --trace or --profile, not both")
    if pace.speed and pace.rate_per_s:
        _refuse("give --speed or --rate, not both")
    if context_tokens is not None and not _LEAST_CONTEXT_TOKENS <= context_tokens <= MAX_TOKENS:
        _refuse(f"--context must be from {_LEAST_CONTEXT_TOKENS} to {MAX_TOKENS}")


def _plan(
    path: Path,
    server: Server,
    config: FleetConfig | None,
    pace: Pace,
    context_tokens: int | None,
    input_scale: float | None,
    output_scale: float | None,
) -> tuple[Replay, Target]:
    try:
        trace = load_trace(expand_home(path))
    except TraceError as error:
        _refuse(str(error))
    target = asyncio.run(find_target(server, config, context_tokens))
    replay = plan_replay(str(path), trace, target, pace, input_scale, output_scale)
    if not replay.duration_s <= _DAY_S:
        _refuse("this replay would take over a day: raise --speed or --rate, or give --duration")
    return replay, target


def _has_gateway_at(config: FleetConfig, url: str) -> bool:
    return any(url.startswith(f"{gateway.url.rstrip('/')}/") for gateway in _gateways(config))


def _gateways(config: FleetConfig) -> list[GatewayEntry]:
    """No certificate names a wildcard address, so one with TLS is reached at its node's."""
    gateways = []
    for node in config.nodes:
        if gateway := node.gateway:
            host, port = host_and_port(gateway.url)
            if is_secure(gateway.url) and host in WILDCARD_HOSTS:
                gateway = msgspec.structs.replace(gateway, url=http_url(host_and_port(node.url)[0], port, secure=True))
            gateways.append(gateway)
    return gateways


def _refuse(message: str) -> NoReturn:
    complain(message)
    raise typer.Exit(2)


def _destination(url: str | None, config: FleetConfig | None, key_file: Path | None) -> tuple[str, str | None]:
    """The base URL, and the key for it."""
    wants_key = True
    if url is None:
        assert config is not None
        gateway = _first_gateway(config)
        url, wants_key = gateway.url, gateway.api_keys_file is not None  # the variable may hold a key for elsewhere
    try:
        url = base_url(url)
    except ValueError as error:
        _refuse(f"bad URL: {error}")
    if key_file:
        return url, _checked_key(_first_line(key_file), str(key_file))
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    wants_key |= key.startswith(SECRET_PREFIX)
    return url, _checked_key(key, _KEY_VARIABLE) if key and wants_key else None


def _first_gateway(config: FleetConfig) -> GatewayEntry:
    gateways = _gateways(config)
    return gateways[0] if gateways else _refuse("the fleet has no gateway: give a URL")


def _first_line(path: Path) -> str:
    """Blank lines and comments are skipped, so that a gateway's `api_keys_file` will do."""
    try:
        with expand_home(path).open("rb") as file:
            lines = file.read(_MAX_KEY_FILE_BYTES).decode("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        _refuse(f"cannot read {path}: {error.strerror}")
    return next((line for line in map(str.strip, lines) if line and not line.startswith("#")), "")


def _checked_key(key: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]{1,8000}", key):
        _refuse(f"{source} must hold an API key: ASCII characters without spaces")
    return key


class _Progress:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._rewrites = sys.stderr.isatty()
        self._last_line_s = -math.inf

    def show(self, run: OpenLoop) -> None:
        completed = len(run.outcomes) - run.in_flight - run.failed
        line = f"{run.elapsed_s:.0f} of {run.schedule.duration_s:g} s: "
        line += f"{completed} completed, {run.in_flight} in flight, {run.failed} failed"
        if self._rewrites:
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        elif run.elapsed_s - self._last_line_s >= _PROGRESS_LINE_EVERY_S:
            self._last_line_s = run.elapsed_s
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._rewrites:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


async def _run(server: Server, schedule: Schedule) -> OpenLoop:
    progress = _Progress()
    try:
        return await run_bench(server, schedule, stop_on_signals(), progress.show)
    finally:
        progress.clear()


def _report(
    run: OpenLoop, url: str, workload: _Workload, workers: Workers, ttft_ms: float, inter_token_ms: float, as_json: bool
) -> None:
    # NumPy is slow to import, and no other command needs it.
    from stoker_console.load.summary import Goals, summarize_run
    from stoker_console.load.table import caveats, load_lines, table

    goals = Goals(ttft_ms, inter_token_ms)
    total, phases = summarize_run(run, goals, workload.replay.ceiling(run.outcomes) if workload.replay else None)
    load = load_of((outcome.reply for outcome in run.outcomes), workers.pool(Role.PREFILL), workers.pool(Role.DECODE))
    interrupted = run.stopped_s is not None
    if as_json:
        results = {"targets": goals, "interrupted": interrupted, "total": total, "phases": phases, "load": load}
        print_json({"version": JSON_VERSION, "url": url, "model": run.dialect.model, **workload.settings, **results})
    else:
        heading = f"{run.dialect.model} at {url}: {workload.title}"
        good = f"Good: TTFT within {ttft_ms:g} ms, and mean inter-token latency within {inter_token_ms:g} ms"
        figures = table([*phases, total] if len(phases) > 1 else [total])
        spread = load_lines(load)
        say([heading, good, "", *figures, *([""] if spread else []), *spread], as_json=False)
    for line in caveats(total, run.outcomes):
        print(plain(line), file=sys.stderr)
    if interrupted:
        raise StokerError(f"stopped after {duration(run.stopped_s)}: the figures are of the run so far")
    if not total.completed:
        raise StokerError("no request completed")
