"""The cluster tier, on Mooncake Store."""
