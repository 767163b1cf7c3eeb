"""Finds, checks and identifies a model's files without loading them."""
