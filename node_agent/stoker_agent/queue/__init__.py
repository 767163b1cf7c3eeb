"""The store of async work, from which gateways pull."""
