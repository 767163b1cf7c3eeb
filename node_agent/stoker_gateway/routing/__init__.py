"""Which workers take a request, as plain data: no sockets, and the time is an argument."""
