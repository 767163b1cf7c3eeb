"""What both backends share: finding the workers, waiting for room on them, and carrying a request through them."""
