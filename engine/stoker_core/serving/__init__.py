"""Runs the policy on an event loop: connections, the step loop and KV transfers."""
