"""`stoker bench`."""

import asyncio
import math
import os
import random
import re
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from stoker_console.cli.common import FleetOption, JsonOption, complain, fleet_of, print_json, say
from stoker_console.cli.console import stop_on_signals
from stoker_console.formatting import duration, plain
from stoker_console.load.arrivals import poisson_schedule
from stoker_console.load.bench import DEFAULT_TIMEOUT_S, Server, run_bench
from stoker_console.load.endpoint import base_url
from stoker_console.load.open_loop import DEFAULT_MAX_IN_FLIGHT, OpenLoop
from stoker_console.load.profiles import Profile, Scale
from stoker_console.load.schedule import Schedule
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_fleet.config import FleetConfig, GatewayEntry
from stoker_fleet.view import Targets

JSON_VERSION = 1
_KEY_VARIABLE = "OPENAI_API_KEY"
_DEFAULT_TTFT_MS = 2000.0
_DEFAULT_INTER_TOKEN_MS = 100.0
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
    profile: Annotated[Profile, typer.Option(case_sensitive=False, help="What to send.")] = Profile.AGENT,
    rate: Annotated[float, _number("PER_SECOND", 10_000, "Mean arrivals a second.")] = 1.0,
    duration: Annotated[float, _number("SECONDS", _DAY_S, "For how long requests arrive.")] = 30.0,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Fixes times and prompts. Default: a new one.")] = None,
    input_scale: Annotated[float, _number("FACTOR", 1000, "Multiplies the lengths of prompts.")] = 1.0,
    output_scale: Annotated[float, _number("FACTOR", 1000, "Multiplies the lengths of answers.")] = 1.0,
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
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send open-loop load to an OpenAI endpoint, and report latency, throughput and goodput."""
    if model is not None and not (model.strip() and model.isprintable()):
        _refuse("--model must be UTF-8 text, not empty and with no control characters")
    # The default fleet's targets say nothing of someone else's server.
    config = fleet_of(context, fleet) if url is None or fleet or context.obj.fleet else None
    url, api_key = _destination(url, config, api_key_file)
    server = Server(url, model, api_key, not completions, not no_ignore_eos, max_in_flight, timeout)
    fleet_targets = config.targets if config else Targets()
    ttft_ms = ttft_ms or fleet_targets.ttft_ms or _DEFAULT_TTFT_MS
    inter_token_ms = inter_token_ms or fleet_targets.inter_token_ms or _DEFAULT_INTER_TOKEN_MS
    seed = random.randrange(10**6) if seed is None else seed  # a repeated seed would find its prompts cached
    schedule = poisson_schedule(profile, rate, duration, seed, Scale(input_scale, output_scale))
    run = asyncio.run(_run(server, schedule))
    settings: dict[str, object] = {
        "url": url,
        "model": run.dialect.model,
        "profile": profile.value,
        "rate_per_s": rate,
        "duration_s": duration,
        "seed": seed,
        "input_scale": input_scale,
        "output_scale": output_scale,
    }
    heading = f"{run.dialect.model} at {url}: {profile}, {rate:g} a second for {duration:g} s, seed {seed}"
    _report(run, settings, heading, ttft_ms, inter_token_ms, as_json)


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
    return url, _checked_key(key, _KEY_VARIABLE) if key and wants_key else None


def _first_gateway(config: FleetConfig) -> GatewayEntry:
    gateways = [node.gateway for node in config.nodes if node.gateway]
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
    run: OpenLoop, settings: dict[str, object], heading: str, ttft_ms: float, inter_token_ms: float, as_json: bool
) -> None:
    # NumPy is slow to import, and no other command needs it.
    from stoker_console.load.summary import Goals, summarize_run
    from stoker_console.load.table import caveats, table

    goals = Goals(ttft_ms, inter_token_ms)
    total, phases = summarize_run(run, goals)
    interrupted = run.stopped_s is not None
    if as_json:
        results = {"targets": goals, "interrupted": interrupted, "total": total, "phases": phases}
        print_json({"version": JSON_VERSION, **settings, **results})
    else:
        good = f"Good: TTFT within {ttft_ms:g} ms, and mean inter-token latency within {inter_token_ms:g} ms"
        say([heading, good, "", *table([*phases, total] if len(phases) > 1 else [total])], as_json=False)
    for line in caveats(total, run.outcomes):
        print(plain(line), file=sys.stderr)
    if interrupted:
        raise StokerError(f"stopped after {duration(run.stopped_s)}: the figures are of the run so far")
    if not total.completed:
        raise StokerError("no request completed")
