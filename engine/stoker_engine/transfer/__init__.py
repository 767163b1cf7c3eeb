"""Moves staged KV between workers, over the built-in transport or Mooncake."""
