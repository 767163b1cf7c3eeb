"""Talks to a fleet's agents. `fleet_client` is the way in."""
