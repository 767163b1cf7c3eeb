"""A worker of several processes. Rank 0 schedules and speaks for all; the others follow its plans."""
