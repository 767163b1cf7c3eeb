"""The node's gateway's requests, for operators."""

import asyncio
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_agent.gateway import ManagedGateway
from stoker_core.errors import StokerError
from stoker_core.launch import json_response
from stoker_core.words import counted
from stoker_fleet.client.request_client import CANCEL_PATH, REQUESTS_PATH, TRANSFERS_PATH, TRIAL_PATH
from stoker_fleet.tracing import RequestCancel, RequestRecord, RequestsQuery, TransferPath
from stoker_fleet.trial import Trial, TrialDelta


class RequestDesk:
    def __init__(self, post: Post) -> None:
        self._node = post.node

    def routes(self) -> list[web.RouteDef]:
        return [
            endpoint(REQUESTS_PATH, RequestsQuery, self._find),
            endpoint(TRANSFERS_PATH, None, self._transfers),
            endpoint(CANCEL_PATH, RequestCancel, self._cancel),
            web.post(TRIAL_PATH, self._try_prompt),
        ]

    async def run(self) -> None:
        """It only answers."""

    @property
    def _gateway(self) -> ManagedGateway:
        if self._node.gateway is None:
            raise StokerError(f"{self._node.id} runs no gateway")
        return self._node.gateway

    async def _find(self, query: RequestsQuery) -> list[RequestRecord]:
        return await self._gateway.requests(query)

    async def _transfers(self, _: None) -> list[TransferPath]:
        return await self._gateway.transfers()

    async def _cancel(self, cancel: RequestCancel) -> object:
        # An operator who leaves meanwhile must not leave a cancel out of the journal.
        if not await asyncio.shield(self._cancel_and_journal(cancel)):
            raise StokerError(f"request {cancel.key} has already ended")
        return {}

    async def _cancel_and_journal(self, cancel: RequestCancel) -> bool:
        if record := await self._gateway.cancel(cancel):
            after = f"{record.elapsed_s:.1f} s and {counted(record.output_tokens, 'token')}"
            text = f"request {record.key} cancelled after {after}"
            self._node.store.journal(self._node.id, text, cancel.actor)
            self._node.announce()
        return record is not None

    async def _try_prompt(self, request: web.Request) -> web.StreamResponse:
        """The text passes through, and is neither logged nor kept."""
        try:
            trial, gateway = msgspec.json.decode(await request.read(), type=Trial), self._gateway
        except (ValueError, StokerError) as error:
            return json_response({"error": str(error)}, 400)
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                async with aclosing(gateway.try_prompt(trial)) as lines:
                    async for line in lines:
                        await response.write(line)
            except StokerError as error:
                await response.write(msgspec.json.encode(TrialDelta("", "", error=str(error))) + b"\n")
        return response
