"""A node's part in sizing, trimming and flushing its workers' KV caches."""
