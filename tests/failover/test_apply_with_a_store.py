"""Real agents, which `stoker apply` starts anew, and a real PostgreSQL."""

import pytest

from support.fleet import eventually
from support.postgres import shared_server
from support.rack import Rack

pytestmark = pytest.mark.full


def test_the_lead_resigns_before_it_starts_anew(tmp_path):
    def leads():
        return (status := rack.status("a")) and status.leadership.acting and status

    with Rack(tmp_path, ["a"]) as rack:
        rack.settings["store"] = shared_server().new_database()
        rack.start("a")
        before = eventually(leads)
        rack.settings["name"] = "renamed"
        rack.change("apply")
        after = eventually(leads)
    assert after.leadership.epoch > before.leadership.epoch
    assert "no longer leads: its agent starts anew" in [event.text for event in after.events]
