"""The parts of a worker that need torch, and the process that runs one."""
