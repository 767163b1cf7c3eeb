"""The whole fleet: its file, its state, and the client that reads and changes it."""
