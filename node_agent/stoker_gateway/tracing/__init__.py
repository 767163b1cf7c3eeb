"""Where each request's time goes, and how fast KV moves between workers."""
