"""`stoker up`."""

import asyncio
import os
from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated, get_args

import msgspec
import typer

from stoker_agent.simulation.costs import default_targets
from stoker_agent.simulation.sources import DEFAULT_SOURCE
from stoker_console.cli.common import (
    EpOption,
    KvDtypeOption,
    PpOption,
    StepTokensOption,
    TpOption,
    checked_text,
    has_terminal,
    layout_of,
    size_option,
    target_option,
)
from stoker_console.cli.console import (
    AsciiOption,
    ThemeOption,
    checked_looks,
)
from stoker_console.cli.preparing import PortOption, StateDirOption, checked_state_dir, prepare
from stoker_console.cli.serving import Serving, serve
from stoker_console.inputs import parse_draft_length
from stoker_console.load.profiles import Profile
from stoker_console.local.layout import (
    DEFAULT_MODEL,
    CacheOptions,
    LocalOptions,
)
from stoker_core.host import expand_home
from stoker_core.mooncake import LENDING_UNIT_BYTES
from stoker_core.protocol import Role
from stoker_core.speculation.settings import MAX_DRAFT_TOKENS, NGRAM, DraftLength
from stoker_fleet.config import (
    DEFAULT_SLOWDOWN,
    MAX_PRICE,
    MAX_SLOWDOWN,
    MIN_SLOWDOWN,
    ByteCount,
    PriceEntry,
    SimulatedGpu,
    SimulationEntry,
    canonical_address,
)
from stoker_fleet.fleet_file.webhook_urls import check_url
from stoker_fleet.operation import AutopilotMode
from stoker_fleet.speculation import names_ngram
from stoker_fleet.view import Targets

_MAX_WORKERS = 64  # of each role
_MAX_SIMULATED_WORKERS = 1024
_ROLE_OPTIONS = "--prefill, --decode, --mixed"


class Transport(StrEnum):
    AUTO = "auto"
    MOONCAKE = "mooncake"
    TCP = "tcp"


class Kernels(StrEnum):
    AUTO = "auto"
    REFERENCE = "reference"
    CPU = "cpu"
    CPU_BF16 = "cpu_bf16"
    TRITON = "triton"


class Wire(StrEnum):
    AUTO = "auto"
    RDMA = "rdma"
    NVLINK = "nvlink"
    TCP = "tcp"


class Routing(StrEnum):
    CACHE = "cache"
    ROUND_ROBIN = "round_robin"


def _checked_address(text: str) -> str:
    try:
        return canonical_address(checked_text(text, "--kv-cluster-master").strip())
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def _checked_url(text: str) -> str:
    try:
        check_url(text.strip())
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    return text.strip()


def _count_option(role: str) -> object:
    return typer.Option(min=0, max=_MAX_SIMULATED_WORKERS, metavar="N", help=f"How many {role} workers.")


def _price_option(of_what: str) -> object:
    return typer.Option(metavar="X", callback=_checked_price, help=f"The price of {of_what}.")


def _checked_price(price: float | None) -> float | None:
    if price is not None and not 0 <= price <= MAX_PRICE:
        raise typer.BadParameter(f"it must be from 0 to {MAX_PRICE:,}")
    return price


def _token_prices(read: float | None, written: float | None, cached: float | None) -> PriceEntry | None:
    if read is None or written is None:
        if (read, written, cached) != (None, None, None):
            raise typer.BadParameter("give both", param_hint="--input-price, --output-price")
        return None
    if (cached or 0) > read:
        raise typer.BadParameter("it is above --input-price", param_hint="--cached-price")
    return PriceEntry(read, written, cached)


