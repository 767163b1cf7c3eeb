"""What differs, to an agent, between a worker of our engine and another engine's server."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import aiohttp
from msgspec import UNSET, Struct
from msgspec.structs import replace

from stoker_agent.host.machine import ModelStore
from stoker_agent.store import NodeStore
from stoker_agent.workers.drafts import Drafts
from stoker_agent.workers.first_copy import FirstCopy
from stoker_agent.workers.rank_weights import RankWeights, awaited_on
from stoker_core.cache_report import TierBudget, TierName
from stoker_core.external import ADAPTER_MODULE, Ability, AdapterSpec
from stoker_core.launch import WorkerSpec, gpu_numbers
from stoker_core.protocol import Duty, Role
from stoker_core.report import Progress, WorkerReport
from stoker_core.speculation.settings import DraftLength
from stoker_fleet.abilities import ONLY_WATCHED
from stoker_fleet.fleet_file.external_entries import role_problem
from stoker_fleet.stored import Version

Spec = WorkerSpec | AdapterSpec


@dataclass(frozen=True)
class Start:
    """What a process that is starting must be told."""

    model: str
    source: str  # where its version came from
    version: Version | None
    copy: FirstCopy
    duty: Duty
    waits_to_load: bool
    budget: TierBudget
    trial_device_bytes: int | None  # of a resize


class WorkerKind(Protocol):
    @property
    def spec(self) -> Spec:
        """As the fleet file has it."""

    @property
    def module(self) -> str: ...

    @property
    def is_external(self) -> bool: ...

    @property
    def owns_server(self) -> bool:
        """Whether a new process is a new server, and so a cure for a stall."""

    @property
    def private_fields(self) -> Mapping[str, object]:
        """Of its spec, to be kept off the command line."""

    def settings(self, model: str) -> Struct:
        """What cannot change without a new process."""

    def spec_for(self, start: Start) -> Spec: ...

    async def fetch_ahead(self, copy: FirstCopy) -> None:
        """Whatever it should not have to fetch for itself."""

    def draft_length(self, model: str) -> DraftLength | None: ...

    def gpus_among(self, gpu_count: int) -> list[int]: ...

    def restart_refusal(self) -> str | None:
        """Why it cannot be restarted. The next two are alike."""

    def role_refusal(self, role: Role, report: WorkerReport | None) -> str | None: ...

    def reload_refusal(self) -> str | None: ...


def fixed_settings(spec: Spec) -> Spec:
    """What cannot change without a new process."""
    if isinstance(spec, AdapterSpec):
        return replace(spec, role=Role.MIXED)
    # A new neighbour changes the shares, which is no reason to restart a worker that is serving.
    settings = replace(spec, role=Role.MIXED, peer_index=0, peer_count=1, threads=1, sole_reader=False)
    return replace(settings, kv_budget=TierBudget())


@dataclass(frozen=True)
class OwnEngine:
    spec: WorkerSpec
    store: NodeStore
    models: ModelStore
    session: aiohttp.ClientSession
    drafts: Drafts | None = None

    module = "stoker_engine"
    is_external = False
    owns_server = True

    @property
    def private_fields(self) -> Mapping[str, object]:
        return {}

    def settings(self, model: str) -> Struct:
        draft = self.drafts.source(model) if self.drafts else None
        return fixed_settings(replace(self.spec, speculate=draft) if draft else self.spec)

    def spec_for(self, start: Start) -> WorkerSpec:
        spec, folder_of = self.spec, self.models.folder
        chosen_bytes = start.trial_device_bytes or self.store.size(spec.id, TierName.DEVICE)
        return replace(
            self.drafts.applied(spec, start.model, folder_of) if self.drafts else spec,
            spans=tuple(replace(span, source=start.source) for span in spec.spans or ()) or UNSET,
            model=start.model,
            source=(folder_of(start.version.id) if start.version else start.copy.folder) or start.source,
            role=start.duty.role,
            availability=start.duty.availability,
            waits_to_load=start.waits_to_load,
            kv_device_bytes=chosen_bytes or spec.kv_device_bytes,
            kv_budget=start.budget,
        )

    async def fetch_ahead(self, copy: FirstCopy) -> None:
        """The model, its draft, and both on the worker's other hosts."""
        await copy.fetch()
        if self.drafts:
            await copy.wait_for(partial(self.drafts.awaited, copy.posting.model, self.models))
        query = RankWeights(self.spec.id, copy.posting.model, copy.posting.version or copy.found)

        async def awaited_elsewhere() -> Progress | None:
            asked = (awaited_on(span, query, self.session) for span in self.spec.spans or ())
            return next(filter(None, await asyncio.gather(*asked)), None)

        await copy.wait_for(awaited_elsewhere)

    def draft_length(self, model: str) -> DraftLength | None:
        return self.drafts.length(model) if self.drafts else None

    def gpus_among(self, gpu_count: int) -> list[int]:
        return self.spec.gpus_among(gpu_count)

    def restart_refusal(self) -> str | None:
        return None

    def role_refusal(self, role: Role, report: WorkerReport | None) -> str | None:
        return None

    def reload_refusal(self) -> str | None:
        return None


@dataclass(frozen=True)
class OtherEngine:
    spec: AdapterSpec
    store: NodeStore

    module = ADAPTER_MODULE
    is_external = True

    @property
    def owns_server(self) -> bool:
        return self.spec.url is None

    @property
    def private_fields(self) -> Mapping[str, object]:
        return {"environment": self.spec.environment}

    def settings(self, model: str) -> Struct:
        return fixed_settings(self.spec)

    def spec_for(self, start: Start) -> AdapterSpec:
        return replace(
            self.spec,
            source=start.source,
            role=start.duty.role,
            availability=start.duty.availability,
            waits_to_load=start.waits_to_load,
            environment={},
            # From a model's first reload on, so also for the process that comes back when that fails.
            updates_weights=start.model in self.store.releases and not self.spec.watch_only,
        )

    async def fetch_ahead(self, copy: FirstCopy) -> None:
        """The server reads its own source."""

    def draft_length(self, model: str) -> DraftLength | None:
        return None

    def gpus_among(self, gpu_count: int) -> list[int]:
        return gpu_numbers(self.spec.device)

    def restart_refusal(self) -> str | None:
        if self.spec.watch_only:
            return ONLY_WATCHED
        return None if self.owns_server else "its server was adopted by URL, so restart that where it runs"

    def role_refusal(self, role: Role, report: WorkerReport | None) -> str | None:
        if self.spec.watch_only:
            return ONLY_WATCHED
        if report and report.role is role:  # calling a change off asks nothing of the server
            return None
        if problem := role_problem(self.spec.engine or "auto", self.spec.hand_off, role):
            return problem
        if report is None or report.external is None:
            return "its adapter has yet to say whether its server can change roles"
        if Ability.ROLE in report.external.abilities:
            return None
        if self.owns_server:
            return "its command has no {role} or {kv_role}"
        return "its server was adopted by URL, and has no role switch"

    def reload_refusal(self) -> str | None:
        return ONLY_WATCHED if self.spec.watch_only else None
