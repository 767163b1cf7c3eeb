"""Keeps every worker's process on its draft length, and a copy of each draft's weights in the model store."""

import asyncio
import hashlib

from aiohttp import web

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_agent.host.polling import POLL_S
from stoker_core.checkpoint.draft import outline_draft
from stoker_core.checkpoint.hub import cached_snapshot, split_revision
from stoker_core.checkpoint.source import find_config, local_folder
from stoker_core.errors import StokerError
from stoker_core.parallel.draft_needs import NO_DRAFT, draft_needs
from stoker_core.parallel.footprint import Setup
from stoker_core.speculation.settings import NGRAM
from stoker_fleet.event import by
from stoker_fleet.speculation import DRAFT_FIT_PATH, DRAFTS_PATH, DraftChange, DraftFit, DraftQuery, length_words


class DraftControl:
    def __init__(self, post: Post) -> None:
        self._node = post.node
        self._given_up: set[str] = set()
        self._needed = any(model.speculate for model in post.fleet.models)

    def routes(self) -> list[web.RouteDef]:
        return [endpoint(DRAFTS_PATH, DraftChange, self._change), endpoint(DRAFT_FIT_PATH, DraftQuery, self._fit)]

    async def run(self) -> None:
        while self._needed:
            await asyncio.gather(*(worker.generations.give_draft_length() for worker in self._node.workers.values()))
            for source in self._sources_in_use() - self._given_up - self._node.store.draft_copies.keys():
                await self._keep(source)
            await asyncio.sleep(POLL_S / 2)

    def _sources_in_use(self) -> set[str]:
        """Once a worker has loaded one, its files are on this host and are known to fit."""
        serving = (worker.status() for worker in self._node.workers.values())
        sources = {self._node.drafts.source(each.model) for each in serving if each.report and each.report.speculation}
        return {source for source in sources if source and source != NGRAM}

    async def _keep(self, source: str) -> None:
        """From then on a restart loads the same draft, whatever becomes of its source."""
        node, models = self._node, self._node.machine.models
        key = f"draft-{hashlib.sha256(source.encode()).hexdigest()[:12]}"
        pull = next((each for each in models.status().pulls if each.key == key), None)
        try:
            if pull is None:
                models.start_pull(key, await asyncio.to_thread(_folder_of, source))
            elif pull.error:
                raise StokerError(pull.error)
            elif pull.version:
                node.store.draft_copies.save(source, pull.version)
                node.keeper.claim()
                models.stop_pull(key)
        except (StokerError, OSError, ValueError) as error:
            models.stop_pull(key)
            self._given_up.add(source)
            node.store.journal(node.id, f"keeps no copy of the draft {source}, so a restart reads it again: {error}")

    async def _change(self, change: DraftChange) -> object:
        node = self._node
        try:
            node.drafts.set_length(change.model, change.tokens)
        except StokerError as error:
            raise StokerError(f"{node.id}: {error}") from None
        what = f"draft length of {change.model} set to {length_words(change.tokens)}{by(change.actor)}"
        node.store.journal(node.id, what, change.actor)
        node.announce()
        return {}

    async def _fit(self, query: DraftQuery) -> DraftFit:
        drafts, folder_of = self._node.drafts, self._node.machine.models.folder
        if (source := drafts.source(query.model)) is None or source == NGRAM:
            return DraftFit(NO_DRAFT)
        weights = (query.version_id and folder_of(query.version_id)) or query.source
        return await asyncio.to_thread(_fit_of, source, drafts.copy_of(source, folder_of), weights, query)


def _fit_of(source: str, copy: str | None, weights: str, query: DraftQuery) -> DraftFit:
    """Someone waits for a preview, so no draft is downloaded."""
    config = find_config(weights)
    try:
        folder = copy or _folder_of(source)
    except StokerError:
        return DraftFit()
    try:
        setup = Setup(config, None, "cuda" if query.on_gpus else "cpu", draft=outline_draft(folder, config))
        return DraftFit(draft_needs(setup, query.layout))
    except StokerError as error:
        return DraftFit(misfit=str(error).replace(folder, source, 1))


def _folder_of(source: str) -> str:
    if folder := local_folder(source) or cached_snapshot(*split_revision(source), is_draft=True):
        return str(folder)
    raise StokerError("it is no longer in the Hugging Face cache")
