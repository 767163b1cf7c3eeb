"""The host under an agent: its figures, and starting, watching and ending its processes."""
