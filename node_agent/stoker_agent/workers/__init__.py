"""A node's workers: which it has, their processes, and the weights that those load."""
