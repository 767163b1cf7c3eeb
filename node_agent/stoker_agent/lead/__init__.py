"""What one agent of a fleet does for all: operations that span nodes, and the autopilot."""
