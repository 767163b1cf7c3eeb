"""Keeps incidents, and pages people about them."""
