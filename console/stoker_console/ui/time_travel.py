"""Shows the past on the same screens."""

from dataclasses import dataclass

from stoker_fleet.view import FleetSource


@dataclass(frozen=True)
class ReplayState:
    """For the banner."""

    at: float  # Unix time
    first_at: float
    last_at: float
    playing: bool
    in_gap: bool  # nothing was recorded at this moment
    bundle: str | None = None  # its file's name


class TimeTravel:
    """Every call raises `StokerError` with words for the operator, and then changes nothing."""

    def __init__(self, live: FleetSource) -> None:
        """`live` may itself be an opened bundle, which is a replay that cannot be left."""
        self._live = live

    @property
    def source(self) -> FleetSource:
        """What the screens should show."""
        return self._live

    @property
    def state(self) -> ReplayState | None:
        """None while live."""
        return None

    async def go_to(self, when: str) -> None:
        """Such as "03:05", "-10m", an ISO time or an incident's id; or a bundle's path."""
        raise NotImplementedError

    async def step(self, seconds: float) -> None:
        raise NotImplementedError

    async def tick(self) -> None:
        """Call once a second: it moves a replay that is playing."""

    def toggle_playing(self) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        raise NotImplementedError

    async def export(self, file: str) -> str:
        """Around the moment shown; "" picks a name. Says what was written."""
        raise NotImplementedError
