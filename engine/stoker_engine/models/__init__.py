"""Model architectures, assembled from shared layers."""
