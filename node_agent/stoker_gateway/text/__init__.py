"""Text to token ids and back: chat templates, tokenizing, incremental decoding and stop strings."""
