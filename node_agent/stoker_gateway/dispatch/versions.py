"""Which version of a model takes a new request."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

from stoker_core.protocol import Offer
from stoker_fleet.release import Release
from stoker_gateway.routing.load import WorkerLoad


def point_of(key: bytes, salt: bytes = b"") -> float:
    """Evenly spread from 0 to just under 1, and the same at every gateway."""
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8, salt=salt).digest()) >> 11) / 2**53


class Versions:
    """One name answers from one version, unless its release names two. With no release, the first to join holds."""

    def __init__(self, workers: Sequence[WorkerLoad]) -> None:
        self._workers = workers
        self.releases: dict[str, Release] = {}

    def follow(self, releases: Iterable[Release]) -> None:
        """All that the agents know of."""
        self.releases = {release.model: release for release in sorted(releases, key=lambda each: each.serial)}

    def conflict(self, offer: Offer) -> str | None:
        """Why a worker's version may take no new request."""
        if release := self.releases.get(offer.model):
            released = offer.version in release.version_ids
            return None if released else f"it runs version {offer.version}, and the fleet {release.current.id}"
        for other in self._workers:
            if other.offer.model == offer.model and other.offer.version != offer.version:
                return f"weights differs from {other.id}'s (version {offer.version}, not {other.offer.version})"
        return None

    def choose(self, model: str, key: bytes, tenant: str = "") -> str | None:
        """None if no worker is open to the tenant. As the candidate's share grows, a key goes over to it once."""
        open_workers, release = self._open_workers(model, tenant), self.releases.get(model)
        if len(open_workers) < 2 or release is None or release.candidate is None:
            return next(iter(open_workers), None)
        share = release.canary_share
        if share is None:
            share = open_workers[release.candidate.id] / open_workers.total()
        return release.candidate.id if point_of(key) < share else release.current.id

    def superseded(self, model: str, version: str, tenant: str = "") -> bool:
        """Whether only other versions can take a new request."""
        open_workers = self._open_workers(model, tenant)
        return bool(open_workers) and version not in open_workers

    def gone(self, model: str, version: str) -> bool:
        """Whether it is withdrawn and has no worker left, so that none will come back."""
        release = self.releases.get(model)
        if release is None or version in release.version_ids:
            return False
        return all((worker.offer.model, worker.offer.version) != (model, version) for worker in self._workers)

    def changing_over(self, model: str, tenant: str = "") -> bool:
        """Whether a rollout has left the model with no open worker for now."""
        release = self.releases.get(model)
        return release is not None and release.candidate is not None and not self._open_workers(model, tenant)

    def _open_workers(self, model: str, tenant: str) -> Counter[str]:
        release = self.releases.get(model)
        versions = (w.offer.version for w in self._workers if w.offer.model == model and w.open and w.takes(tenant))
        return Counter(version for version in versions if release is None or version in release.version_ids)
