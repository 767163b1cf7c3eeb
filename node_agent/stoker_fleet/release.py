"""Which versions answer to a served name. The lead decides, every agent remembers, and gateways follow."""

from msgspec import Struct

from stoker_fleet.stored import Version


class Release(Struct, frozen=True):
    """A model has none until it is first reloaded."""

    model: str
    origin: str  # the model's source in the fleet file; once that is edited, the release no longer holds
    serial: int  # the highest one holds
    current: Version
    previous: Version | None = None  # for a rollback
    candidate: Version | None = None  # during a rollout, or while one is undone
    canary_share: float | None = None  # of new requests; with none, each version gets its share of the workers

    @property
    def version_ids(self) -> list[str]:
        """Those that may serve."""
        return [self.current.id, *([self.candidate.id] if self.candidate else [])]
