"""The proposers that have weights."""
