"""Guessing a stream's next tokens, so that one step can check and keep several."""
