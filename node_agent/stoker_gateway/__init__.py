"""The request path: client APIs, text, routing and hand-off."""
