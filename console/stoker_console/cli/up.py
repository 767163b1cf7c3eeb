"""`stoker up`."""

import asyncio
import os
import signal
import sys
import unicodedata
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stoker_console.cli.common import accept_signals, has_terminal
from stoker_console.cli.console import print_first_screen, show_console, stop_on_signals
from stoker_console.load.closed_loop import run_traffic
from stoker_console.load.profiles import Profile
from stoker_console.local.agents import LocalAgents
from stoker_console.local.layout import DEFAULT_PORT, LocalFleet, LocalOptions, claim_local_fleet
from stoker_console.local.startup import StartupProgress, wait_until_serving
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.host import expand_home
from stoker_core.mooncake import load_transfer_engine
from stoker_core.protocol import Role
from stoker_fleet.client import FleetClient, connect
from stoker_fleet.fleet_file import default_state_dir
from stoker_fleet.sizes import parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_WORKERS = 64


class Transport(StrEnum):
    AUTO = "auto"
    MOONCAKE = "mooncake"
    TCP = "tcp"


def _count_option(role: str) -> object:
    return typer.Option(min=0, max=_MAX_WORKERS, metavar="N", help=f"How many {role} workers.")


def up(
    model: Annotated[str, typer.Option(metavar="SOURCE", help="A Hugging Face id or a folder.")] = DEFAULT_MODEL,
    name: Annotated[str | None, typer.Option(help="The name that clients use. Default: SOURCE.")] = None,
    prefill: Annotated[int | None, _count_option("prefill")] = None,
    decode: Annotated[int | None, _count_option("decode")] = None,
    mixed: Annotated[int | None, _count_option("mixed")] = None,
    transport: Annotated[Transport, typer.Option(case_sensitive=False, help="How KV moves.")] = Transport.AUTO,
    kv_device: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Each worker's KV pool, such as 64MiB. Default: by free memory.")
    ] = None,
    step_tokens: Annotated[
        int | None, typer.Option(min=8, max=65_536, metavar="N", help="Tokens a step. Default: by role and device.")
    ] = None,
    traffic: Annotated[Profile | None, typer.Option(case_sensitive=False, help="Built-in load.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"The gateway's. Default: {DEFAULT_PORT}, or else a free one.")
    ] = None,
    max_wait: Annotated[
        float | None, typer.Option(min=0, max=3600, metavar="SECONDS", help="The wait for room before a 429.")
    ] = None,
    state_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="For the fleet file, state and logs.")] = None,
    headless: Annotated[bool, typer.Option("--headless", help="No console; print `ready URL` once serving.")] = False,
    duration: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="No console; serve this long, print the first screen, and stop."),
    ] = None,
) -> None:
    """Start a fleet on this host and open the console. By default it has one prefill and one decode worker."""
    options = LocalOptions(
        source=_checked_text(model, "--model"),
        name=_checked_text(name or model, "--name"),
        roles=_roles({Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed}),
        transport=transport.value,
        kv_device_bytes=_checked_size(kv_device),
        step_tokens=step_tokens,
        port=port,
        max_wait_s=max_wait,
        state_dir=expand_home(_checked_text(str(state_dir or default_state_dir()), "--state-dir")).absolute(),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    with ExitStack() as stack:
        try:
            accept_signals()
            if transport is Transport.MOONCAKE:
                load_transfer_engine()
            fleet = stack.enter_context(claim_local_fleet(options))
            with StartupProgress() as progress:
                open_checkpoint(fleet.config.models[0].source, lambda step: progress.show(model, step))
        except KeyboardInterrupt:
            sys.stdout.flush()
            os._exit(0)  # nothing has been started, and a download's threads would hold up a normal exit
        asyncio.run(_run(fleet, traffic, headless or not has_terminal(), duration))


def _roles(counts: dict[Role, int | None]) -> list[Role]:
    if all(count is None for count in counts.values()):
        return [Role.PREFILL, Role.DECODE]
    roles = [role for role, count in counts.items() for _ in range(count or 0)]
    if not roles:
        raise typer.BadParameter("a fleet needs at least one worker", param_hint="--prefill, --decode, --mixed")
    return roles


def _checked_text(text: str, option: str) -> str:
    if not text.strip() or any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise typer.BadParameter("it must be UTF-8 text, not empty and with no control characters", param_hint=option)
    return text


def _checked_size(text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--kv-device") from error


async def _run(fleet: LocalFleet, traffic: Profile | None, headless: bool, duration_s: float | None) -> None:
    stop = stop_on_signals()
    async with LocalAgents(fleet, stop) as agents, connect(fleet.config) as client, client.following():
        if not await wait_until_serving(client, agents, stop):
            return
        running = asyncio.create_task(run_traffic(fleet.gateway_url, client.view(), traffic)) if traffic else None
        if running:  # it ends only by failing, and a demo that has silently stopped is worse than one that says why
            running.add_done_callback(lambda _: stop.set())
        note = f"built-in {traffic} traffic" if traffic else None
        try:
            if headless or duration_s is not None:
                await _serve_unattended(fleet, client, stop, duration_s, note)
            else:
                await show_console(client, stop, note=note, owns_fleet=True)
        finally:
            if running:
                running.cancel()
                with suppress(asyncio.CancelledError):
                    await running


async def _serve_unattended(
    fleet: LocalFleet, client: FleetClient, stop: asyncio.Event, duration_s: float | None, note: str | None
) -> None:
    print(f"ready {fleet.gateway_url}", flush=True)
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), duration_s)
    if not stop.is_set():
        print_first_screen(await client.refresh(), note)
