"""A worker's listener. It answers from the first moment, so that the agent can show the progress of loading."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec
from aiohttp import web

from stoker_core.auth import require_token
from stoker_core.cache_report import TierBudget, Trim
from stoker_core.launch import json_response
from stoker_core.protocol import Duty, TextFiles
from stoker_core.report import WAITING_PHASE, Progress, WorkerReport
from stoker_core.serving.handlers import body_of, serve_gateway
from stoker_core.serving.service import WorkerService
from stoker_core.speculation.settings import DraftOrder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    service: WorkerService
    text_files: TextFiles
    facts: Mapping[str, object]  # the fields of `WorkerReport` that never change
    figures: Callable[[], Mapping[str, object]]  # those that do, and that the service does not know
    warnings: Callable[[], list[str]] = list  # beside the service's own


class WorkerApi:
    def __init__(self, duty: Duty, token: str) -> None:
        self._duty = duty
        self._loaded: Loaded | None = None
        self._progress = Progress("starting")
        self._may_load = asyncio.Event()
        self._phases_s: dict[str, float] = {}
        self._counted_until_s = time.monotonic()
        self.app = web.Application(middlewares=[require_token(token)])
        self.app.router.add_get("/v1/report", self._report)
        self.app.router.add_put("/v1/duty", self._set_duty)
        self.app.router.add_put("/v1/cache/budget", self._set_budget)
        self.app.router.add_put("/v1/speculation", self._set_draft_length)
        self.app.router.add_post("/v1/cache/trim", self._trim)
        self.app.router.add_post("/v1/cache/reclaim", self._reclaim)
        self.app.router.add_post("/v1/load", self._allow_loading)
        self.app.router.add_get("/v1/text-files", self._text_files)
        self.app.router.add_get("/v1/requests", self._requests)

    def show_progress(self, progress: Progress) -> None:
        """Safe to call from the loading thread."""
        self._count_time()
        self._progress = progress

    async def wait_for_room(self) -> None:
        """Until the agent says that the process which this one replaces has left the device."""
        self.show_progress(Progress(WAITING_PHASE))
        await self._may_load.wait()

    def start_serving(self, loaded: Loaded) -> None:
        loaded.service.set_duty(self._duty)
        self._count_time()
        log.info("started in %s", ", ".join(f"{seconds:.2f} s {phase}" for phase, seconds in self._phases_s.items()))
        self._loaded = loaded

    def _count_time(self) -> None:
        phase, now_s = self._progress.phase, time.monotonic()
        self._phases_s[phase] = self._phases_s.get(phase, 0.0) + now_s - self._counted_until_s
        self._counted_until_s = now_s

    def _require_loaded(self) -> Loaded:
        if self._loaded is None:
            raise web.HTTPServiceUnavailable(text="the worker is loading")
        return self._loaded

    async def _report(self, _: web.Request) -> web.Response:
        if self._loaded is None:
            return json_response(WorkerReport(self._duty.role, self._progress, self._duty.availability))
        report = self._loaded.service.report()
        report.warnings += self._loaded.warnings()
        fields = {**self._loaded.facts, **self._loaded.figures()}
        return json_response(msgspec.structs.replace(report, start_phases_s=self._phases_s, **fields))

    async def _set_duty(self, request: web.Request) -> web.Response:
        self._duty = await body_of(request, Duty)
        if self._loaded:
            self._loaded.service.set_duty(self._duty)
        return await self._report(request)

    async def _set_budget(self, request: web.Request) -> web.Response:
        self._require_loaded().service.tiers.set_budget(await body_of(request, TierBudget))
        return await self._report(request)

    async def _set_draft_length(self, request: web.Request) -> web.Response:
        order = await body_of(request, DraftOrder)
        if not (speculation := self._require_loaded().service.speculation):
            return json_response({"error": "this worker was started with no proposer"}, 409)
        speculation.order = order.tokens
        return await self._report(request)

    async def _trim(self, request: web.Request) -> web.Response:
        """It goes on if the agent stops waiting."""
        await asyncio.shield(self._require_loaded().service.trim(await body_of(request, Trim)))
        return await self._report(request)

    async def _reclaim(self, _: web.Request) -> web.Response:
        return json_response(self._require_loaded().service.reclaim())

    async def _allow_loading(self, request: web.Request) -> web.Response:
        self._may_load.set()
        return await self._report(request)

    async def _text_files(self, _: web.Request) -> web.Response:
        return json_response(self._require_loaded().text_files)

    async def _requests(self, request: web.Request) -> web.WebSocketResponse:
        return await serve_gateway(request, self._require_loaded().service)
