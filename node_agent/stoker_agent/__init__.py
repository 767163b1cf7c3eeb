"""The node agent: supervises one host's workers and gateway, and reports on them."""
