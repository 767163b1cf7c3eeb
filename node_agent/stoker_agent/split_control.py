"""Records operators' changes to splits, and shows them, or else the fleet file's, in the node's status."""

from aiohttp import web
from msgspec.structs import replace

from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_core.errors import StokerError
from stoker_fleet.config import ModelEntry
from stoker_fleet.event import by
from stoker_fleet.split import SPLITS_PATH, Split, SplitChange, split_problem


class SplitControl:
    def __init__(self, post: Post) -> None:
        """An operator's change holds until the fleet file gives that model another split, or rules the change out."""
        self._node, store = post.node, post.node.store
        self._models = [model.name for model in post.fleet.models]
        self._configured = {model.name: _configured(model) for model in post.fleet.models if model.split}
        while outdated := next(filter(self._is_outdated, store.splits.values()), None):
            store.splits.forget(outdated.model)
            store.journal(self._node.id, f"split of {outdated.model} follows the fleet file again")
        self._node.splits = list(self._splits.values())

    def routes(self) -> list[web.RouteDef]:
        return [endpoint(SPLITS_PATH, SplitChange, self._change)]

    async def run(self) -> None:
        """Gateways read the status, so there is nothing to tend."""

    @property
    def _splits(self) -> dict[str, Split]:
        return self._configured | self._node.store.splits

    def _origin(self, model: str) -> str:
        return self._configured[model].origin if model in self._configured else ""

    def _problem(self, model: str, to: str) -> str | None:
        return split_problem(model, to, self._models, {name: each.to for name, each in self._splits.items()})

    def _is_outdated(self, split: Split) -> bool:
        return split.origin != self._origin(split.model) or self._problem(split.model, split.to) is not None

    async def _change(self, change: SplitChange) -> object:
        node = self._node
        if problem := self._problem(change.model, change.to):
            raise StokerError(f"{node.id}: {problem}")
        percent = change.percent if change.to else 0.0
        split = Split(change.model, change.to, percent, change.serial, self._origin(change.model))
        if split == (held := node.store.splits.get(split.model)):
            return {}
        if held and held.serial >= split.serial:
            raise StokerError(f"{node.id}: a later change has set the split of {held.model} to {held.words}")
        node.store.splits.save(split.model, split)
        node.store.journal(node.id, f"split of {split.model} set: {split.words}{by(change.actor)}", change.actor)
        node.splits = list(self._splits.values())
        node.announce()
        return {}


def _configured(model: ModelEntry) -> Split:
    assert model.split
    split = Split(model.name, model.split.to, model.split.percent)
    return replace(split, origin=split.words)
