"""A new fleet's files, and the invitation by which a host gets its own."""
