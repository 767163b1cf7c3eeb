"""Reads the logs of a node's processes, for operators."""
