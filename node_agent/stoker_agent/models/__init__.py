"""A host's own copies of model versions, which no change to their source can reach."""
