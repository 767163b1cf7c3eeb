"""A worker's policy, as plain data: no torch, no sockets, and the time is an argument."""
