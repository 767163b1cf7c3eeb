"""A whole fleet on this host, for `stoker up`."""
