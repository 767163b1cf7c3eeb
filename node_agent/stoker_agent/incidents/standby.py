"""Each other agent's copy of the lead's open incidents, so that they outlive a change of lead."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from stoker_agent.incidents.archive import Case
from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.control import READ_PREFIX
from stoker_fleet.saved import write_whole

log = logging.getLogger(__name__)

FILE_NAME = "lead-incidents.json"
COPY_PATH = f"{READ_PREFIX}incidents/copy"
HAND_OVER_PATH = "/v1/incidents/hand-over"
_TIMEOUT_S = 3.0


class Copy(Struct, frozen=True):
    lead: str = ""  # the node that they came from
    revision: str = ""
    cases: list[Case] = []
    format: Literal[1] = 1


class Standby:
    """Nothing here fails: without the file, a new lead opens the incidents anew."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self.copy = Copy()
        try:
            self.copy = msgspec.json.decode(self._path.read_bytes(), type=Copy)
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("ignoring %s: %s", self._path, error)

    def keep(self, copy: Copy) -> None:
        self.copy = copy
        try:
            if copy.cases:
                write_whole(self._path, msgspec.json.encode(copy))
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error)

    async def keep_up(self, lead: AgentLink, revision: str) -> None:
        """An earlier lead's go to this one first, which may be a new node that never had a copy."""
        with suppress(StokerError):  # the next look tries again
            if self.copy.lead != lead.node_id:
                for case in self.copy.cases:
                    await lead.post(HAND_OVER_PATH, case, _TIMEOUT_S)
            if (self.copy.lead, self.copy.revision) != (lead.node_id, revision):
                self.keep(await lead.ask(COPY_PATH, None, Copy, _TIMEOUT_S))