def up(
    model: Annotated[
        str | None, typer.Option(metavar="SOURCE", help=f"A Hugging Face id or a folder. Default: {DEFAULT_MODEL}.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The name that clients use. Default: SOURCE.")] = None,
    prefill: Annotated[int | None, _count_option("prefill")] = None,
    decode: Annotated[int | None, _count_option("decode")] = None,
    mixed: Annotated[int | None, _count_option("mixed")] = None,
    tp: TpOption = None,
    pp: PpOption = None,
    ep: EpOption = None,
    transport: Annotated[Transport, typer.Option(case_sensitive=False, help="How KV moves.")] = Transport.AUTO,
    wire: Annotated[Wire, typer.Option(case_sensitive=False, help="What Mooncake is asked to use.")] = Wire.AUTO,
    routing: Annotated[Routing, typer.Option(case_sensitive=False, help="How a worker is chosen.")] = Routing.CACHE,
    kv_device: Annotated[
        ByteCount | None, size_option("Each worker's KV pool, such as 64MiB. Default: by free memory.")
    ] = None,
    kv_host: Annotated[
        ByteCount | None, size_option("Each worker's cache in host RAM; 0 is off. Default: the worker chooses.")
    ] = None,
    kv_disk: Annotated[ByteCount | None, size_option("Each node's cache on disk. Default: 0, which is off.")] = None,
    kv_disk_write: Annotated[
        ByteCount | None, size_option("What each node may write to it a second; 0 is no limit. Default: 500MB.")
    ] = None,
    kv_cluster: Annotated[ByteCount | None, size_option("The RAM that each node lends to Mooncake Store.")] = None,
    kv_cluster_ssd: Annotated[ByteCount | None, size_option("The disk that each node lends to it.")] = None,
    kv_cluster_master: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", parser=_checked_address, help="Its master. Default: node-0 runs one."),
    ] = None,
    kv_dtype: KvDtypeOption = None,
    kernels: Annotated[
        Kernels, typer.Option(case_sensitive=False, help="cpu_bf16 is faster and less exact, where a CPU has it.")
    ] = Kernels.AUTO,
    step_tokens: StepTokensOption = None,
    traffic: Annotated[Profile | None, typer.Option(case_sensitive=False, help="Built-in load.")] = None,
    ttft_ms: Annotated[float | None, target_option("time to first token")] = None,
    inter_token_ms: Annotated[float | None, target_option("inter-token latency")] = None,
    autopilot: Annotated[
        AutopilotMode, typer.Option(case_sensitive=False, help="Whether it may change roles to hold the targets.")
    ] = AutopilotMode.ADVISE,
    simulate: Annotated[
        int | None,
        typer.Option(min=1, max=_MAX_SIMULATED_WORKERS, metavar="N", help="N simulated workers, 8 to a node."),
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="TYPES", help="Simulated nodes take these in turn: h100 (default), a100.")
    ] = None,
    slowdown: Annotated[
        float | None, typer.Option(metavar="X", help=f"Multiplies simulated times. Default: {DEFAULT_SLOWDOWN:g}.")
    ] = None,
    port: PortOption = None,
    max_wait: Annotated[
        float | None, typer.Option(min=0, max=3600, metavar="SECONDS", help="The wait for room before a 429.")
    ] = None,
    state_dir: StateDirOption = None,
    headless: Annotated[bool, typer.Option("--headless", help="No console; print `ready URL` once serving.")] = False,
    duration: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="No console; serve this long, print the first screen, and stop."),
    ] = None,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", parser=_checked_url, help="Post incidents to it, as plain JSON.")
    ] = None,
    theme: ThemeOption = None,
    ascii: AsciiOption = False,
    image_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="Fetch images from it. May be repeated.")
    ] = None,
    input_price: Annotated[float | None, _price_option("a million input tokens")] = None,
    cached_price: Annotated[float | None, _price_option("a million cached input tokens")] = None,
    output_price: Annotated[float | None, _price_option("a million output tokens")] = None,
    gpu_hour_price: Annotated[float | None, _price_option("an hour of one GPU")] = None,
    speculate: Annotated[
        str | None, typer.Option(metavar="ngram|SOURCE", help="Draft by lookup, or with a draft model or EAGLE-3 head.")
    ] = None,
    speculate_tokens: Annotated[
        str | None, typer.Option(metavar="K|auto", help=f"How far to draft: 0 to {MAX_DRAFT_TOKENS}. Default: auto.")
    ] = None,
) -> None:
    """Start a fleet on this host and open the console. By default it has one prefill and one decode worker."""
    simulation = _simulation(simulate, gpus, slowdown)
    targets = default_targets(simulation.slowdown) if simulation else Targets()
    if model is None:
        model = DEFAULT_SOURCE if simulation else DEFAULT_MODEL
    cache = CacheOptions(kv_device, kv_host, kv_disk, kv_disk_write, kv_cluster, kv_cluster_ssd, kv_cluster_master)
    _check_cache(cache, simulated=simulation is not None)
    layout = layout_of(tp, pp, ep)
    if simulation and layout.ranks > 1:
        raise typer.BadParameter("layouts are not simulated: leave out --tp, --pp and --ep", param_hint="--simulate")
    options = LocalOptions(
        source=checked_text(model, "--model"),
        name=checked_text(name or model, "--name"),
        roles=_roles({Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: mixed}, simulate),
        transport=transport.value,
        wire=wire.value,
        routing=routing.value,
        cache=cache,
        step_tokens=step_tokens,
        port=port,
        max_wait_s=max_wait,
        image_hosts=tuple(checked_text(host, "--image-host") for host in image_host or ()),
        state_dir=checked_state_dir(state_dir),
        targets=Targets(ttft_ms or targets.ttft_ms, inter_token_ms or targets.inter_token_ms),
        autopilot=autopilot,
        simulation=simulation,
        webhook_url=webhook,
        layout=layout,
        kv_dtype=kv_dtype.value if kv_dtype else None,
        kernels=kernels.value,
        price=_token_prices(input_price, output_price, cached_price),
        gpu_hour_price=gpu_hour_price,
        speculate=_proposer(speculate, simulation is not None),
        speculate_tokens=_draft_length(speculate_tokens, speculate),
    )
    serving = Serving(traffic, headless or not has_terminal(), duration, theme, ascii)
    if serving.draws:
        checked_looks(theme, ascii)
    with ExitStack() as stack:
        asyncio.run(serve(prepare(options, stack), serving))


