"""Requests, their timelines, the transfer grid and the prompt box."""
