"""Each version's tokenizer and limits, as its workers tell them."""

import asyncio
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

import aiohttp
import msgspec

from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Offer, TextFiles
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.images.reader import ImageReader
from stoker_gateway.text.codec import TextCodec


@dataclass
class ServedModel:
    """One version. It outlives its workers, so that requests can wait for one to come back."""

    version: str
    codec: TextCodec
    vocab_size: int
    context_tokens: int
    kv_tokens: dict[str, int] = field(default_factory=dict)  # each worker's pool, as of its last start
    kv_formats: dict[str, KvFormat] = field(default_factory=dict)  # likewise
    images: ImageReader = field(default_factory=ImageReader)

    def note(self, offer: Offer) -> None:
        self.kv_tokens[offer.worker_id], self.kv_formats[offer.worker_id] = offer.kv_tokens, offer.kv_format

    def keep_only(self, worker_ids: Set[str]) -> None:
        """With none of them, it keeps its last limit."""
        if len(gone := self.kv_tokens.keys() - worker_ids) < len(self.kv_tokens):
            for worker_id in gone:
                del self.kv_tokens[worker_id], self.kv_formats[worker_id]

    @property
    def limit_tokens(self) -> int:
        return min(self.context_tokens, max(self.kv_tokens.values()))


class ServedModels:
    def __init__(self, session: aiohttp.ClientSession, dispatcher: Dispatcher, image_hosts: Sequence[str] = ()) -> None:
        self._session = session
        self._dispatcher = dispatcher
        self._image_hosts = image_hosts
        self._models: dict[str, dict[str, ServedModel]] = {}  # by name and version, the last learned last

    def choose(self, name: str, key: bytes, tenant: str = "") -> ServedModel | None:
        """With no worker open, any version will do to wait on."""
        known, chosen = self._models.get(name, {}), self._dispatcher.versions.choose(name, key, tenant)
        model = known[chosen] if chosen else next(reversed(known.values()), None)
        if model and (owners := self._dispatcher.owners):  # another tenant's pool sets no limit for this one
            usable = {each: size for each, size in model.kv_tokens.items() if owners.get(each, tenant) == tenant}
            return replace(model, kv_tokens=usable or model.kv_tokens)
        return model

    def version(self, name: str, version: str, tenant: str = "") -> ServedModel | None:
        """None unless a worker that is open to the tenant has it."""
        offers = (worker.offer for worker in self._dispatcher.router.workers if worker.open and worker.takes(tenant))
        served = any((offer.model, offer.version) == (name, version) for offer in offers)
        return self._models[name].get(version) if served else None

    async def learn(self, url: str, offer: Offer) -> None:
        if offer.external:
            return
        if known := self._models.get(offer.model, {}).get(offer.version):
            known.note(offer)
            known.keep_only(self._dispatcher.known_ids | {offer.worker_id})
            return
        async with self._session.get(f"{url}/v1/text-files") as response:
            response.raise_for_status()
            text_files = msgspec.json.decode(await response.read(), type=TextFiles)
        codec = await asyncio.to_thread(TextCodec, text_files.files)
        images = await asyncio.to_thread(ImageReader, offer.patching, text_files.files, self._image_hosts)
        model = ServedModel(offer.version, codec, offer.vocab_size, offer.context_tokens, images=images)
        model.note(offer)
        joined = {worker.offer.version for worker in self._dispatcher.router.workers}
        others = {version: each for version, each in self._models.get(offer.model, {}).items() if version in joined}
        self._models[offer.model] = others | {offer.version: model}

    def forget(self) -> None:
        """One version of each name stays, whatever becomes of it."""
        for name, known in self._models.items():
            for version, model in list(known.items()):
                model.keep_only(self._dispatcher.known_ids)
                if len(known) > 1 and self._dispatcher.versions.gone(name, version):
                    del known[version]