def _simulation(workers: int | None, gpus: str | None, slowdown: float | None) -> SimulationEntry | None:
    if workers is None:
        if gpus is not None or slowdown is not None:
            raise typer.BadParameter("it needs --simulate", param_hint="--slowdown" if gpus is None else "--gpus")
        return None
    if slowdown is not None and not MIN_SLOWDOWN <= slowdown <= MAX_SLOWDOWN:
        raise typer.BadParameter(f"it must be from {MIN_SLOWDOWN:g} to {MAX_SLOWDOWN:g}", param_hint="--slowdown")
    given = {"gpus": None if gpus is None else gpus.lower().replace(" ", "").split(","), "slowdown": slowdown}
    try:
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, SimulationEntry)
    except msgspec.ValidationError:
        known = " and ".join(get_args(SimulatedGpu))
        raise typer.BadParameter(f"list any of {known}, with commas", param_hint="--gpus") from None


def _proposer(typed: str | None, simulated: bool) -> str | None:
    if typed is None:
        return None
    if names_ngram(checked_text(typed, "--speculate")):
        return NGRAM
    if simulated:
        raise typer.BadParameter("a draft model or EAGLE-3 head is not simulated; use ngram", param_hint="--speculate")
    folder = expand_home(typed)
    return str(folder.absolute()) if os.path.exists(folder) or typed.startswith(".") else typed  # noqa: PTH110


def _draft_length(typed: str | None, proposer: str | None) -> DraftLength | None:
    if typed is not None and proposer is None:
        raise typer.BadParameter("it needs --speculate", param_hint="--speculate-tokens")
    try:
        return None if typed is None else parse_draft_length(typed)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--speculate-tokens") from error


def _roles(counts: dict[Role, int | None], simulated: int | None) -> list[Role]:
    if all(count is None for count in counts.values()):
        if simulated == 1:
            return [Role.MIXED]
        total = simulated or 2
        prefill = max(1, round(total / 4))
        return [Role.PREFILL] * prefill + [Role.DECODE] * (total - prefill)
    roles = [role for role, count in counts.items() for _ in range(count or 0)]
    if simulated and len(roles) != simulated:
        raise typer.BadParameter(
            f"they add up to {len(roles)}, and --simulate is {simulated}", param_hint=_ROLE_OPTIONS
        )
    if not roles:
        raise typer.BadParameter("a fleet needs at least one worker", param_hint=_ROLE_OPTIONS)
    if not simulated and max(map(roles.count, Role)) > _MAX_WORKERS:
        raise typer.BadParameter(f"without --simulate, each is at most {_MAX_WORKERS}", param_hint=_ROLE_OPTIONS)
    return roles


def _check_cache(cache: CacheOptions, simulated: bool) -> None:
    if cache.device == 0:
        raise typer.BadParameter("only the lower tiers can be turned off", param_hint="--kv-device")
    if simulated and (cache.uses_cluster or cache.cluster_ssd):
        raise typer.BadParameter("Mooncake Store is not simulated: leave out --kv-cluster*", param_hint="--simulate")
    if 0 < (cache.cluster_memory or 0) < LENDING_UNIT_BYTES:
        raise typer.BadParameter(f"it must be at least {LENDING_UNIT_BYTES // 2**20}MiB", param_hint="--kv-cluster")
    if cache.cluster_ssd and not cache.cluster_memory:
        raise typer.BadParameter(
            "it needs --kv-cluster: blocks reach the SSD through that memory", param_hint="--kv-cluster-ssd"
        )
